import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import interop
from interop import reference
from tests.support.sweeps import slow


@pytest.fixture
def batch(randn, device):
    labels = torch.randint(33, (2, 6), device=device)
    labels[0, 2] = -100
    return randn(2, 6, 16), randn(33, 16, scale=0.3), labels


def with_gradients(loss, *inputs):
    return loss, torch.autograd.grad(loss.sum(), inputs)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.cpu
def test_the_reference_equals_pytorchs_own_loss(reduction, randn, device):
    logits, weight = randn(9, 33, dtype=torch.float64), torch.rand(33, dtype=torch.float64, device=device)
    labels = torch.tensor([3, 0, 32, 5, 5, 7, 3, 1, 2], device=device)
    options = {"label_smoothing": 0.2, "ignore_index": 3, "reduction": reduction}
    ours = reference.cross_entropy(logits, labels, ce_weight=weight, **options)
    theirs = functional.cross_entropy(logits, labels, weight, **options)
    assert_close(with_gradients(ours, logits), with_gradients(theirs, logits))


def test_logits_are_left_alone_and_a_retained_graph_doubles_the_gradient(randn, device):
    logits, labels = randn(4, 33), torch.tensor([0, 32, -100, 5], device=device)
    before = logits.detach().clone()
    loss = interop.CrossEntropyLoss()(logits, labels) + logits.square().sum()
    (expected,) = torch.autograd.grad(functional.cross_entropy(logits, labels) + logits.square().sum(), logits)
    for passes in 1, 2:
        loss.backward(retain_graph=True)
        assert_close(logits.grad, passes * expected)
    assert torch.equal(logits, before)


@pytest.mark.cpu
def test_options_set_on_a_layer_later_take_effect(randn):
    logits, labels, layer = randn(4, 33), torch.tensor([0, 32, -100, 5]), interop.CrossEntropyLoss()
    layer.label_smoothing, layer.ce_weight = 0.5, torch.rand(33)
    assert_close(layer(logits, labels), functional.cross_entropy(logits, labels, layer.ce_weight, label_smoothing=0.5))


def test_the_fused_layer_with_its_options(batch, randn, device):
    (x, weight, labels), bias, ce_weight = batch, randn(33), torch.rand(33)
    options = {"label_smoothing": 0.1, "lse_square_scale": 0.01, "softcap": 3.0, "use_token_scaling": True}
    options |= {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
    layer = interop.FusedLinearCrossEntropyLoss(ce_weight, accum_dtype=torch.float32, **options).to(device)
    ours = layer(weight, x, labels, bias)
    theirs = reference.fused_linear_cross_entropy(
        x, weight, labels, bias=bias, ce_weight=ce_weight.to(device), **options
    )
    assert_close(ours._asdict(), theirs._asdict())
    assert (ours.predicted_tokens.dtype, ours.z_loss.requires_grad) == (torch.int64, False)
    ours.loss.backward(retain_graph=True)
    ours.loss.backward()
    assert_close((x.grad, weight.grad, bias.grad), torch.autograd.grad(2 * theirs.loss, (x, weight, bias)))


@pytest.mark.parametrize("trained", [0, slow(1)])
def test_a_frozen_input_gets_no_gradient_and_no_buffer(trained, batch):
    *inputs, labels = batch
    frozen, saved = inputs[1 - trained].requires_grad_(False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        loss = interop.fused_linear_cross_entropy(*inputs, labels)
    loss.backward()
    assert frozen.grad is None
    assert frozen.numel() not in saved
    assert_close(
        inputs[trained].grad, torch.autograd.grad(reference.fused_linear_cross_entropy(*batch), inputs[trained])[0]
    )


@pytest.mark.cpu
def test_the_fused_loss_under_autocast(batch, device):
    x, weight, labels = batch
    with torch.autocast(device, dtype=torch.bfloat16):
        ours = interop.fused_linear_cross_entropy(x, weight, labels)
    theirs = reference.fused_linear_cross_entropy(x.bfloat16(), weight, labels)
    assert_close(with_gradients(ours, x, weight), with_gradients(theirs, x, weight), atol=2e-3, rtol=2e-3)
    assert ours != interop.fused_linear_cross_entropy(x.detach(), weight.detach(), labels)


@pytest.mark.parametrize("label", [33, -1, 2**32 + 1, 2**32 - 100])
def test_a_label_out_of_range_raises(label, batch):
    x, weight, labels = batch
    labels[1, 3] = label
    message = f"labels holds {label}; each must be from 0 to 32, or ignore_index=-100"
    with pytest.raises(ValueError, match=message):
        interop.fused_linear_cross_entropy(x, weight, labels)
    with pytest.raises(ValueError, match=message):
        interop.cross_entropy(x @ weight.T, labels)


@pytest.mark.cpu
@pytest.mark.exhaustive
def test_a_label_in_the_padding_raises(batch):
    x, weight, labels = batch
    with pytest.raises(ValueError, match="labels holds 30; each must be from 0 to 29"):
        interop.fused_linear_cross_entropy(x, weight.T, torch.full_like(labels, 30), weight_layout="HV", vocab_size=30)


@pytest.mark.cpu
@pytest.mark.parametrize(("count", "shifted"), [(None, "no"), (7, "yes"), (torch.tensor(7), "flat")])
def test_the_causal_loss_equals_that_of_transformers(count, shifted, batch):
    their_loss = pytest.importorskip("transformers.loss.loss_utils").ForCausalLMLoss
    x, weight, labels = batch
    shift_labels = {"no": None, "yes": labels.flip(1), "flat": labels.flatten()}[shifted]
    given = {
        "labels": labels,
        "vocab_size": 33,
        "num_items_in_batch": count,
        "shift_labels": shift_labels,
        "use_cache": 1,
    }
    expected = with_gradients(their_loss(2 * torch.tanh(x @ weight.T / 2), **given), x, weight)
    for source in {"hidden_states": x, "lm_head_weight": weight, "hidden_size": 16}, {"logits": x @ weight.T}:
        assert_close(
            with_gradients(interop.causal_lm_loss(**source, **given, final_logit_softcapping=2.0), x, weight), expected
        )


@pytest.mark.cpu
@pytest.mark.parametrize("count", [0, 7])
def test_the_count_divides_only_the_losses(count, batch):
    x, weight, labels = batch
    options = {
        "num_items_in_batch": count,
        "lse_square_scale": 0.1,
        "return_z_loss": True,
        "return_token_accuracy": True,
    }
    ours = interop.causal_lm_loss(labels=labels, hidden_states=x, lm_head_weight=weight, **options)
    theirs = reference.causal_lm_loss(*batch, **options)
    assert_close(ours._asdict(), theirs._asdict())
    assert_close(with_gradients(ours.loss, x), with_gradients(theirs.loss, x))
    assert (ours.loss == 0) == (count == 0)


def test_bad_arguments_name_the_remedy(batch):
    x, weight, labels = batch
    with pytest.raises(TypeError, match="integer class ids"):
        interop.cross_entropy(x, labels.float())
    with pytest.raises(TypeError, match="no option 'in_place'"):
        interop.CrossEntropyLoss(in_place=True)
    with pytest.raises(ValueError, match="reduction='avg'"):
        interop.FusedLinearCrossEntropyLoss(reduction="avg")
    with pytest.raises(ValueError, match="lm_head_weight is None"):
        interop.causal_lm_loss(labels=labels, hidden_states=x)
    with pytest.raises(ValueError, match="hidden_size=8"):
        interop.causal_lm_loss(labels=labels, hidden_states=x, lm_head_weight=weight, hidden_size=8)
    with pytest.raises(ValueError, match="both None"):
        interop.causal_lm_loss(logits=x)
    with pytest.raises(ValueError, match="mean the same"):
        interop.causal_lm_loss(x, labels, softcap=1.0, final_logit_softcapping=2.0)

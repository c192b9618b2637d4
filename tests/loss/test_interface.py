"""The fused loss under JAX's transformations, beside PyTorch, and on bad arguments."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.loss.problems import BF16, F32, Problem, first_schedule_by_default, fused, of_arrays, problem, reference
from tests.support.accuracy import assert_accurate, relative_error, with_gradients
from tests.support.sweeps import slow, xla_by_default


def naive(inputs, **options):
    return reference(inputs, **options)["loss"]


@pytest.mark.cpu
@pytest.mark.parametrize("reduction", ["mean", slow("sum"), slow("none")])
def test_agrees_with_pytorch(reduction):
    torch = pytest.importorskip("torch")
    inputs = problem(dtype=F32, bias=True)
    class_weights = np.linspace(0.1, 2, 300, dtype=np.float32)
    options = {"reduction": reduction, "label_smoothing": 0.15}
    loss = of_arrays(fused, inputs.labels, ce_weight=class_weights, **options)
    arrays = inputs.x, inputs.weight, inputs.bias
    ours = jax.jit(jax.value_and_grad(lambda *arrays: jnp.square(loss(*arrays)).sum(), (0, 1, 2)))(*arrays)

    tensors = [torch.tensor(np.float64(array), requires_grad=True) for array in arrays]
    logits, labels = torch.nn.functional.linear(*tensors), torch.tensor(inputs.labels).long()
    theirs = torch.nn.functional.cross_entropy(logits, labels, torch.tensor(class_weights).double(), **options)
    theirs = theirs.square().sum()
    for actual, exact in zip(jax.tree.leaves(ours), [theirs, *torch.autograd.grad(theirs, tensors)], strict=True):
        assert relative_error(actual, exact.detach()) < 1e-5


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_with_and_without_jit(self):
        inputs = problem(dtype=F32)
        chex.assert_trees_all_close(self.variant(fused)(inputs), naive(inputs), rtol=1e-5)


def test_new_labels_do_not_retrace():
    chex.clear_trace_counter()
    x, weight, labels, _ = problem(dtype=F32)
    step = jax.jit(jax.grad(chex.assert_max_traces(pk.fused_linear_cross_entropy, n=1)))
    assert step(x, weight, labels).any()
    assert not step(x, weight, np.full_like(labels, -100)).any()


@xla_by_default
def test_vmap_scan_and_checkpoint(implementation):
    x, weight, labels, _ = problem((2, 12), vocabulary=40)

    def nested(loss, **options):
        def one(x, weight, labels):
            return loss(Problem(x, weight, labels), **options)

        def run(x, weight):
            scanned = jax.lax.map(lambda row: jax.checkpoint(one)(row[0], weight, row[1]), (x[:1], labels[:1]))
            return scanned, jax.vmap(one, (0, None, 0))(x, weight, labels)

        return with_gradients(run)

    assert_accurate(nested(fused, implementation=implementation), nested(naive), x, weight.astype(F32), dtype=BF16)


@pytest.mark.exhaustive
def test_vmap_over_weights_with_recomputing():
    x, weight, labels, _ = problem(dtype=F32, vocabulary=20)

    def mapped(loss):
        return with_gradients(jax.vmap(of_arrays(loss, labels, reduction="none", chunk_size=16), (None, 0)))

    assert_accurate(mapped(fused), mapped(naive), x, jnp.stack([weight, -weight]), dtype=F32)


@pytest.mark.exhaustive
@first_schedule_by_default
@pytest.mark.parametrize("frozen", [slow(0), 1])
def test_frozen_input_leaves_the_other_gradient_unchanged(schedule, frozen):
    inputs = problem(dtype=F32)
    loss = of_arrays(fused, inputs.labels, **schedule)
    alone, both = jax.jit(lambda *a: (jax.grad(loss, 1 - frozen)(*a), jax.grad(loss, (0, 1))(*a)))(*inputs[:2])
    assert alone.any()
    np.testing.assert_allclose(alone, both[1 - frozen], rtol=1e-6, atol=1e-9)


@pytest.mark.cpu
@pytest.mark.parametrize(("wrt", "products"), [((), 1), ((0,), 2), ((1,), 2), ((0, 1), 3)])
def test_only_wanted_products_are_traced(wrt, products):
    x, weight = jax.ShapeDtypeStruct((64, 512), F32), jax.ShapeDtypeStruct((32768, 512), F32)
    loss = of_arrays(fused, np.zeros(64, np.int32), implementation="xla")
    text = jax.jit(jax.grad(loss, wrt) if wrt else loss).lower(x, weight).as_text()
    assert len(re.findall("stablehlo.dot_general", text)) == products


@pytest.mark.exhaustive
def test_works_with_64_bit_types():
    inputs = problem(dtype=F32, bias=True)
    with jax.enable_x64():
        for options in ({"label_smoothing": 0.1}, {"low_memory": True, "use_token_scaling": True}):
            ours, theirs = (
                jax.jit(jax.value_and_grad(of_arrays(loss, np.int64(inputs.labels), chunk_size=16, **options)))
                for loss in (fused, naive)
            )
            chex.assert_trees_all_close(ours(*inputs[:2]), theirs(*inputs[:2]), atol=1e-5)
            assert ours(*inputs[:2])[0].dtype == F32


@pytest.mark.parametrize(
    "to_array", [slow(np.asarray), slow(jnp.asarray), lambda labels: labels.clip(0).astype(np.uint16)]
)
def test_causal_loss_scores_each_position_against_the_next_label(to_array):
    x, weight, labels, _ = problem((2, 7), dtype=F32)
    labels = to_array(labels)
    expected = naive(Problem(x[:, :-1], weight, np.int32(labels)[:, 1:]), reduction="none")
    actual = pk.causal_lm_loss(x, weight, labels, reduction="none")
    np.testing.assert_allclose(actual, jnp.pad(expected, ((0, 0), (0, 1))), rtol=1e-5)


def test_causal_loss_divides_only_the_losses_by_the_count():
    x, weight, labels, _ = problem((2, 7), dtype=F32)
    options = {"lse_square_scale": 0.1, "softcap": 9.0}
    flags = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
    output = pk.causal_lm_loss(x, weight, shift_labels=labels, num_items_in_batch=jnp.int32(20), **options, **flags)
    sums = reference(Problem(x, weight, labels), reduction="sum", **options)
    expected = sums["loss"] / 20, sums["z_loss"] / 20, sums["token_accuracy"], sums["predicted_tokens"]
    chex.assert_trees_all_close(tuple(output[:4]), expected, rtol=1e-5)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "avg"}, ValueError, "reduction='avg'"),
        ({"weight_layout": "HV"}, ValueError, r"\[hidden, vocabulary\]"),
        ({"weight_layout": "vh"}, ValueError, "weight_layout='vh'"),
        ({"labels": np.zeros(5, np.int32)}, ValueError, r"labels has shape \(5,\)"),
        ({"labels": np.zeros(4)}, TypeError, "labels has dtype float64"),
        ({"x": np.zeros((4, 8), np.int32)}, TypeError, "x has dtype int32"),
        ({"weight": np.zeros((0, 8), np.float32)}, ValueError, "size 0"),
        ({"bias": np.zeros(5, np.float32)}, ValueError, "bias has shape"),
        ({"ce_weight": np.zeros((6, 1), np.float32)}, ValueError, "ce_weight has shape"),
        ({"token_weights": np.zeros(3)}, ValueError, "token_weights has shape"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing=1.5"),
        ({"label_smoothing": jnp.zeros(())}, TypeError, "static argument"),
        ({"softcap": 0}, ValueError, "softcap=0"),
        ({"lse_square_scale": float("nan")}, ValueError, "lse_square_scale=nan"),
        ({"ignore_index": None}, TypeError, "ignore_index=None"),
        ({"vocab_size": 7}, ValueError, "vocab_size=7"),
        ({"chunk_size": 0}, ValueError, "chunk_size=0"),
        ({"accum_dtype": jnp.int32}, ValueError, "accum_dtype='int32'"),
        ({"vocab_axis": "model"}, ValueError, "vocab_axis='model' names no axis"),
        ({"data_axis": "data"}, ValueError, "data_axis='data' names no axis"),
        ({"implementation": "triton"}, ValueError, "implementation='triton'"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"x": np.zeros((4, 8), np.float32), "weight": np.zeros((6, 8), np.float32), "labels": np.arange(4)}
    with pytest.raises(error, match=message):
        pk.fused_linear_cross_entropy(**arguments | change)


def test_causal_loss_needs_labels():
    with pytest.raises(ValueError, match="both None"):
        pk.causal_lm_loss(np.zeros((4, 8), np.float32), np.zeros((6, 8), np.float32))


@pytest.mark.parametrize("given_logits", [False, slow(True)])
def test_second_derivatives(given_logits):
    x, weight, labels, _ = problem(6, 8, 11, F32)
    options = {"use_token_scaling": True, "lse_square_scale": 0.1, "implementation": "xla"}

    def from_logits(inputs, **options):
        return pk.cross_entropy(inputs.x @ inputs.weight.T, inputs.labels, **options)

    def penalty_gradient(loss):
        return jax.grad(lambda x, weight: jnp.square(jax.grad(of_arrays(loss, labels, **options))(x, weight)).sum())

    ours = from_logits if given_logits else fused
    assert_accurate(penalty_gradient(ours), penalty_gradient(naive), x, weight, dtype=F32)


@pytest.mark.parametrize(
    "options",
    [
        {"implementation": "mosaic", "accum_dtype": BF16},
        {"implementation": "xla", "accum_dtype": BF16},
        {"implementation": "xla", "low_memory": True},
    ],
    ids=str,
)
def test_strict_promotion_and_numpy_options(options):
    x, weight, labels, bias = problem(weight_dtype=F32, bias=True)
    numbers = {"chunk_size": np.int64(16), "ignore_index": np.int64(-100), "label_smoothing": np.float32(0.1)}
    step = jax.grad(of_arrays(fused, labels, **numbers, **options), (0, 1, 2))
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.enable_x64(options["implementation"] == "xla"),
    ):
        assert [gradient.dtype for gradient in jax.eval_shape(step, x, weight, bias)] == [BF16, F32, F32]

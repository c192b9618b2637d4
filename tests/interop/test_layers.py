import copy
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import interop
from interop import reference
from interop.nn.buckets import bucket
from interop.nn.layers import is_intercepted
from interop.parity import check as parity
from tests.support.sweeps import sweep

MLPS = [
    (interop.SwiGLUMLP, "silu", "silu", {}),
    (interop.GeGLUMLP, "gelu_pytorch_tanh", "gelu_tanh", {}),
    (interop.GeGLUMLP, "gelu", "gelu_exact", {}),
    (interop.TiledSwiGLUMLP, "swish", "silu", {"num_shards": 3}),
    (interop.TiledGeGLUMLP, None, "gelu_tanh", {}),
]


def config(activation="silu", **more):
    return types.SimpleNamespace(hidden_size=16, intermediate_size=44, hidden_act=activation, **more)


def assert_same_layer(ours, theirs, *inputs):
    """With the same state dict: the same outputs, and the same gradients for inputs and parameters."""
    ours.to(inputs[0].device).load_state_dict(theirs.to(inputs[0].device).state_dict())
    results = []
    for layer in ours, theirs:
        out = layer(*inputs)
        cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        results.append((out, torch.autograd.grad(out, [*inputs, *layer.parameters()], cotangent)))
    assert_close(*results, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("options", [{}, {"offset": 1.0, "casting_mode": "gemma", "eps": 0.1}])
def test_rms_norm(options, randn):
    ours, theirs, x = interop.RMSNorm(24, **options), reference.RMSNorm(24, **options), randn(2, 5, 24)
    assert torch.equal(ours.weight + ours.offset, torch.ones(24))
    nn.init.normal_(theirs.weight)
    assert_same_layer(ours, theirs, x)
    with torch.no_grad():
        assert_close(ours(x, residual=x * x), (theirs(x + x * x), x + x * x))


@pytest.mark.cpu
def test_rms_norm_without_a_weight(randn):
    assert_same_layer(interop.RMSNorm(24, 1e-6, elementwise_affine=False), nn.RMSNorm(24, 1e-6, False), randn(3, 24))


@pytest.mark.parametrize("recording", [False, True])
def test_a_bfloat16_parameter_stays_bfloat16(recording, randn):
    weight, x = nn.Parameter(randn(16, 8, dtype=torch.bfloat16)), randn(3, 8, dtype=torch.bfloat16)
    with torch.set_grad_enabled(recording):
        out = interop.tiled_linear(x, weight)
    assert_close(out, x @ weight.T)
    assert out.requires_grad == recording
    if recording:
        out.sum().backward()
        assert_close(weight.grad, x.detach().sum(0).expand(16, 8))


@pytest.mark.parametrize(("layer", "named", "activation", "options"), sweep(MLPS, default=[MLPS[1], MLPS[3]]))
@pytest.mark.cpu
def test_mlps(layer, named, activation, options, randn):
    bias = activation == "silu"
    theirs = reference.GatedMLP(16, 44, activation=activation, bias=bias)
    assert_same_layer(layer(config(named, mlp_bias=bias), **options), theirs, randn(2, 7, 16, scale=3))


@pytest.mark.cpu
@pytest.mark.parametrize(("layer", "named", "activation", "options"), sweep(MLPS, default=[MLPS[1], MLPS[3]]))
def test_a_wrapped_or_hooked_projection_is_called(layer, named, activation, options, randn):
    ours, theirs = layer(config(named), **options), reference.GatedMLP(16, 44, activation=activation)
    for mlp in ours, theirs:
        if options:
            mlp.up_proj = nn.Sequential(mlp.up_proj, nn.Tanh())
        else:
            mlp.down_proj.register_forward_hook(lambda module, args, out: out * 2)
    assert_same_layer(ours, theirs, randn(2, 7, 16, scale=3))


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_every_kind_of_hook_is_seen(kind):
    """PyTorch has no public way to ask for a module's hooks."""
    linear = nn.Linear(1, 1)
    with getattr(linear, f"register_{kind}_hook")(print):
        assert is_intercepted(linear)
    assert not is_intercepted(linear)


@pytest.mark.cpu
def test_an_mlp_saves_its_own_weights_and_no_copies(randn, device):
    mlp, x, saved = interop.TiledSwiGLUMLP(config(), num_shards=2).to(device), randn(2, bucket(7), 16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        mlp(x)
    assert sorted(t.data_ptr() for t in saved if t.numel()) == sorted(
        tensor.data_ptr() for tensor in (x, *mlp.parameters())
    )


@pytest.mark.cpu
def test_an_mlp_under_autocast_keeps_float32_gradients(randn, device):
    ours, x = interop.SwiGLUMLP(config()).to(device), randn(2, 7, 16)
    theirs = reference.GatedMLP(16, 44).to(device)
    theirs.load_state_dict(ours.state_dict())
    results = []
    for mlp in ours, theirs:
        with torch.autocast(device, dtype=torch.bfloat16):
            out = mlp(x)
        results.append((out, torch.autograd.grad(out.sum(), [x, *mlp.parameters()])))
    assert_close(*results, atol=3e-2, rtol=3e-2)


@pytest.mark.cpu
def test_tiled_linear(randn):
    assert_same_layer(
        interop.TiledLinear(16, 9, num_shards=4), reference.TiledLinear(16, 9, num_shards=3), randn(2, 10, 16)
    )


@pytest.mark.parametrize("heads_inside", [False, True])
def test_rotary_functions_follow_the_memory_of_their_inputs(heads_inside, randn, device):
    q, k = (randn(2, 5, heads, 8).transpose(1, 2) for heads in (4, 2))
    q, k = (q, k) if heads_inside else (q.contiguous(), k.contiguous())
    inputs = q, k, *reference.rope_tables(torch.arange(10, device=device).view(2, 5), 8)

    def both(module):
        return lambda q, k, *tables: (module.apply_rotary_pos_emb(q, k, *tables), module.rope(q, *tables, head_axis=1))

    ours, theirs = (parity.evaluate(both(module), inputs, None) for module in (interop, reference))
    assert not [d for d in parity.compare(ours, theirs, inputs) if d.fault]
    assert [out.stride() for out in ours.outputs.values()] == [q.stride(), k.stride(), q.stride()]


@pytest.mark.cpu
def test_layers_can_be_copied(randn, device):
    layer, x = interop.RMSNorm(24, device=device), randn(3, 24)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_bad_arguments_name_the_remedy(randn):
    with pytest.raises(ValueError, match=r"activation 'gelu'; SwiGLUMLP takes one of \['silu', 'swish'\]"):
        interop.SwiGLUMLP(config("gelu"))
    with pytest.raises(ValueError, match=r"weight has shape \(8, 4\)"):
        interop.tiled_linear(randn(3, 8), randn(8, 4))
    with pytest.raises(ValueError, match=r"bias has shape \(1,\)"):
        interop.tiled_linear(randn(3, 8), randn(4, 8), randn(1))

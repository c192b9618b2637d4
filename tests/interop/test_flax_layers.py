"""Each Flax layer, called through the bridge, against the reference layer with the same state dict."""

import jax
import pytest
import torch
from flax import nnx
from torch.testing import assert_close

import flax_modules
from interop import reference, to_jax, to_torch, torch_function
from tests.support.sweeps import slow

pytestmark = pytest.mark.cpu
METHODS = {
    "call": lambda layer, x, ids: layer(x),
    "lookup": lambda layer, x, ids: layer(ids),
    "attend": lambda layer, x, ids: layer.attend(x),
    "loss": lambda layer, x, ids: layer.loss(x, ids, label_smoothing=0.1),
}


@pytest.mark.parametrize(
    ("name", "sizes", "options", "method"),
    [
        ("RMSNorm", (12,), {"offset": 1.0, "casting_mode": "gemma"}, "call"),
        ("Linear", (12, 7), {}, "call"),
        slow("TiledLinear", (12, 7), {"num_shards": 3}, "call"),
        slow("GatedMLP", (12, 20), {"activation": "gelu_tanh"}, "call"),
        slow("MLP", (12, 20), {"activation": "relu2"}, "call"),
        ("Embedding", (33, 12), {}, "lookup"),
        slow("Embedding", (33, 12), {}, "attend"),
        slow("Embedding", (33, 12), {}, "loss"),
        slow("LMHead", (33, 12), {}, "call"),
        ("LMHead", (33, 12), {}, "loss"),
    ],
)
def test_outputs_and_parameter_gradients_match(name, sizes, options, method, randn):
    theirs = getattr(reference, name)(*sizes, **options)
    ours = getattr(flax_modules, name)(*sizes, **options, rngs=nnx.Rngs(0))
    ours.load_weights({key: value.numpy() for key, value in theirs.state_dict().items()})
    graph, state = nnx.split(ours)
    state = jax.tree.map(torch.Tensor.requires_grad_, to_torch(state, copy=True))
    x, ids, run = randn(2, 5, 12), torch.randint(33, (2, 5)), METHODS[method]

    actual = torch_function(lambda state, x, ids: run(nnx.merge(graph, state), x, ids))(state, x, ids)
    expected = run(theirs, x, ids)
    assert_close(actual, expected)
    cotangent = torch.randn_like(expected)
    actual.backward(cotangent)
    expected.backward(cotangent)
    gradients = nnx.merge(graph, to_jax(jax.tree.map(lambda leaf: leaf.grad, state))).export_weights()
    assert_close(gradients, {key: parameter.grad.numpy() for key, parameter in theirs.named_parameters()})

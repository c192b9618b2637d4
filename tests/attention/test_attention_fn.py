"""The op inside Flax's own attention layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_modules as fm
from tests.attention.problems import runs
from tests.support.accuracy import normal, relative_error, with_gradients

pytestmark = [pytest.mark.cpu, pytest.mark.ecosystem]

X = normal(0, (2, 7, 8))


def layer(**options):
    options = {"num_kv_heads": 1, "decode": False, "keep_rngs": False} | options
    abstract = nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0), **options))
    leaves, structure = jax.tree.flatten(abstract)
    return structure.unflatten(normal(seed, leaf.shape, scale=0.5) for seed, leaf in enumerate(leaves))


@pytest.mark.parametrize("causal_in_call", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_packed_layer_equals_flaxs_with_a_dense_mask(causal_in_call):
    ids = runs([(0, 2), (1, 5)], [(0, 7)])
    dense = (ids[:, None, :, None] == ids[:, None, None, :]) & np.tri(7, dtype=bool) & ~np.tri(7, k=-3, dtype=bool)

    @jax.jit
    def run(layer, mask):
        output, (d_layer, dx) = with_gradients(lambda m, x: m(x, mask=mask, is_causal=causal_in_call))(layer, X)
        return output, dx, d_layer.key.kernel[...]

    ours = layer(attention_fn=fm.AttentionFn(is_causal=not causal_in_call, local_window_size=2))
    assert max(map(relative_error, run(ours, fm.SegmentMask(ids)), run(layer(), dense))) < 1e-5


def test_equal_layers_share_a_trace_and_dropout_may_be_switched_off():
    first, second = (
        layer(attention_fn=fm.AttentionFn(softcap=3.0), dtype=jnp.bfloat16, dropout_rate=0.1, deterministic=True)
        for _ in range(2)
    )
    assert nnx.graphdef(first) == nnx.graphdef(second)
    assert jax.eval_shape(lambda: first(X)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"dropout_rate": 0.1}, {"deterministic": False}, "dropout_rate=0.1"),
        ({}, {"mask": np.ones((2, 1, 7, 7), bool)}, "no dense mask"),
        ({}, {"sow_weights": True}, "sow_weights"),
        ({}, {"input_positions": np.zeros((2, 7), int)}, "input_positions"),
    ],
)
def test_what_it_cannot_compute_is_refused(options, call, message):
    attend = layer(attention_fn=fm.AttentionFn(), **options)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: attend(X, **call | {"rngs": nnx.Rngs(0)}))

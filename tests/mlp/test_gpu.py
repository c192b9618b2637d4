"""Sizes that only a GPU can run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import device
from tests.mlp.support import arrays, assert_matches_naive, fused_kernels, training_step
from tests.support.accuracy import normal, relative_error

pytestmark = pytest.mark.gpu
BF16 = jnp.bfloat16


@pytest.mark.parametrize(
    ("op", "sizes", "activation", "layout", "biases"),
    [
        (pk.gated_mlp, (4099, 576, 1536), "silu", "IO", False),
        (pk.gated_mlp, (1001, 896, 4864), "gelu_tanh", "OI", True),
        (pk.gated_mlp, (300, 3584, 18944), "silu", "IO", False),
        (functools.partial(pk.gated_mlp, save_product=False), (4099, 2048, 1536), "silu", "IO", False),
        (functools.partial(pk.gated_mlp, save_product=False), (1001, 896, 4864), "gelu_tanh", "OI", True),
        (pk.gated_mlp, (520, 576, 1536), "gelu_exact", "IO", True),
        (functools.partial(pk.tiled_gated_mlp, num_shards=4), (4099, 896, 4864), "silu", "OI", True),
    ],
)
def test_real_models(op, sizes, activation, layout, biases):
    inputs = arrays(*sizes, dtype=BF16, biases=biases, layout=layout)
    assert_matches_naive(op, inputs, activation=activation, kernel_layout=layout, implementation="mosaic")


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 30, 1e6])
def test_a_saved_product_at_any_scale(scale):
    x, *weights = arrays(256, 128, 192, dtype=BF16)
    assert_matches_naive(pk.gated_mlp, (x * scale, *weights), save_product=True, implementation="mosaic")


@pytest.mark.parametrize("save_product", [False, True])
def test_the_default_is_fused_and_repeats_exactly(save_product):
    inputs = *arrays(8192, 896, 4864, dtype=BF16), normal(9, (8192, 896), BF16)
    lowered = jax.jit(training_step(functools.partial(pk.gated_mlp, save_product=save_product))).lower(*inputs)
    assert bool(fused_kernels(lowered.as_text())) == (device.current_gpu().capability[0] == 9)
    step = lowered.compile()
    first = jax.device_get(step(*inputs))
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(step(*inputs)), first)


@pytest.mark.parametrize(("op", "hidden", "intermediate"), [(pk.gated_mlp, 64, 4096), (pk.tiled_gated_mlp, 4096, 64)])
def test_rows_past_two_to_the_31_elements(op, hidden, intermediate):
    tokens, step = 524288 + 16, training_step(functools.partial(op, implementation="mosaic"), [0])
    last, *weights = arrays(16, hidden, intermediate, dtype=BF16)

    @jax.jit
    def at_the_end(last, *weights):
        x = jnp.pad(last, ((tokens - 16, 0), (0, 0)), constant_values=1)
        y, (dx,) = jax.lax.optimization_barrier(step(x, *weights, x))
        return y[-16:], dx[-16:]

    alone = jax.tree.leaves(jax.jit(step)(last, *weights, last))
    assert max(map(relative_error, at_the_end(last, *weights), alone)) < 4e-3

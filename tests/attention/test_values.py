"""Outputs and gradients against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.reference import attention as reference
from tests.attention.problems import arrays, check, runs
from tests.support.accuracy import relative_error

exhaustive = pytest.mark.exhaustive

PACKED = runs([(-1, 9), (0, 61), (1, 1), (2, 79)], [(4, 131), (5, 12), (-1, 7)])

# The first two use every option between them.
CASES = {
    "packed, capped, windowed, with sinks": (
        {"length": 150, "batch": (2,), "sinks": True},
        {"ids": PACKED, "is_causal": True, "local_window_size": (70, 0), "softcap": 2.0, "scale": 0.3},
    ),
    "float16, unequal lengths, a padded head, deterministic": (
        {"length": 70, "key_length": 131, "heads": (2, 2), "size": 40, "dtype": jnp.float16},
        {"deterministic": True},
    ),
    "head size 128": ({"length": 256, "size": 128, "heads": (4, 2)}, {"is_causal": True}),
    "head size 256": ({"length": 200, "size": 256}, {"is_causal": True, "softcap": 50.0, "local_window_size": 99}),
    "head size 1": ({"length": 65, "size": 1, "heads": (3, 1)}, {"is_causal": True}),
    "packed in both directions": ({"length": 150, "batch": (2,), "dtype": jnp.float16}, {"ids": PACKED}),
    "queries beyond every window": ({"length": 260, "key_length": 60}, {"local_window_size": (10, 3)}),
    "keys beyond every query": ({"length": 60, "key_length": 260, "sinks": True}, {"is_causal": True}),
    "only the future": ({"length": 140}, {"local_window_size": (0, None)}),
    "a negative scale": ({"length": 140}, {"is_causal": True, "scale": -0.2}),
    "a scale of zero": ({"length": 140, "sinks": True}, {"is_causal": True, "scale": 0.0}),
    "one token": ({"length": 1, "sinks": True}, {"is_causal": True}),
}


@pytest.mark.parametrize("name", [n if i < 2 else pytest.param(n, marks=exhaustive) for i, n in enumerate(CASES)])
def test_options(name, implementation):
    shape, options = CASES[name]
    check(implementation, arrays(**shape), **options)


@pytest.mark.quick
def test_float32_with_two_batch_axes_in_blocks_of_the_usual_size():
    ids = runs([(0, 300), (1, 500), (-1, 230)], [(-1, 513), (3, 517)])[:, None]
    operands = arrays(1030, batch=(2, 1), size=8, dtype=jnp.float32, sinks=True)
    check("xla", operands, ids, is_causal=True, softcap=3.0)


@pytest.mark.parametrize("seed", [s if s < 1 else pytest.param(s, marks=exhaustive) for s in range(14)])
def test_random_masks_and_lengths_around_the_edges_of_tiles(seed, implementation):
    rng = np.random.default_rng(seed)
    edges = [edge + step for edge in (64, 128, 192, 256) for step in (-1, 0, 1)]

    def maybe(values):
        return rng.choice(values).item() if rng.random() < 0.5 else None

    length, key_length, ids = edges[(seed + 5) % len(edges)], None, None
    if seed % 3 == 2:
        key_length = maybe(edges)
    else:
        starts = np.isin(np.arange(length), rng.choice([1, 30, 100, *edges], 4))
        ids = rng.choice([-1, 0, 1, 2, 3, 4], 5).astype(np.int32)[np.cumsum(starts)][None]
    dtype = (jnp.bfloat16, jnp.float16)[rng.integers(2)]
    operands = arrays(length, key_length=key_length, dtype=dtype, sinks=rng.random() < 0.5)
    window = maybe([1, *edges[:6]]), maybe([0, 1, *edges[:6]])
    check(implementation, operands, ids, is_causal=rng.random() < 0.5, local_window_size=window, softcap=maybe([1.5]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"length": 256, "batch": (2,), "heads": (8, 2)}, {"is_causal": True}),
        ({"length": 333, "size": 128, "dtype": jnp.float16}, {"is_causal": True, "scale": 0.2}),
        ({"length": 257, "size": 40}, {"is_causal": True, "local_window_size": 64}),
        ({"length": 300, "batch": ()}, {"local_window_size": (17, 0)}),
        ({"length": 130, "key_length": 66, "batch": (2, 3)}, {}),
    ],
)
def test_cudnn(shape, options):
    check("cudnn", arrays(**shape), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("deterministic", [False, True])
def test_long_packed_rows_on_the_default_path(size, deterministic):
    ids = runs([(0, 311), (1, 1290), (2, 87), (3, 640), (-1, 72)], [(0, 2400)])
    operands = arrays(2400, batch=(2,), heads=(4, 2), size=size, sinks=True)
    options = {"is_causal": True, "local_window_size": (1023, 0), "softcap": 30.0, "deterministic": deterministic}
    first = check(None, operands, ids, **options)
    if deterministic:
        jax.tree.map(np.testing.assert_array_equal, first, check(None, operands, ids, **options))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"key_length": 9, "batch": ()}, {"is_causal": True}),
        ({"key_length": 7, "batch": (2,)}, {"local_window_size": 2, "scale": 0.7}),
        ({"batch": (2,)}, {"local_window_size": (1, 3), "is_causal": True}),
    ],
)
def test_the_arguments_mean_what_they_do_in_jax_nn(shape, options):
    operands = arrays(6, heads=(6, 2), size=4, dtype=jnp.float32, **shape)
    attends = jax.nn.dot_product_attention, pk.dot_product_attention, reference.dot_product_attention
    theirs, *ours = jax.jit(lambda: [attend(*operands, **options) for attend in attends])()
    assert max(relative_error(output, theirs) for output in ours) < 1e-5

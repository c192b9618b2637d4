"""Outputs and gradients against float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import device
from pallas_kernels.mosaic.attention.problem import WIDTHS
from reference import attention as reference
from tests.attention.problems import ALWAYS, GPU, SLOW, arrays, cases_on_paths, check, runs
from tests.support.accuracy import relative_error
from tests.support.sweeps import slow

PACKED = runs([(-1, 9), (0, 61), (1, 1), (2, 79)], [(4, 131), (5, 12), (-1, 7)])

CASES = {
    "every option": (
        {"length": 150, "batch": (2,), "sinks": True},
        {"ids": PACKED, "is_causal": True, "local_window_size": (70, 0), "softcap": 2.0, "scale": 0.3},
    ),
    "float16, unequal lengths, a padded head": (
        {"length": 70, "key_length": 131, "heads": (2, 2), "size": 40, "dtype": jnp.float16},
        {},
    ),
    "head size 128": ({"length": 192, "size": 128, "heads": (2, 2)}, {"is_causal": True}),
    "head size 256": ({"length": 140, "size": 256}, {"is_causal": True, "softcap": 50.0, "local_window_size": 99}),
    "keys of 192 and values of 128": (
        {"length": 150, "batch": (2,), "size": 192, "value_size": 128, "sinks": True},
        {"ids": PACKED, "is_causal": True, "local_window_size": (70, 0), "softcap": 2.0},
    ),
    "heads of 512": (
        {"length": 300, "size": 512, "sinks": True},
        {
            "ids": runs([(-1, 9), (0, 250), (1, 34), (-1, 7)]),
            "is_causal": True,
            "local_window_size": (70, 0),
            "softcap": 2.0,
        },
    ),
    "wide keys, narrow values and unequal lengths": (
        {"length": 70, "key_length": 300, "heads": (4, 2), "size": 264, "value_size": 8, "dtype": jnp.float16},
        {},
    ),
    "wide queries beyond every window": (
        {"length": 700, "key_length": 60, "size": 320},
        {"local_window_size": (10, 3)},
    ),
    "wide values with a negative scale": ({"length": 140, "value_size": 576}, {"is_causal": True, "scale": -0.2}),
    "values wider than the keys": ({"length": 70, "key_length": 131, "size": 24, "value_size": 72}, {}),
    "keys without features": ({"length": 70, "size": 0, "value_size": 8}, {"is_causal": True, "scale": 1.0}),
    "head size 1": ({"length": 65, "size": 1, "heads": (3, 1)}, {"is_causal": True}),
    "packed in both directions": ({"length": 150, "batch": (2,), "dtype": jnp.float16}, {"ids": PACKED}),
    "queries beyond every window": ({"length": 260, "key_length": 60}, {"local_window_size": (10, 3)}),
    "keys beyond every query": ({"length": 60, "key_length": 260, "sinks": True}, {"is_causal": True}),
    "only the future": ({"length": 140}, {"local_window_size": (0, None)}),
    "a negative scale": ({"length": 140}, {"is_causal": True, "scale": -0.2}),
    "a scale of zero": ({"length": 140, "sinks": True}, {"is_causal": True, "scale": 0.0}),
    "one token": ({"length": 1, "sinks": True}, {"is_causal": True}),
}
MARKS = dict.fromkeys(CASES, (SLOW, GPU)) | {
    "every option": (ALWAYS, ALWAYS),
    "head size 128": (SLOW, ALWAYS),
    "head size 256": (SLOW, SLOW),
    "keys of 192 and values of 128": (ALWAYS, SLOW),
    "heads of 512": (SLOW, SLOW),
    "wide keys, narrow values and unequal lengths": (SLOW, SLOW),
    "values wider than the keys": (SLOW, SLOW),
    "float16, unequal lengths, a padded head": (SLOW, SLOW),
}


@cases_on_paths("name", MARKS)
def test_options(name, implementation, monkeypatch):
    # Each block of an interpreted kernel then runs several tasks.
    monkeypatch.setattr(device, "_H100", dataclasses.replace(device._H100, sm_count=2))
    shape, options = CASES[name]
    check(implementation, arrays(**shape), **options)


@pytest.mark.quick
@pytest.mark.exhaustive
def test_float32_with_two_batch_axes_in_blocks_of_the_usual_size():
    ids = runs([(0, 300), (1, 500), (-1, 230)], [(-1, 513), (3, 517)])[:, None]
    operands = arrays(1030, batch=(2, 1), size=8, dtype=jnp.float32, sinks=True)
    check("xla", operands, ids, is_causal=True, softcap=3.0)


EDGES = [edge + step for edge in (128, 64, 256, 192) for step in (1, 0, -1)]
LENGTHS, SIZES, GROUPS = [*EDGES, 1, 7, 8, 1000, 1025], [64, 32, 128, 80, 256, 96, 192], [2, 1, 3, 4, 8]
SEEDS = {seed: (SLOW if seed < 14 else None, SLOW if seed < 2 else GPU) for seed in range(35)} | {0: (ALWAYS, SLOW)}
VALUE_SIZES = dict(enumerate([128, 48, 1, 256, 64, 100, 128], start=len(SEEDS)))
SEEDS |= dict.fromkeys(VALUE_SIZES, (SLOW, GPU))
NATIVE_SIZES = dict(enumerate([(512, 512), (192, 128)] * 8, start=len(SEEDS)))
SEEDS |= dict.fromkeys(NATIVE_SIZES, (None, GPU))


@cases_on_paths("seed", SEEDS)
def test_random_masks_and_lengths_around_the_edges_of_tiles(seed, implementation):
    """The seeds reach each length twice, and each head size with each number of query heads to a key head."""
    rng = np.random.default_rng(seed)
    length, size, group = (values[seed % len(values)] for values in (LENGTHS, SIZES, GROUPS))

    def maybe(values):
        return rng.choice(values).item() if rng.random() < 0.5 else None

    key_length, ids = None, None
    if seed % 3 == 2:
        key_length = maybe(LENGTHS)
    else:
        starts = np.isin(np.arange(length), rng.choice([1, 30, 100, 700, *EDGES], 4))
        ids = np.array([0, *rng.integers(-1, 5, 4)], np.int32)[np.cumsum(starts)][None]
    shape = {"key_length": key_length, "heads": (group, 1) if seed % 2 == 0 else (2 * group, 2)}
    shape["size"], shape["value_size"] = NATIVE_SIZES.get(seed, (size, VALUE_SIZES.get(seed)))
    operands = arrays(length, **shape, dtype=(jnp.bfloat16, jnp.float16)[rng.integers(2)], sinks=rng.random() < 0.5)
    window = maybe([1, *EDGES[:6]]), maybe([0, 1, *EDGES[:6]])
    check(implementation, operands, ids, is_causal=rng.random() < 0.5, local_window_size=window, softcap=maybe([1.5]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"length": 256, "batch": (2,), "heads": (8, 2)}, {"is_causal": True}),
        ({"length": 333, "size": 128, "dtype": jnp.float16}, {"is_causal": True, "scale": 0.2}),
        ({"length": 257, "size": 40}, {"is_causal": True, "local_window_size": 64}),
        ({"length": 256, "size": 96, "value_size": 64}, {"is_causal": True}),
        ({"length": 256, "size": 20, "value_size": 64}, {}),
        ({"length": 300, "batch": ()}, {"local_window_size": (17, 0)}),
        ({"length": 130, "key_length": 66, "batch": (2, 3)}, {}),
    ],
)
def test_cudnn(shape, options):
    check("cudnn", arrays(**shape), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "value_size", "requested"),
    [(*sizes, path) for sizes in WIDTHS.items() for path in (None, "portable")] + [(512, 512, None)],
)
def test_more_tasks_than_blocks_give_the_same_bits_twice(size, value_size, requested, choices):
    ids = runs([(0, 311), (1, 630), (2, 87), (-1, 72)], [(0, 1100)], [(-1, 1100)], [(-1, 300), (0, 1), (1, 799)])
    operands = arrays(1100, batch=(4,), heads=(16, 8), size=size, value_size=value_size, sinks=True)
    options = {"is_causal": True, "local_window_size": (511, 0), "softcap": 30.0}
    jax.tree.map(np.testing.assert_array_equal, *(check(requested, operands, ids, **options) for _ in range(2)))
    assert set(choices()) == {("dot_product_attention", requested or "mosaic")}


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"key_length": 9, "batch": ()}, {"is_causal": True}),
        slow({"key_length": 7, "batch": (2,)}, {"local_window_size": 2, "scale": 0.7}),
        slow({"batch": (2,)}, {"local_window_size": (1, 3), "is_causal": True}),
    ],
)
def test_the_arguments_mean_what_they_do_in_jax_nn(shape, options):
    operands = arrays(6, heads=(6, 2), size=4, dtype=jnp.float32, **shape)
    attends = jax.nn.dot_product_attention, pk.dot_product_attention, reference.dot_product_attention
    theirs, *ours = jax.jit(lambda: [attend(*operands, **options) for attend in attends])()
    assert max(relative_error(output, theirs) for output in ours) < 1e-5

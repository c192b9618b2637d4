"""Every op of the catalogue under JAX's transforms on one device. tests/sharding does the same on meshes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from tests.sharding.catalogue import CASES, FORWARD_CASES, ONE_CASE_AN_OP
from tests.sharding.meshes import assert_matches, is_float, with_gradients
from tests.support.accuracy import relative_error
from tests.support.sweeps import sweep

# The kernels under these transforms are tested with each op, at sizes that they serve.
pytestmark = pytest.mark.cpu

# The loss has a gradient rule for each schedule.
NAMES = [*ONE_CASE_AN_OP, "loss, low memory", "loss, adapter on a frozen head"]
ONE_FOR_EACH_RULE = [
    name for name in NAMES if name.partition(",")[0] in ("add_rms_norm", "gated_mlp", "tiled", "lora_gated_mlp", "loss")
]


def two_examples(array):
    return jnp.stack([array, array[::-1]])


def batching_the_first(fn):
    return lambda x, *rest: jax.vmap(lambda x: fn(x, *rest))(two_examples(x))


def batching_all(fn):
    return lambda *arrays: jax.vmap(fn)(*map(two_examples, arrays))


def scan_of_checkpoint(fn):
    return lambda x, *rest: lax.map(lambda x: jax.checkpoint(fn)(x, *rest), two_examples(x))


@pytest.mark.parametrize(
    ("transform", "name"),
    sweep(
        itertools.product([batching_all, batching_the_first, scan_of_checkpoint], [*NAMES, *FORWARD_CASES]),
        default=[
            (batching_all, "gated_mlp, biases"),
            (batching_all, "quantize_nvfp4"),
            (batching_the_first, "tiled, FSDP"),
            (scan_of_checkpoint, "tiled_gated_mlp, FSDP"),
        ],
    ),
)
def test_values_and_gradients(transform, name):
    case = (CASES | FORWARD_CASES)[name]
    ours, naive = transform(case.op), transform(case.naive)
    if name in CASES:
        ours, naive = with_gradients(ours, case.frozen), with_gradients(naive, case.frozen)
    assert_matches(jax.jit(ours)(*case.arrays), naive, *case.arrays)


def assert_repeatable(case):
    """One cached trace must serve any set of differentiated inputs, in any order. See `ops/wanted.py`."""
    cached = jax.jit(case.op)
    trained = tuple(i for i, array in enumerate(case.arrays) if is_float(array) and i not in case.frozen)
    # The checkpoint hides the earlier derivative of the jit from JAX's caches, but not that of the op inside it.
    turns = [(cached, trained), (cached, trained[:1]), (cached, trained[-1:])]
    turns += [(lambda *arrays: lax.map(lambda _: jax.checkpoint(cached)(*arrays), jnp.zeros(1)), trained)]

    def gradients(fn, wrt, arrays):
        def objective(*arrays):
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(fn(*arrays)))

        return dict(zip(wrt, jax.grad(objective, wrt)(*arrays), strict=True))

    first, *later = jax.jit(lambda *arrays: [gradients(fn, wrt, arrays) for fn, wrt in turns])(*case.arrays)
    assert all(np.asarray(gradient).any() for gradient in first.values())
    assert max(relative_error(turn[index], first[index]) for turn in later for index in turn) < 1e-5


@pytest.mark.quick
@pytest.mark.parametrize("name", sweep(NAMES, default=ONE_FOR_EACH_RULE))
def test_other_inputs_frozen_each_time_and_then_scan_of_checkpoint(name):
    assert_repeatable(CASES[name])


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto], ids=str)
def test_other_inputs_frozen_each_time_on_a_mesh(kind):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices()[:2])):
        assert_repeatable(CASES["rms_norm"])


# What `tiled` promotes is up to the caller's function.
@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("tiled,")])
def test_mixed_dtypes_under_strict_promotion(name):
    case = CASES[name]
    x, *others = case.arrays[0].astype(jnp.bfloat16), *case.arrays[1:]

    def objective(x, *others):
        return jax.tree.leaves(case.op(x, *others))[0].astype(jnp.float32).sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        dx = jax.eval_shape(jax.grad(objective), x, *others)
    assert (dx.shape, dx.dtype) == (x.shape, x.dtype)


def test_tiled_takes_any_number_and_dtype_of_parameters():
    scales = [np.float32(1)] * 70 + [np.complex64(2)]

    def total(scales):
        return pk.tiled(lambda x, scales: x * sum(scales).real, jnp.ones((3, 2)), scales).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(total))(scales), 6)

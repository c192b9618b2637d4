"""Meshes of simulated devices, and the comparison of a sharded program with its formula on one device."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.support.accuracy import FLOORS, in_float64, relative_error
from tests.support.sweeps import sweep

SHAPES = [(1, 8), (2, 4), (8, 1), (2, 3)]
_TYPES = {"explicit": AxisType.Explicit, "auto": AxisType.Auto}

on_both_axis_types = pytest.mark.parametrize("kind", ["explicit", "auto"])


def by_default_on(kind):
    """Like `on_both_axis_types`, but only `make test-all` runs the other one."""
    return pytest.mark.parametrize("kind", sweep(_TYPES, default=[kind]))


def on_alternate_axis_types(names, default):
    """Every name on both axis types. `make test` runs each of `default` on one of them, in turn."""
    pairs = sweep(itertools.product(names, _TYPES), default=list(zip(default, itertools.cycle(_TYPES))))
    return pytest.mark.parametrize(("name", "kind"), pairs)


def make_mesh(kind, shape=(2, 4), names=("data", "model"), devices=None):
    """`kind` is "explicit" or "auto", or one of them for each axis."""
    kinds = (kind,) * len(shape) if isinstance(kind, str) else kind
    devices = np.array(jax.devices() if devices is None else devices)[: math.prod(shape)]
    return jax.sharding.Mesh(devices.reshape(shape), names, axis_types=tuple(_TYPES[kind] for kind in kinds))


def place(mesh, arrays, specs):
    return [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


@functools.cache
def with_gradients(fn, frozen=()):
    """Gives `fn`'s outputs, and the gradients of its floating-point arguments under a random cotangent."""

    def run(*arrays):
        trained = tuple(i for i, array in enumerate(arrays) if is_float(array) and i not in frozen)

        def objective(*arrays):
            outputs = fn(*arrays)
            leaves = enumerate(filter(is_float, jax.tree.leaves(outputs)))
            return sum((leaf * _cotangent(i, leaf.shape)).sum() for i, leaf in leaves), outputs

        gradients, outputs = jax.grad(objective, trained, has_aux=True)(*arrays)
        return outputs, gradients

    return run


def assert_matches(actual, naive, *arrays, dtype=jnp.float32):
    """`actual`, the outputs of a sharded run, follows the project's accuracy rule against unsharded `naive`."""
    exact = in_float64(naive, *arrays)
    baseline = exact if dtype == jnp.float32 else jax.jit(naive)(*arrays)
    leaves = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(baseline), jax.tree.leaves(exact), strict=True)
    for (path, ours), plain, truth in leaves:
        limit = max(FLOORS[jnp.dtype(dtype).name], 2 * relative_error(plain, truth))
        error = relative_error(ours, truth)
        assert error <= limit, f"output{jax.tree_util.keystr(path)} is off by {error:.2e}; the limit is {limit:.2e}"


def check(mesh, fn, naive, arrays, specs, frozen=()):
    """Checks `fn`'s outputs and gradients on `mesh`, and returns its compiled program."""
    sharded = place(mesh, arrays, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(fn, frozen)).lower(*sharded).compile()
        actual = compiled(*sharded)
    assert_matches(actual, with_gradients(naive, frozen), *arrays, dtype=arrays[0].dtype)
    return compiled


def _cotangent(seed, shape):
    """Exact in every dtype, so that runs at different precisions see the same one."""
    return np.round(np.random.default_rng(1000 + seed).standard_normal(shape, np.float32) * 16) / 16 + np.float32(
        1 / 32
    )

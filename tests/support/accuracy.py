"""The project's accuracy rule, and seeded inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

FLOORS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3}


def normal(seed, shape, dtype=jnp.float32, scale=1.0):
    values = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32) * np.float32(scale)
    return jnp.asarray(values.astype(dtype))


def relative_error(actual, exact):
    actual, exact = np.asarray(actual).astype(np.float64), np.asarray(exact).astype(np.float64)
    assert actual.shape == exact.shape
    distance = np.linalg.norm((actual - exact).ravel())
    return distance / (np.linalg.norm(exact.ravel()) or 1.0)


def in_float64(fn, *args):
    """`fn` on float64 copies of the floating-point arrays in `args`, as NumPy arrays."""

    def widen(leaf):
        return np.asarray(leaf).astype(np.float64) if jnp.issubdtype(leaf.dtype, jnp.floating) else np.asarray(leaf)

    with jax.enable_x64():
        return jax.device_get(jax.jit(fn)(*jax.tree.map(widen, args)))


def assert_accurate(fn, naive, *args, dtype):
    """Every output of `fn` is as close to `naive` in float64 as the rule asks.

    The limit is twice the error of `naive` on `args` as they are, or the floor of `dtype` (or of the output's own
    dtype) if that is larger. Returns the outputs of `fn`.
    """
    actual, exact = jax.jit(fn)(*args), in_float64(naive, *args)
    assert jax.tree.structure(actual) == jax.tree.structure(exact)
    # Compiled only for an output that is above its floor.
    baseline = functools.cache(lambda: jax.tree.leaves(jax.jit(naive)(*args)))
    for index, ((path, ours), truth) in enumerate(
        zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(exact), strict=True)
    ):
        error, limit = relative_error(ours, truth), max(FLOORS[jnp.dtype(dtype).name], FLOORS.get(ours.dtype.name, 0))
        if error > limit:
            # A naive formula that overflows must not raise the limit.
            limit = max(limit, np.nan_to_num(2 * relative_error(baseline()[index], truth), nan=0, posinf=0))
        assert error <= limit, f"output{jax.tree_util.keystr(path)} is off by {error:.2e}; the limit is {limit:.2e}"
    return actual


def with_gradients(fn, seed=0):
    """Turns `fn(*arrays)` into a function that gives its outputs and all gradients under a random cotangent.

    The cotangent is exact in every dtype, so that runs at different precisions see the same one.
    """

    def run(*arrays):
        outputs, pullback = jax.vjp(fn, *arrays)
        leaves, structure = jax.tree.flatten(outputs)
        cotangents = [
            (jnp.round(normal(seed + 1000 + i, leaf.shape) * 16) / 16 + 1 / 32).astype(leaf.dtype)
            for i, leaf in enumerate(leaves)
        ]
        gradients = pullback(structure.unflatten(cotangents))
        assert [g.dtype for g in jax.tree.leaves(gradients)] == [a.dtype for a in jax.tree.leaves(arrays)]
        return outputs, gradients

    return run

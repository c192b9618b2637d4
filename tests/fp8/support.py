"""What FP8's results are held to: an emulation of the same roundings, and the error of torchao's row-wise recipe."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.accuracy import FLOORS, relative_error
from tests.support.kernels import on_gpu

MATRICES = ((1,), (0,)), ((), ())
# Hopper's FP8 sums keep about 14 bits, which no emulation shows.
_GPU_SUMS = 2e-3


def step(fn):
    """`(*arrays, cotangent) -> (output, gradients)`."""

    def run(*arrays):
        output, pullback = jax.vjp(fn, *arrays[:-1])
        return output, pullback(arrays[-1].astype(output.dtype))

    return run


def errors(actual, expected):
    return np.array([relative_error(*pair) for pair in zip(*map(jax.tree.leaves, (actual, expected)), strict=True)])


def assert_emulated(actual, emulated, dtype=jnp.float32):
    assert errors(actual, emulated).max() <= FLOORS[jnp.dtype(dtype).name] + _GPU_SUMS * on_gpu()


@jax.custom_vjp
def rowwise_product(x, kernel):
    """torchao's row-wise recipe: each of the three products rounds its own operands, along the axis that it sums."""
    return _rounded(x, 1) @ _rounded(kernel, 0)


def _rowwise_gradients(operands, dy):
    x, kernel = operands
    return _rounded(dy, 1) @ _rounded(kernel, 1).T, _rounded(x, 0).T @ _rounded(dy, 0)


rowwise_product.defvjp(lambda x, kernel: (rowwise_product(x, kernel), (x, kernel)), _rowwise_gradients)


def _rounded(x, axis):
    _, exponent = jnp.frexp(448 / jnp.maximum(abs(x).max(axis, keepdims=True), 1e-12))
    scaled = jnp.clip(jnp.ldexp(x, exponent - 1), -448, 448)
    # On a GPU, XLA would otherwise drop the cast.
    return jnp.ldexp(jax.lax.optimization_barrier(scaled.astype(jnp.float8_e4m3fn)).astype(x.dtype), 1 - exponent)

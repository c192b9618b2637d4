"""A linear layer's three products, for either order of its kernel. Neither order is transposed in memory."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.ops.bias import add_bias

KernelLayout = Literal["IO", "OI"]

# The default of XLA's --xla_gpu_dot_merger_threshold_mb.
_MERGED_BELOW_BYTES = 64 * 2**20


def kernel_shape(features_in: int, features_out: int, layout: KernelLayout) -> tuple[int, int]:
    return (features_in, features_out) if layout == "IO" else (features_out, features_in)


def project(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, layout: KernelLayout) -> jax.Array:
    y = _contract(x, 1, kernel, layout.index("I"), x.dtype)
    return y if bias is None else add_bias(y, bias)


def input_gradient(dy: jax.Array, kernel: jax.Array, layout: KernelLayout) -> jax.Array:
    return _contract(dy, 1, kernel, layout.index("O"), dy.dtype)


def kernel_gradient(x: jax.Array, dy: jax.Array, layout: KernelLayout, dtype: DTypeLike) -> jax.Array:
    """Rounded once, from the float32 sum to `dtype`."""
    left, right = (x, dy) if layout == "IO" else (dy, x)
    return _contract(left, 0, right, 0, dtype if dtype == x.dtype else jnp.float32).astype(dtype)


def bias_gradient(dy: jax.Array, dtype: DTypeLike) -> jax.Array:
    return dy.sum(axis=0, dtype=jnp.float32).astype(dtype)


def twin(shared: jax.Array, partner: jax.Array) -> jax.Array:
    """`shared`, for its second product. `partner` is the first product's other operand, or its result.

    XLA merges small products that share an operand, and joining and splitting their arrays costs more than it
    saves. Large ones get no barrier, which would make a tile a copy where it is now a view.
    """
    return lax.optimization_barrier(shared) if partner.nbytes < _MERGED_BELOW_BYTES else shared


def _contract(left: jax.Array, left_axis: int, right: jax.Array, right_axis: int, dtype: DTypeLike) -> jax.Array:
    axes = ((left_axis,), (right_axis,)), ((), ())
    return lax.dot_general(left, right.astype(left.dtype), axes, preferred_element_type=dtype)

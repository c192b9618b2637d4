"""A linear layer's three products, for either order of its kernel. Neither order is transposed in memory.

`Scaled` activations make them FP8 products, whose kernel is an `Fp8Kernel`.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.dispatch import Implementation
from pallas_kernels.fp8_scales import Scaled
from pallas_kernels.ops.bias import add_bias
from pallas_kernels.ops.fp8 import products as fp8

KernelLayout = Literal["IO", "OI"]
type Matrix = jax.Array | Scaled

# The default of XLA's --xla_gpu_dot_merger_threshold_mb.
_MERGED_BELOW_BYTES = 64 * 2**20


def kernel_shape(features_in: int, features_out: int, layout: KernelLayout) -> tuple[int, int]:
    return (features_in, features_out) if layout == "IO" else (features_out, features_in)


def project(x: Matrix, kernel: Any, bias: jax.Array | None, layout: KernelLayout) -> Any:
    if isinstance(x, Scaled):
        return fp8.multiply(x, kernel.by_output, bias)
    y = _contract(x, 1, kernel, layout.index("I"), x.dtype)
    return y if bias is None else add_bias(y, bias)


def input_gradient(dy: Matrix, kernel: Any, layout: KernelLayout) -> Any:
    if isinstance(dy, Scaled):
        return fp8.multiply(dy, kernel.by_input)
    return _contract(dy, 1, kernel, layout.index("O"), dy.dtype)


def kernel_gradient(
    x: Any, dy: Any, layout: KernelLayout, dtype: DTypeLike, implementation: Implementation = "xla"
) -> jax.Array:
    """Rounded once, from the float32 sum to `dtype`. `implementation` transposes FP8 operands."""
    left, right = (x, dy) if layout == "IO" else (dy, x)
    if isinstance(x, Scaled):
        return fp8.sum_over_tokens(implementation, left, right, dtype)
    return _contract(left, 0, right, 0, dtype if dtype == x.dtype else jnp.float32).astype(dtype)


def bias_gradient(dy: jax.Array, dtype: DTypeLike) -> jax.Array:
    return dy.sum(axis=0, dtype=jnp.float32).astype(dtype)


def twin(shared: Any, partner: Matrix) -> Any:
    """`shared`, for its second product. `partner` is the first product's other operand, or its result.

    XLA merges small products that share an operand, and joining and splitting their arrays costs more than it
    saves. Large ones get no barrier, which would make a tile a copy where it is now a view.
    """
    if isinstance(shared, Scaled):
        return dataclasses.replace(shared, values=twin(shared.values, partner))
    nbytes = (partner.values if isinstance(partner, Scaled) else partner).nbytes
    return lax.optimization_barrier(shared) if nbytes < _MERGED_BELOW_BYTES else shared


def _contract(left: jax.Array, left_axis: int, right: jax.Array, right_axis: int, dtype: DTypeLike) -> jax.Array:
    axes = ((left_axis,), (right_axis,)), ((), ())
    return lax.dot_general(left, right.astype(left.dtype), axes, preferred_element_type=dtype)

"""`fp8_dot_general`, which takes the place of `lax.dot_general` in a linear layer."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.dispatch import Implementation
from pallas_kernels.fp8_scales import Scaled, dense
from pallas_kernels.ops.checks import float_array
from pallas_kernels.ops.fp8 import products, quantize
from pallas_kernels.ops.fp8.products import Fp8Kernel
from pallas_kernels.ops.precision import common_dtype
from pallas_kernels.ops.wanted import Wanted
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.varying import vary_together

_NAME = "fp8_dot_general"


def fp8_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`lax.dot_general` with its product, and both of its gradient's, in FP8.

    Pass it as `dot_general=` to `nnx.Linear` or Linen's `Dense`. Scales come from the present values, so there is no
    state. `precision` is accepted for those layers, and has no effect.

    Args:
      lhs: The activations. Each token has its own scale, and the backward pass keeps only the 8-bit copy.
      rhs: The weight.
      dimension_numbers: As in `lax.dot_general`.
      preferred_element_type: The result's dtype. By default, the promotion of the operands'.
      out_sharding: On Explicit mesh axes, how to split the result.
      implementation: What quantises the operands: "mosaic", "xla", or None for the kernel wherever it can run.
    """
    lhs, rhs = float_array("lhs", lhs), float_array("rhs", rhs)
    dtype = jnp.dtype(preferred_element_type or common_dtype(lhs.dtype, rhs.dtype))
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise TypeError(f"preferred_element_type={dtype} cannot hold the result; pass a float of 16 or 32 bits.")
    lhs, rhs, layout = _in_order(lhs, rhs, dimension_numbers)
    summed_rank, batch_rank = (len(axes) for axes, _ in dimension_numbers)
    batch, summed, free = (
        " ".join(f"{letter}{index}" for index in range(rank))
        for letter, rank in (("b", batch_rank), ("i", summed_rank), ("o", rhs.ndim - batch_rank - summed_rank))
    )
    kernel = f"{summed} {free}" if layout == "IO" else f"{free} {summed}"
    rule = f"{batch} ... {summed}, {batch} {kernel} -> {batch} ... {free}"
    options: dict[str, Any] = {"layout": layout, "dtype": dtype, "implementation": implementation}
    result = run_on_shards(_NAME, _local, rule, lhs, rhs, summed=summed, ranks=(batch_rank, summed_rank), **options)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


def _in_order(lhs: jax.Array, rhs: jax.Array, numbers: Any) -> tuple[jax.Array, jax.Array, str]:
    """`lhs` as `[batch, free, summed]`, and `rhs` with its batch axes first, then in the nearer kernel layout."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = ((list(left), list(right)) for left, right in numbers)
    # For its checks of the axes and their sizes.
    jax.eval_shape(
        functools.partial(lax.dot_general, dimension_numbers=numbers),
        *(jax.ShapeDtypeStruct(array.shape, jnp.float32) for array in (lhs, rhs)),
    )
    lhs_free = [axis for axis in range(lhs.ndim) if axis not in lhs_batch + lhs_summed]
    rhs_free = [axis for axis in range(rhs.ndim) if axis not in rhs_batch + rhs_summed]
    layout, order = ("OI", rhs_free + rhs_summed) if rhs.ndim - 1 in rhs_summed else ("IO", rhs_summed + rhs_free)
    return lhs.transpose(lhs_batch + lhs_free + lhs_summed), rhs.transpose(rhs_batch + order), layout


class _Settings(NamedTuple):
    layout: str
    dtype: jnp.dtype
    implementation: Any


def _local(lhs: jax.Array, rhs: jax.Array, *, ranks: tuple[int, int], **options: Any) -> jax.Array:
    (lhs, rhs), (batch_rank, summed_rank), how = vary_together((lhs, rhs)), ranks, _Settings(**options)
    if batch_rank:
        return jax.vmap(lambda lhs, rhs: _local(lhs, rhs, ranks=(batch_rank - 1, summed_rank), **options))(lhs, rhs)
    tokens, summed = lhs.shape[: lhs.ndim - summed_rank], lhs.shape[lhs.ndim - summed_rank :]
    features = rhs.shape[summed_rank:] if how.layout == "IO" else rhs.shape[: rhs.ndim - summed_rank]
    count, depth, width = map(math.prod, (tokens, summed, features))
    x, kernel = lhs.reshape(count, depth), rhs.reshape((depth, width) if how.layout == "IO" else (width, depth))
    chosen = quantize.choose(_NAME, how.implementation, x, [(depth, 1, x.dtype), (width, 1, how.dtype)])
    return _compiled(how._replace(implementation=chosen), x, kernel).reshape((*tokens, *features))


def _product(how: _Settings, x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Scaled]:
    tokens = dataclasses.replace(quantize.by_rows(how.implementation, x), dtype=how.dtype, exact=None)
    return dense(products.multiply(tokens, Fp8Kernel.of(how.implementation, kernel, how.layout).by_output)), tokens


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(how: _Settings, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _product(how, x, kernel)[0]


def _forward(how: _Settings, x: CustomVJPPrimal, kernel: CustomVJPPrimal) -> Any:
    y, tokens = _product(how, x.value, kernel.value)
    return y, (Wanted.of([x, kernel]), tokens, kernel.value)


def _backward(how: _Settings, saved: Any, dy: Any) -> tuple[Any, Any]:
    if isinstance(dy, SymbolicZero):
        return None, None
    wanted, tokens, kernel = saved
    x_dtype, kernel_dtype = wanted.dtypes
    # Otherwise XLA could round the kernel for this pass during the forward one, and keep that copy.
    kernel, dy = lax.optimization_barrier((kernel, dy))
    dy, dx = quantize.by_rows(how.implementation, dy), None
    if x_dtype is not None:
        by_input = Fp8Kernel.of(how.implementation, kernel, how.layout).by_input
        dx = dense(products.multiply(dataclasses.replace(dy, dtype=x_dtype), by_input))
    if kernel_dtype is None:
        return dx, None
    left, right = (tokens, dy) if how.layout == "IO" else (dy, tokens)
    return dx, products.sum_over_tokens(how.implementation, left, right, kernel_dtype)


_linear.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
_compiled = jax.jit(_linear, static_argnums=0)

"""`fp8_dot_general`, which takes the place of `lax.dot_general` in a linear layer."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops.checks import float_array
from pallas_kernels.ops.linear import op
from pallas_kernels.ops.linear.weight import KernelLayout, Weight, kernel_shape
from pallas_kernels.ops.precision import common_dtype
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.varying import vary_together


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
    """`lax.dot_general` with its matmul, and both of its gradient's, in FP8.

    Pass it as `dot_general=` to `nnx.Linear` or Linen's `Dense`. Scales come from the present values, so there is no
    state. `precision` is accepted for those layers, and has no effect.

    Args:
      lhs: The activations. Each token has its own scale, and the backward pass keeps only the 8-bit copy.
      rhs: The weight.
      dimension_numbers: As in `lax.dot_general`.
      preferred_element_type: The result's dtype. By default, the promotion of the operands'.
      out_sharding: On Explicit mesh axes, how to split the result.
      implementation: What quantises the operands: "mosaic", "portable", "xla", or None for the kernel where it runs.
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
    result = run_on_shards(op.FP8_OP, _local, rule, lhs, rhs, summed=summed, ranks=(batch_rank, summed_rank), **options)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


def _in_order(lhs: jax.Array, rhs: jax.Array, numbers: Any) -> tuple[jax.Array, jax.Array, Any]:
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


def _local(
    lhs: jax.Array, rhs: jax.Array, *, ranks: tuple[int, int], layout: KernelLayout, **options: Any
) -> jax.Array:
    (lhs, rhs), (batch_rank, summed_rank) = vary_together((lhs, rhs)), ranks
    if batch_rank:
        return jax.vmap(lambda *pair: _local(*pair, ranks=(batch_rank - 1, summed_rank), layout=layout, **options))(
            lhs, rhs
        )
    tokens, depth = lhs.shape[: lhs.ndim - summed_rank], math.prod(lhs.shape[lhs.ndim - summed_rank :])
    features = rhs.shape[summed_rank:] if layout == "IO" else rhs.shape[: rhs.ndim - summed_rank]
    weight = Weight(rhs.reshape(kernel_shape(depth, math.prod(features), layout)), layout=layout)
    return op.on_device(lhs.reshape(*tokens, depth), weight, fp8=True, **options).reshape((*tokens, *features))

"""The matmul of two NVFP4 arrays."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.dispatch import Implementation
from pallas_kernels.nvfp4_codes import nan_unless_usable
from pallas_kernels.ops import checks
from pallas_kernels.ops.nvfp4 import arguments
from pallas_kernels.ops.nvfp4.array import Nvfp4Array, checked, unscaled_blocks
from pallas_kernels.ops.nvfp4.quantize import quantize_nvfp4
from pallas_kernels.sharding import run_on_shards

_OP = "nvfp4_linear"


def nvfp4_linear(
    x: ArrayLike | Nvfp4Array,
    weight: Nvfp4Array,
    bias: ArrayLike | None = None,
    *,
    global_scale: ArrayLike | None = None,
    pre_quant_scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`x @ weight.T + bias` with both factors in NVFP4. There is no derivative.

    Both are widened, exactly, to bfloat16 for a matmul with float32 sums, so this is no faster than a bfloat16 one.

    Args:
      x: `[..., K]`. An ordinary array is quantised first.
      weight: `[out, K]`, PyTorch's order, since blocks run along the last axis.
      bias: `[out]`, added after the matmul is rounded to `dtype`.
      global_scale: For quantising `x`; None takes it from the largest magnitude in `x`.
      pre_quant_scale: `[K]`. Multiplies `x` before it is quantised.
      dtype: The result's dtype; by default that of `x`.
      implementation: For quantising `x`: "mosaic", "portable", "xla", or None for the kernel wherever it can run.
    """
    checks.require_choice("implementation", implementation, ("mosaic", "portable", "xla", None))
    weight = checked(_OP, "weight", weight)
    x = _quantized(x, global_scale, pre_quant_scale, implementation)
    if weight.shape[1:] != x.shape[-1:]:
        raise ValueError(f"weight has shape {weight.shape}; for x of shape {x.shape} it must be (out, {x.shape[-1]}).")
    if bias is not None:
        bias = arguments.float_array(_OP, "bias", bias)
        checks.require_shape("bias", bias, weight.shape[:1], "one value for each row of weight")
    return _linear(x, weight, bias, arguments.float_dtype(x.dtype if dtype is None else dtype))


def _quantized(
    x: ArrayLike | Nvfp4Array,
    global_scale: ArrayLike | None,
    pre_quant_scale: ArrayLike | None,
    implementation: Implementation | None,
) -> Nvfp4Array:
    if isinstance(x, Nvfp4Array):
        for name, value in (("global_scale", global_scale), ("pre_quant_scale", pre_quant_scale)):
            if value is not None:
                raise ValueError(f"{name} is for quantising x, which is quantised already; pass x in full precision.")
        return checked(_OP, "x", x)
    x = arguments.float_array(_OP, "x", x)
    if pre_quant_scale is not None:
        factors = arguments.float_array(_OP, "pre_quant_scale", pre_quant_scale)
        checks.require_shape("pre_quant_scale", factors, x.shape[-1:], "one value for each column of x")
        x = (x.astype(jnp.float32) * factors.astype(jnp.float32)).astype(x.dtype)
    return quantize_nvfp4(x, global_scale, swizzled=False, implementation=implementation)


@jax.jit(static_argnums=3)
def _linear(x: Nvfp4Array, weight: Nvfp4Array, bias: jax.Array | None, dtype: jnp.dtype) -> jax.Array:
    operands = unscaled_blocks(x), unscaled_blocks(weight), x.global_scale, weight.global_scale
    y = run_on_shards(_OP, _matmul, "... c _, n c _, , -> ... n", *operands, summed="c", dtype=dtype)
    return y if bias is None else y + bias.astype(dtype)


def _matmul(
    x: jax.Array, weight: jax.Array, x_scale: jax.Array, weight_scale: jax.Array, *, dtype: jnp.dtype
) -> jax.Array:
    x, weight = lax.collapse(x, x.ndim - 2), lax.collapse(weight, 1)
    # The factors are exact in bfloat16, so a higher precision would only cost time.
    sums = jnp.einsum("...k,nk->...n", x, weight, precision="default", preferred_element_type=jnp.float32)
    return (sums / nan_unless_usable(x_scale) / nan_unless_usable(weight_scale)).astype(dtype)

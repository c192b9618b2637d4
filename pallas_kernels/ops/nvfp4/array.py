"""The quantised array, its two orders of scales, and the way back to floats."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Implementation
from pallas_kernels.nvfp4_codes import BLOCK, nan_unless_usable
from pallas_kernels.ops.nvfp4 import arguments, swizzling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Nvfp4Array:
    """An array `[..., K]` in NVFP4. Each value is `element * block scale / global_scale`.

    Attributes:
      data: uint8 `[..., K/2]`. Element 2j is the low nibble of byte j, in E2M1.
      scales: uint8. The E4M3 scale of each 16 elements: flat and padded if `swizzled`, else `[..., K/16]`.
      global_scale: A float32 scalar. Checkpoints store its reciprocal.
      swizzled: Whether the scales are in the order that Blackwell's tensor cores read.
      dtype: What the array stands for, and is dequantised to by default.
    """

    data: jax.Array
    scales: jax.Array
    global_scale: jax.Array
    swizzled: bool = dataclasses.field(default=True, kw_only=True, metadata={"static": True})
    dtype: DTypeLike = dataclasses.field(default=jnp.dtype(jnp.bfloat16), kw_only=True, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that this stands for."""
        return (*self.data.shape[:-1], 2 * self.data.shape[-1])


@jax.named_scope("dequantize_nvfp4")
def dequantize_nvfp4(
    array: Nvfp4Array, *, dtype: DTypeLike | None = None, implementation: Implementation | None = None
) -> jax.Array:
    """The values that `array` stands for, computed in float32.

    Args:
      array: From `quantize_nvfp4`, or built from a checkpoint's bytes.
      dtype: The result's dtype; by default `array.dtype`.
      implementation: "xla" or None. There is no kernel, since XLA can fuse this into whatever reads the values.
    """
    op, reason = "dequantize_nvfp4", "it has no kernel"
    array = checked(op, "array", array)
    dispatch.choose(op, implementation, array.data, obstacle=reason, xla_wins=reason)
    return _dequantize(array, arguments.float_dtype(array.dtype if dtype is None else dtype))


def checked(op: str, name: str, array: Nvfp4Array) -> Nvfp4Array:
    """`array` with JAX arrays for fields, if they fit each other."""
    if not isinstance(array, Nvfp4Array):
        raise TypeError(f"{name} is a {type(array).__name__}; pass an Nvfp4Array, as quantize_nvfp4 returns.")
    data, scales = jnp.asarray(array.data), jnp.asarray(array.scales)
    for field, value in (("data", data), ("scales", scales)):
        if value.dtype != jnp.uint8:
            raise TypeError(f"{name}.{field} has dtype {value.dtype}; pass its bytes, as from .view('uint8').")
    arguments.require_whole_blocks(name, array.shape if data.ndim else ())
    shape = (*data.shape[:-1], array.shape[-1] // BLOCK)
    expected = (swizzling.length(math.prod(shape[:-1]), shape[-1]),) if array.swizzled else shape
    if scales.shape != expected:
        raise ValueError(
            f"{name}.scales has shape {scales.shape}; for data of shape {data.shape} and swizzled={array.swizzled} it "
            f"must be {expected}."
        )
    global_scale = arguments.global_scale(op, f"{name}.global_scale", array.global_scale)
    return dataclasses.replace(array, data=data, scales=scales, global_scale=global_scale)


def unscaled_blocks(array: Nvfp4Array) -> jax.Array:
    """`element * block scale` as `[..., K/16, 16]`, which bfloat16 holds exactly."""
    data = arguments.in_blocks(array.data, BLOCK // 2)
    scales = swizzling.unswizzle(array.scales, data.shape[:-1]) if array.swizzled else array.scales
    codes = jnp.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], BLOCK).astype(jnp.int32)
    size = codes & 7
    # From 1 up, a code is the top of a float32 whose exponent counts from 0.5.
    bits = jnp.where(size < 2, size * (126 << 23), (size << 22) + (126 << 23)) | (codes & 8) << 28
    scale = lax.bitcast_convert_type(scales, jnp.float8_e4m3fn).astype(jnp.float32)
    return (lax.bitcast_convert_type(bits, jnp.float32) * scale[..., None]).astype(jnp.bfloat16)


@jax.jit(static_argnums=1)
def _dequantize(array: Nvfp4Array, dtype: jnp.dtype) -> jax.Array:
    values = unscaled_blocks(array).astype(jnp.float32) / nan_unless_usable(array.global_scale)
    return values.astype(dtype).reshape(array.shape)

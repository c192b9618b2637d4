"""Quantisation to NVFP4, alone or fused with a squared ReLU."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import dispatch
from pallas_kernels import nvfp4_codes as codes
from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.rows import nvfp4 as kernels
from pallas_kernels.nvfp4_codes import BLOCK
from pallas_kernels.ops import checks
from pallas_kernels.ops.nvfp4 import arguments, swizzling
from pallas_kernels.ops.nvfp4.array import Nvfp4Array
from pallas_kernels.ops.nvfp4.calibration import nvfp4_global_scale
from pallas_kernels.sharding import run_on_shards, spans_devices
from pallas_kernels.sharding.hidden import warn_if_mesh_is_hidden
from pallas_kernels.varying import vary_together


def quantize_nvfp4(
    x: ArrayLike,
    global_scale: ArrayLike | None = None,
    *,
    swizzled: bool = True,
    implementation: Implementation | None = None,
) -> Nvfp4Array:
    """`x` as 4-bit floats, with an 8-bit scale for each 16 along its last axis. There is no derivative.

    Args:
      x: `[..., K]`, with K a multiple of 16.
      global_scale: `448 * 6 / amax`, where magnitudes beyond `amax` saturate. None takes `amax` from `x`, which costs
        a second pass over it. Inside `shard_map` that is the shard's own.
      swizzled: Order the scales for Blackwell's tensor cores. False gives `[..., K/16]`, as checkpoints hold them.
      implementation: "mosaic", "portable", "xla", or None for the kernel where it runs. All give the same bytes.
    """
    op = "quantize_nvfp4"
    x = _checked(op, x)
    scale = arguments.global_scale(op, "global_scale", nvfp4_global_scale(x) if global_scale is None else global_scale)
    return _quantize(op, x, scale, relu2=False, swizzled=swizzled, implementation=implementation)


def relu2_quantize_nvfp4(
    x: ArrayLike, global_scale: ArrayLike, *, swizzled: bool = True, implementation: Implementation | None = None
) -> Nvfp4Array:
    """The bytes of `quantize_nvfp4(relu2(x), global_scale)`, in one pass over `x`. There is no derivative.

    Args:
      x: `[..., K]`, with K a multiple of 16.
      global_scale: `448 * 6 / amax`, calibrated beforehand on the values after `relu2`.
      swizzled: Order the scales for Blackwell's tensor cores. False gives `[..., K/16]`.
      implementation: "mosaic", "portable", "xla", or None for the kernel where it runs. All give the same bytes.
    """
    op = "relu2_quantize_nvfp4"
    x, scale = _checked(op, x), arguments.global_scale(op, "global_scale", global_scale)
    return _quantize(op, x, scale, relu2=True, swizzled=swizzled, implementation=implementation)


def _checked(op: str, x: ArrayLike) -> jax.Array:
    x = arguments.float_array(op, "x", x)
    arguments.require_whole_blocks("x", x.shape)
    return x


def _quantize(
    op: str,
    x: jax.Array,
    global_scale: jax.Array,
    *,
    relu2: bool,
    swizzled: bool,
    implementation: Implementation | None,
) -> Nvfp4Array:
    checks.require_choice("swizzled", swizzled, (True, False))
    if spans_devices(x, global_scale):
        rule, blocks = "... c _, -> ... c _, ... c", arguments.in_blocks(x)
        data, scales = run_on_shards(
            op, _local_blocks, rule, blocks, global_scale, op=op, relu2=relu2, implementation=implementation
        )
        data, scales = lax.collapse(data, x.ndim - 1), swizzling.swizzle(scales) if swizzled else scales
    else:
        with jax.named_scope(op):
            data, scales = warn_if_mesh_is_hidden(op, _local(x, global_scale, op, relu2, swizzled, implementation))
    return Nvfp4Array(data, scales, global_scale, swizzled=swizzled, dtype=x.dtype)


def _local_blocks(
    blocks: jax.Array, global_scale: jax.Array, *, op: str, relu2: bool, implementation: Implementation | None
) -> tuple[jax.Array, jax.Array]:
    data, scales = _local(blocks, global_scale, op, relu2, False, implementation)
    return data, scales[..., 0]


def _local(
    x: jax.Array, global_scale: jax.Array, op: str, relu2: bool, swizzled: bool, implementation: Implementation | None
) -> tuple[jax.Array, jax.Array]:
    chosen = dispatch.choose(op, implementation, x, obstacle=kernels.obstacle(x.size))
    return encode(*vary_together((x, global_scale)), relu2, swizzled, chosen)


@jax.jit(static_argnums=(2, 3, 4))
def encode(
    x: jax.Array, global_scale: jax.Array, relu2: bool, swizzled: bool, implementation: Implementation
) -> tuple[jax.Array, jax.Array]:
    *leading, width = x.shape
    height, use_kernel = math.prod(leading), implementation == "mosaic" and x.size > 0
    if use_kernel and swizzled and kernels.can_swizzle(height, width):
        data, scales = kernels.quantize_swizzled(x.reshape(height, width), global_scale, relu2=relu2)
    else:
        in_blocks = kernels.quantize if use_kernel else _encode_in_xla
        data, scales = in_blocks(x.reshape(x.size // BLOCK, BLOCK), global_scale, relu2=relu2)
        scales = scales.reshape(*leading, width // BLOCK)
        scales = swizzling.swizzle(scales) if swizzled else scales
    return data.reshape(*leading, width // 2), scales


def _encode_in_xla(blocks: jax.Array, global_scale: jax.Array, *, relu2: bool) -> tuple[jax.Array, jax.Array]:
    # The inner magnitude changes no value, but makes XLA round the input as it must for the kernel.
    sizes = codes.magnitude(codes.squared_relu(codes.magnitude(jnp.maximum(blocks, 0))) if relu2 else blocks)
    scale, scale_code = codes.block_scale(sizes.max(axis=-1), global_scale)
    scale = scale[:, None]
    nibbles = codes.element_codes(sizes, global_scale, scale, codes.rough_inverse(scale))
    nibbles = jnp.where(scale > 0, nibbles if relu2 else nibbles + codes.sign_codes(blocks), 0)
    pairs = nibbles.reshape(len(blocks), BLOCK // 2, 2)
    return (pairs[..., 0] | pairs[..., 1] << 4).astype(jnp.uint8), scale_code.astype(jnp.uint8)

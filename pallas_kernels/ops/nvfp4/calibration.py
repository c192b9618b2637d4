"""The global scale that suits an array."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import nvfp4_codes as codes
from pallas_kernels.ops.nvfp4 import arguments

# Keeps the global scale of a tiny array, and its reciprocal, within float32.
_LEAST_MAGNITUDE = 2.0**-100


def nvfp4_global_scale(x: ArrayLike) -> jax.Array:
    """`448 * 6 / max|x|` as a float32 scalar: the largest global scale under which nothing in `x` saturates.

    It is 1 for an array of zeros, and NaN for one that is not finite.
    """
    return _global_scale(arguments.float_array("nvfp4_global_scale", "x", x))


@jax.jit
@jax.named_scope("nvfp4_global_scale")
def _global_scale(x: jax.Array) -> jax.Array:
    largest = codes.magnitude(x).max(initial=0).astype(jnp.float32)
    top = jnp.float32(codes.LARGEST_SCALE * codes.LARGEST_ELEMENT)
    scale = _rounded_quotient(top, jnp.maximum(largest, _LEAST_MAGNITUDE))
    return jnp.where(largest == 0, 1.0, jnp.where(jnp.isfinite(largest), scale, jnp.nan))


def _rounded_quotient(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """IEEE division of positive normal numbers. XLA's is approximate on a GPU, and one last bit moves many ties."""
    (top_exponent, top), (bottom_exponent, bottom) = _parts(dividend), _parts(divisor)
    shift = jnp.where(top < bottom, 24, 23)
    estimate = (top.astype(jnp.float32) / bottom.astype(jnp.float32) * (1 << shift)).astype(jnp.int32)
    # Both terms wrap around, but their difference is small.
    remainder = (top << shift) - estimate * bottom
    significand = estimate + (2 * remainder + bottom) // (2 * bottom)
    # The significand's leading one adds the last 1 of the exponent's bias.
    exponent = top_exponent - bottom_exponent - (shift - 23) + 126
    return lax.bitcast_convert_type((exponent << 23) + significand, jnp.float32)


def _parts(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The biased exponent and the 24-bit significand."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return bits >> 23, bits & (2**23 - 1) | 2**23

"""A linear layer's three matmuls in FP8. Tensor cores need the summed axis last in both operands."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import device
from pallas_kernels.dispatch import Implementation
from pallas_kernels.fp8_scales import LARGEST, Scaled, scale_and_inverse
from pallas_kernels.ops.fp8 import quantize

# Promotes partial sums to float32: Hopper's own keep so few bits that 4096 terms of one sign come out 7% off. Under a
# plain precision, XLA may use a Triton matmul and decide for itself.
_PROMOTED = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32


class Fp8Kernel(NamedTuple):
    """Both roundings of a layer's kernel. The compiler drops the one that a pass does not read."""

    by_rows: Scaled
    by_columns: Scaled  # the transpose

    @classmethod
    def of(cls, implementation: Implementation, kernel: jax.Array) -> "Fp8Kernel":
        return cls(quantize.by_rows(implementation, kernel), quantize.by_columns(implementation, kernel))

    @classmethod
    def of_rows(cls, implementation: Implementation, by_rows: Scaled) -> "Fp8Kernel":
        """From a kernel that is stored so. Its transpose takes the largest scale for all, so no pass looks for any."""
        scale, shares = _as_shares(by_rows.rows)
        turned = quantize.transposed(implementation, by_rows.values, shares)
        return cls(by_rows, Scaled(by_rows.dtype, turned, jnp.broadcast_to(scale, len(turned))))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.by_rows.values.shape


def multiply(tokens: Scaled, kernel: Scaled, bias: jax.Array | None = None) -> Scaled:
    """`tokens @ kernel.T + bias`, with the scales and the bias still to apply."""
    result = unscaled(tokens.values, kernel.values, tokens.dtype)
    return Scaled(tokens.dtype, result, tokens.rows, kernel.rows, bias)


def tokens_last(implementation: Implementation, left: Scaled, right: Scaled) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The two operands of `left.T @ right`, and its scale.

    The tokens' scales lie along the sum, so both go into the narrower matrix, as shares of the loudest token's. The
    wider one only has its bytes transposed.
    """
    scale, shares = _as_shares(left.rows * right.rows)
    of_left, of_right = (shares, None) if left.values.shape[1] < right.values.shape[1] else (None, shares)
    turned = functools.partial(quantize.transposed, implementation)
    return turned(left.values, of_left), turned(right.values, of_right), scale


def _as_shares(scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest of `scales`, and each one's share of it."""
    scale, inverse = scale_and_inverse(quantize.largest(scales, 0) * LARGEST)
    return scale, scales * inverse


def unscaled(left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`left @ right.T`. It is past float16's range, so only for bfloat16 results is it narrower than float32."""
    axes, dtype = (((1,), (1,)), ((), ())), jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    # XLA turns a matmul with a vector into a sum of its own, which refuses the algorithm.
    if quantize.has_fp8(device.current_gpu(left)) and 1 not in (*left.shape, *right.shape):
        return lax.dot_general(left, right, axes, _PROMOTED, preferred_element_type=dtype)
    # On a GPU, XLA would skip a rounding that it sees widened again.
    left, right = lax.optimization_barrier(left), lax.optimization_barrier(right)
    # float16 holds every FP8 value, and all GPUs with tensor cores multiply it.
    left, right = left.astype(jnp.float16), right.astype(jnp.float16)
    result = lax.dot_general(left, right, axes, lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
    return quantize.rounded_to(result, dtype).astype(dtype)

"""The head's three matmuls in FP8.

A trained model's last norm has a few loud features, whose rounding would make most of the logits' error. What it
takes off them, in `x` and in the weight, is therefore rounded too, and joins the logits' matmul as further depth.

The logits' gradient is E5M2. A row's tail holds much of its mass, and E4M3 would drop what is under 2**-19 of its
largest entry. Each row is scaled so that its target's entry, which is usually the largest, is a power of two and exact.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.fp8_scales import LARGEST, Scaled, scale_and_inverse
from pallas_kernels.ops.fp8 import matmuls, quantize
from pallas_kernels.ops.loss.formulas import Slopes, Statistics
from pallas_kernels.ops.loss.head import LocalHead
from pallas_kernels.ops.loss.options import LossOptions
from pallas_kernels.ops.loss.targets import Classes, Tokens

ALIGNMENT = 128  # of the sizes that the kernels read and transpose in 8 bits

_LOUD_FEATURES = ALIGNMENT // 2
_TOP = 2.0**15  # E5M2's largest power of two
_ROOM = 1.5  # how far an entry may pass it; the format ends at 1.75
# These keep a row's scale within float32's range.
_LEAST_REST, _LEAST_TARGET, _LEAST_SCALE = 2.0**-80, 2.0**-24, 2.0**-124


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Fp8Head(LocalHead):
    """The weight has one scale, so both of its layouts hold the same values, and no epilogue reads a vector for it."""

    by_class: jax.Array  # E4M3, [columns, hidden + 2 * loud features]
    by_feature: jax.Array  # E4M3, [hidden, columns]
    scale: jax.Array
    loud: jax.Array  # the features' indices

    @classmethod
    def of(cls, head: LocalHead, x: jax.Array, kept: jax.Array) -> Self:
        # The tokens alone decide, so all shards of a vocabulary choose alike.
        loudness = jnp.where(kept[:, None], jnp.abs(x), 0).sum(axis=0, dtype=jnp.float32)
        _, loud = lax.top_k(loudness, min(_LOUD_FEATURES, head.hidden))
        sizes = quantize.largest(head.weight, 1 - head.class_axis)
        largest = quantize.largest(jnp.where(head.classes.is_class(head.columns), sizes, 0), 0)
        return cls._rounded(head, scale_and_inverse(largest)[0], loud)

    @classmethod
    def _rounded(cls, head: LocalHead, scale: jax.Array, loud: jax.Array) -> Self:
        _, inverse = scale_and_inverse(scale * LARGEST)
        values = quantize.rounded(head.weight, inverse)
        by_class, by_feature = head.oriented(values, quantize.transposed(head.implementation, values, None))
        chosen = jnp.take(head.weight, loud, axis=1 - head.class_axis, mode="clip")
        high, low = _two_terms(chosen.T if head.class_axis else chosen, inverse)
        by_class = jnp.concatenate([by_class, low, high], axis=1)
        rounded: dict[str, Any] = {"by_class": by_class, "by_feature": by_feature, "scale": scale, "loud": loud}
        return cls(**vars(head) | rounded)

    def part(self, start: jax.Array, columns: int) -> Self:
        """It is rounded anew, so that a pass that goes by parts holds no copy of the whole."""
        return self._rounded(super().part(start, columns), self.scale, self.loud)

    def with_x_gradient_from(self, classes: jax.Array) -> Self:
        """From those under this mask alone, which spares a pass over the logits' gradient."""
        return dataclasses.replace(self, by_feature=jnp.where(classes[None], self.by_feature, 0))

    def operand(self, x: jax.Array) -> Scaled:
        """`x` for the logits' matmul. Its rows' scales include the weight's."""
        tokens = quantize.by_rows(self.implementation, x)
        _, inverse = scale_and_inverse(tokens.rows * LARGEST)
        terms = _two_terms(jnp.take(x, self.loud, axis=1, mode="clip"), inverse[:, None])
        return Scaled(x.dtype, jnp.concatenate([tokens.values, *terms], axis=1), tokens.rows * self.scale)

    def logits(self, x: jax.Array, *, rounded: bool = False) -> jax.Array:
        tokens, dtype = self.operand(x), x.dtype if rounded and self.bias is None else jnp.float32
        unscaled = matmuls.unscaled(tokens.values, self.by_class, dtype)
        return Scaled(x.dtype, unscaled, tokens.rows, bias=self.bias).widened().astype(dtype)

    def _at_targets(self, x: jax.Array, column: jax.Array) -> jax.Array:
        # From the rounded operands, like the other logits: what their errors have in common cancels in the softmax.
        tokens, chosen = self.operand(x), jnp.take(self.by_class, column, axis=0, mode="clip")
        return (tokens.values.astype(jnp.float32) * chosen.astype(jnp.float32)).sum(axis=1) * tokens.rows

    def x_gradient(self, logit_gradient: jax.Array) -> jax.Array:
        return matmuls.unscaled(logit_gradient, self.by_feature, jnp.float32) * self.scale

    def weight_gradient(self, logit_gradient: jax.Array, x: jax.Array, total: jax.Array | None) -> jax.Array:
        x = x[:, self.first_trained :]
        scale, inverse = scale_and_inverse(quantize.largest(quantize.largest(x, 1), 0))
        by_class = quantize.transposed(self.implementation, logit_gradient, None)
        by_feature = quantize.transposed(self.implementation, x, jnp.broadcast_to(inverse, len(x)))
        gradient = matmuls.unscaled(*self.oriented(by_class, by_feature), jnp.float32) * scale
        return gradient if total is None else total + gradient


def _two_terms(matrix: jax.Array, inverse: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`matrix * inverse` in E4M3, and what that leaves."""
    high = quantize.rounded(matrix, inverse)
    return high, quantize.rounded(matrix.astype(jnp.float32) * inverse - high.astype(jnp.float32), jnp.float32(1))


def within_e5m2(slopes: Slopes, stats: Statistics, tokens: Tokens, classes: Classes, options: LossOptions) -> Slopes:
    """The same gradient, as a scale for each row and a matrix at the top of E5M2's range."""
    target, others = slopes.target, jnp.abs(slopes.softmax) * jnp.maximum(-jnp.expm1(-stats.surprise), _LEAST_REST)
    if options.transform.softcap is None:
        # Rounded, it would give the whole tail one and the same error.
        slopes = slopes._replace(smoothing=None)
    elif slopes.smoothing is not None:
        target -= slopes.smoothing * tokens.target_weight
        others += jnp.abs(slopes.smoothing) * classes.heaviest
    target = jnp.abs(options.transform.times_cap_slope(target, stats.logsumexp - stats.surprise))
    target = jnp.maximum(target, others * _LEAST_TARGET)
    excess, _ = scale_and_inverse(jnp.where(target > 0, jnp.maximum(others / target, 1), 1) * (LARGEST / _ROOM))
    row_scale = target * (excess / _TOP)
    return slopes.times(jnp.where(row_scale < _LEAST_SCALE, 0, 1 / row_scale))._replace(row_scale=row_scale)

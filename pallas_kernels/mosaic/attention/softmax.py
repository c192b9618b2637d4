"""The kernels' arithmetic on scores. Exponents are powers of two."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.tile import GROUP_ROWS
from pallas_kernels.scores import Scores

LOG2_E = math.log2(math.e)
# The maximum of a row that has seen nothing. With -inf, its exponents would be NaN.
LOWEST = -1e38


def exponent_factor(scores: Scores) -> float:
    """Turns `unscaled_scores` into powers of two. It is positive, so that it keeps a row's maximum in place."""
    return LOG2_E * (scores.softcap or (scores.scale if scores.scale > 0 else 1))


def unscaled_scores(scores: Scores, dots: jax.Array) -> jax.Array:
    """The scores, but for a factor that joins the subtraction before the exponential."""
    if scores.softcap:
        return jnp.tanh(dots * (scores.scale / scores.softcap))
    return dots if scores.scale > 0 else dots * scores.scale


def sink_and_peak(sink: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """For each row, its sink, and its maximum before it has seen any key."""
    sinks = plgpu.layout_cast(jnp.full((GROUP_ROWS,), sink, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
    return sinks, jnp.maximum(sinks, LOWEST)


def updated(scores: Scores, unscaled: jax.Array, peak: jax.Array, total: jax.Array) -> tuple[jax.Array, ...]:
    """A block's weights, the factor that brings earlier ones to the new maximum, that, and the new sum."""
    factor = exponent_factor(scores)
    new_peak = jnp.maximum(peak, unscaled.max(axis=1) * factor)
    weights = jnp.exp2(unscaled * factor - along_rows(new_peak, unscaled.shape[1]))
    shrink = jnp.exp2(peak - new_peak)
    return weights, shrink, new_peak, total * shrink + weights.sum(axis=1)


def weights_and_slopes(scores: Scores, unscaled: jax.Array, log2_sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The softmax, and the softmax times the cap's derivative. Both are 0 where `unscaled` is -inf."""
    weights = jnp.exp2(unscaled * exponent_factor(scores) - log2_sums)
    return weights, weights * jnp.maximum(1 - unscaled * unscaled, 0) if scores.softcap else weights


def log2_sums_and_inverses(peak: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From each row's sum of exponentials under its `peak`. A row that has seen nothing gets +inf and 0."""
    is_blind = total == 0
    return jnp.where(is_blind, jnp.inf, peak + jnp.log(total) * LOG2_E), jnp.where(is_blind, 0, 1 / total)


def along_rows(per_row: jax.Array, columns: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (len(per_row), columns), (0,))

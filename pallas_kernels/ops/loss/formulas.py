"""The loss and its gradient, from a few sums over each token's logits. Everything here is float32.

The sums leave the target out. A confident prediction's loss and its `p - 1` then keep their full precision.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.logits import LEAST_LOG
from pallas_kernels.ops.loss.options import LossOptions
from pallas_kernels.ops.loss.targets import Classes, Tokens
from pallas_kernels.varying import vary, varying_axes

# Stands in for minus infinity where it is subtracted.
LOWEST_SHIFT = -1e30


class RowSums(NamedTuple):
    """For each token, sums over one shard's classes, of the biased and capped logits z."""

    shift: jax.Array  # any finite value that keeps `rest` in range
    rest: jax.Array  # the sum of exp(z - shift), without the target
    weighted: jax.Array | None = None  # with smoothing: the sum of class weight times z
    best: jax.Array | None = None  # with argmax: the largest z
    best_column: jax.Array | None = None  # and its lowest column
    moment: jax.Array | None = None  # with entropy: the sum of (z - shift) * exp(z - shift), without the target
    target: jax.Array | None = None  # the target's z or 0, where only the matmul itself rounds it like the others


class Statistics(NamedTuple):
    """For each token, over the whole vocabulary."""

    logsumexp: jax.Array
    rounded_off: jax.Array  # the true logsumexp minus that one; it shows where all logits are far from zero
    surprise: jax.Array  # minus the target's log-probability
    total_surprise: jax.Array | None  # with smoothing: the same, summed over all classes with their weights
    predicted: jax.Array | None
    entropy: jax.Array | None


class Slopes(NamedTuple):
    """For each token. With l = z_j - logsumexp, the gradient of class j's logit is the cap's derivative times

    (target if j is the target else (softmax + tilt * l) * exp(l)) - smoothing * class weight of j
    """

    logsumexp: jax.Array
    softmax: jax.Array
    target: jax.Array
    smoothing: jax.Array | None
    tilt: jax.Array | None
    row_scale: jax.Array | None = None  # multiplies all that, once it is rounded to E5M2

    @property
    def for_kernels(self) -> list[Any]:
        return list(self[:-1])

    def bounds(self, classes: Classes) -> jax.Array:
        """For each token, a value that no entry of its gradient exceeds."""
        heaviest = classes.heaviest
        terms = self.softmax, self.target, self.tilt, None if self.smoothing is None else self.smoothing * heaviest
        return jnp.abs(jnp.stack(jax.tree.leaves(terms))).sum(axis=0)

    def times(self, factor: jax.Array | float) -> "Slopes":
        softmax, target, smoothing, tilt = jax.tree.map(lambda slope: slope * factor, self[1:-1])
        return self._replace(softmax=softmax, target=target, smoothing=smoothing, tilt=tilt)


class Shares[T](NamedTuple):
    """The differentiable results of one shard, or their cotangents."""

    loss: T
    entropy: T | None = None
    logsumexp: T | None = None


def row_sums(z: jax.Array, column: jax.Array, classes: Classes, options: LossOptions) -> RowSums:
    """`RowSums` of capped logits `[tokens, columns]`, in plain JAX."""
    columns = z.shape[1]
    is_class = classes.is_class(columns)[None]
    masked = jnp.where(is_class, z, -jnp.inf)
    best = masked.max(axis=1)
    shift = jnp.maximum(best, jnp.finfo(jnp.float32).min)
    is_target = jnp.arange(columns, dtype=jnp.int32)[None] == column[:, None]
    exponentials = jnp.where(is_target, 0, jnp.exp(masked - shift[:, None]))
    sums = RowSums(shift, exponentials.sum(axis=1))
    if options.needs_entropy:
        sums = sums._replace(moment=(exponentials * jnp.maximum(masked - shift[:, None], LEAST_LOG)).sum(axis=1))
    if options.label_smoothing:
        sums = sums._replace(weighted=jnp.where(is_class, z * classes.dense_weights(columns)[None], 0).sum(axis=1))
    if options.needs_argmax:
        sums = sums._replace(best=best, best_column=masked.argmax(axis=1).astype(jnp.int32))
    return sums


def shifted(rest: jax.Array, moment: jax.Array | None, drop: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """Those two sums under a shift that is higher by `-drop`."""
    factor = jnp.exp(drop)
    return rest * factor, None if moment is None else (moment + jnp.maximum(drop, LEAST_LOG) * rest) * factor


def over_shards(sums: RowSums, options: LossOptions) -> RowSums:
    """The sums over the whole vocabulary. The largest logit stays this shard's."""
    if not options.vocab_axis:
        return sums
    shift = lax.pmax(sums.shift, options.vocab_axis)
    own = *shifted(sums.rest, sums.moment, sums.shift - shift), sums.weighted
    rest, moment, weighted = lax.psum(own, options.vocab_axis)
    return sums._replace(shift=shift, rest=rest, weighted=weighted, moment=moment)


def statistics(sums: RowSums, target_logit: jax.Array, classes: Classes, options: LossOptions) -> Statistics:
    """Joins the shards' sums with the capped target logit, which every shard holds."""
    axes = options.vocab_axis
    shift, rest, weighted, _, _, moment, _ = over_shards(sums, options)
    log_rest = jnp.log(rest)
    logsumexp = jnp.logaddexp(target_logit, shift + log_rest)
    rounded_off = lax.stop_gradient(jnp.logaddexp(target_logit - logsumexp, (shift - logsumexp) + log_rest))
    surprise = jnp.logaddexp(0.0, (shift - target_logit) + log_rest)
    total_surprise = None if weighted is None else classes.total_weight * logsumexp - weighted
    predicted = entropy = None
    if moment is not None:
        above_shift = jnp.logaddexp(target_logit - shift, log_rest)
        of_others = jnp.where(rest == 0, 0, (above_shift * rest - moment) * jnp.exp(-above_shift))
        entropy = of_others + jnp.exp(-surprise) * jnp.minimum(surprise, -LEAST_LOG)
    if sums.best is not None and sums.best_column is not None:
        predicted = classes.first + sums.best_column
        if axes:
            beaten = sums.best < lax.pmax(sums.best, axes)
            predicted = lax.pmin(jnp.where(beaten, options.vocab_size, predicted), axes)
    return vary(Statistics(logsumexp, rounded_off, surprise, total_surprise, predicted, entropy), varying_axes(sums))


def z_losses(stats: Statistics, tokens: Tokens, options: LossOptions) -> jax.Array:
    _, z_scale = _scales(stats, tokens, options)
    return jnp.where(tokens.kept, z_scale * options.lse_square_scale * jnp.square(stats.logsumexp), 0)


def losses(stats: Statistics, tokens: Tokens, options: LossOptions) -> jax.Array:
    """Each token's term of the loss, z-loss included."""
    ce_scale, _ = _scales(stats, tokens, options)
    cross_entropy = (1 - options.label_smoothing) * tokens.target_weight * stats.surprise
    if stats.total_surprise is not None:
        cross_entropy += options.label_smoothing / options.vocab_size * stats.total_surprise
    terms = jnp.where(tokens.kept, ce_scale * cross_entropy, 0)
    return terms + z_losses(stats, tokens, options) if options.lse_square_scale else terms


def slopes(
    stats: Statistics,
    tokens: Tokens,
    classes: Classes,
    options: LossOptions,
    cotangents: Shares[Any] = Shares(1.0),  # noqa: B008
) -> Slopes:
    """`Slopes` under cotangents that are scalars or have a value for each token. An ignored token's are exactly 0."""
    ce_scale, z_scale = (scale * cotangents.loss for scale in _scales(stats, tokens, options))
    hard = ce_scale * (1 - options.label_smoothing) * tokens.target_weight
    smoothing, soft = None, jnp.zeros_like(hard)
    if options.label_smoothing:
        smoothing = ce_scale * (options.label_smoothing / options.vocab_size)
        soft += smoothing * classes.total_weight
    if options.lse_square_scale:
        soft += z_scale * (2 * options.lse_square_scale) * stats.logsumexp
    if cotangents.logsumexp is not None:
        soft += tokens.z_scale * cotangents.logsumexp
    tilt, at_target = None, soft
    if cotangents.entropy is not None:
        tilt = -tokens.z_scale * cotangents.entropy
        soft += tilt * stats.entropy
        at_target = soft - tilt * jnp.minimum(stats.surprise, -LEAST_LOG)
        soft -= tilt * stats.rounded_off
    target = at_target * jnp.exp(-stats.surprise) + hard * jnp.expm1(-stats.surprise)
    softmax, tilt = jax.tree.map(lambda slope: slope * jnp.exp(-stats.rounded_off), (hard + soft, tilt))
    weights = jax.tree.map(lambda slope: jnp.where(tokens.kept, slope, 0), (softmax, target, smoothing, tilt))
    # A huge logsumexp keeps an ignored token's probabilities finite.
    return Slopes(jnp.where(tokens.kept, stats.logsumexp, -LOWEST_SHIFT), *weights).times(options.transform.scale)


def logit_gradient(
    z: jax.Array, column: jax.Array, slopes: Slopes, classes: Classes, options: LossOptions
) -> jax.Array:
    """The gradient of the uncapped logits, from capped ones `[tokens, columns]`, in plain JAX."""
    columns = z.shape[1]
    log_probs, factor = z - slopes.logsumexp[:, None], slopes.softmax[:, None]
    if slopes.tilt is not None:
        factor += slopes.tilt[:, None] * jnp.maximum(log_probs, LEAST_LOG)
    gradient = factor * jnp.exp(log_probs)
    gradient = jnp.where(
        jnp.arange(columns, dtype=jnp.int32)[None] == column[:, None], slopes.target[:, None], gradient
    )
    if slopes.smoothing is not None:
        gradient -= slopes.smoothing[:, None] * classes.dense_weights(columns)[None]
    return jnp.where(classes.is_class(columns)[None], options.transform.times_cap_slope(gradient, z), 0)


def target_probability(log_prob: jax.Array, _: Any) -> jax.Array:
    """The `token_factor` of `use_token_scaling`."""
    return jnp.exp(log_prob)


def _scales(stats: Statistics, tokens: Tokens, options: LossOptions) -> tuple[jax.Array, jax.Array]:
    if options.token_factor is None:
        return tokens.ce_scale, tokens.z_scale
    factor = lax.stop_gradient(options.token_factor(-stats.surprise, tokens.context))
    return tokens.ce_scale * factor, tokens.z_scale * factor

"""Turns labels and weights into what a shard knows about its classes and its tokens, before any logit exists."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.ops.loss.options import LossOptions
from pallas_kernels.varying import varying_axes


class Classes(NamedTuple):
    """This shard's part of the vocabulary."""

    first: jax.Array  # the class id of column 0
    class_count: jax.Array  # the columns after so many are padding
    weights: jax.Array | None  # float32, one for each column, 0 in the padding; None means 1
    total_weight: jax.Array  # over all shards

    @property
    def heaviest(self) -> jax.Array | int:
        return 1 if self.weights is None else jnp.abs(self.weights).max()

    def is_class(self, columns: int) -> jax.Array:
        return jnp.arange(columns, dtype=jnp.int32) < self.class_count

    def dense_weights(self, columns: int) -> jax.Array:
        return self.is_class(columns).astype(jnp.float32) if self.weights is None else self.weights


class Tokens(NamedTuple):
    """One entry for each token. An ignored token stands in as class 0, with both scales 0."""

    kept: jax.Array
    column: jax.Array  # the target's column, or -1 if another shard holds it
    label: jax.Array
    target_weight: jax.Array
    ce_scale: jax.Array  # multiplies the cross-entropy; NaN if the label is out of range
    z_scale: jax.Array  # multiplies the z-loss; likewise
    context: jax.Array | None = None  # for `LossOptions.token_factor`


def describe_targets(
    labels: jax.Array, ce_weight: jax.Array | None, token_weights: jax.Array | None, columns: int, options: LossOptions
) -> tuple[Classes, Tokens]:
    """Describes flat, checked `labels` for a shard that stores `columns` classes."""
    classes = _describe_classes(ce_weight, columns, options)
    labels = _same_on_every_shard(labels, options)
    kept = labels != options.ignore_index
    in_range = (labels >= 0) & (labels < options.vocab_size)
    labels = jnp.where(kept & in_range, labels, 0)
    column = labels - classes.first
    column = jnp.where((column >= 0) & (column < columns), column, -1)
    target_weight = jnp.ones(labels.shape, jnp.float32)
    if classes.weights is not None:
        target_weight = lax.psum(at_columns(classes.weights, column), options.vocab_axis)

    scale = jnp.where(kept, jnp.where(in_range, 1.0 if token_weights is None else token_weights, jnp.nan), 0.0)
    ce_scale = z_scale = scale.astype(jnp.float32)
    if options.reduction == "mean":
        totals = jnp.stack([jnp.where(kept, target_weight, 0).sum(), kept.sum().astype(jnp.float32)])
        total_weight, count = lax.psum(totals, options.data_axis)
        ce_scale, z_scale = ce_scale * reciprocal_or_zero(total_weight), z_scale * reciprocal_or_zero(count)
    return classes, Tokens(kept, column, labels, target_weight, ce_scale, z_scale)


def at_columns(per_class: jax.Array, column: jax.Array) -> jax.Array:
    """Each token's entry of a per-class vector, or 0 where another shard holds it."""
    return per_class.at[column].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def reciprocal_or_zero(denominator: Any) -> jax.Array:
    return jnp.where(denominator == 0, 0.0, 1 / denominator)


def _describe_classes(ce_weight: jax.Array | None, columns: int, options: LossOptions) -> Classes:
    first = lax.axis_index(options.vocab_axis) * columns if options.vocab_axis else jnp.int32(0)
    classes = Classes(first, jnp.clip(options.vocab_size - first, 0, columns), None, jnp.float32(options.vocab_size))
    if ce_weight is None:
        return classes
    weights = jnp.where(classes.is_class(columns), lax.stop_gradient(ce_weight).astype(jnp.float32), 0)
    return classes._replace(weights=weights, total_weight=lax.psum(weights.sum(), options.vocab_axis))


def _same_on_every_shard(labels: jax.Array, options: LossOptions) -> jax.Array:
    """Marks a label as out of range where the vocabulary shards disagree on it: their tokens are split too."""
    if not varying_axes(labels) & set(options.vocab_axis):
        return labels
    highest, inverted_lowest = lax.pmax(jnp.stack([labels, ~labels]), options.vocab_axis)
    return jnp.where(highest == ~inverted_lowest, highest, jnp.iinfo(jnp.int32).max)

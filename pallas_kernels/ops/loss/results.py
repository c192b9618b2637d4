"""Reduces per-token values to what a loss returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.ops.loss import formulas
from pallas_kernels.ops.loss.formulas import Shares, Statistics
from pallas_kernels.ops.loss.options import LossOptions
from pallas_kernels.ops.loss.targets import Tokens, reciprocal_or_zero


class CrossEntropyOutput(NamedTuple):
    """What a loss returns when any `return_*` flag is set. Only `loss` has a gradient; what was not asked for is None.

    Attributes:
      loss: float32, with the z-loss in it.
      z_loss: The z-loss alone, reduced like `loss`.
      token_accuracy: The share of kept tokens whose label is the argmax; 0 or 1 for each token under "none".
      predicted_tokens: int32 argmax of each token, the lowest on ties, and -1 at ignored tokens.
      logsumexp: Of each token's logits, at ignored tokens too.
    """

    loss: jax.Array
    z_loss: jax.Array | None = None
    token_accuracy: jax.Array | None = None
    predicted_tokens: jax.Array | None = None
    logsumexp: jax.Array | None = None


class Results(NamedTuple):
    """All that a function of the logits can return. `CrossEntropyOutput` has the first fields."""

    loss: jax.Array
    z_loss: jax.Array | None
    token_accuracy: jax.Array | None
    predicted_tokens: jax.Array | None
    logsumexp: jax.Array | None
    entropy: jax.Array | None
    log_prob: jax.Array | None


def shares(stats: Statistics, tokens: Tokens, options: LossOptions) -> Shares[jax.Array]:
    """This shard's terms of the results: what a `custom_vjp` returns, with its own logits' gradient as the derivative.

    The sum over shards stays outside the `custom_vjp`, in `collect`, so that JAX transposes it as it does any psum,
    with `check_vma` on or off.
    """
    found = Shares(_reduced(formulas.losses(stats, tokens, options), options))
    if stats.entropy is not None and options.reduction == "none":
        found = Shares(found.loss, _of_kept(stats.entropy, tokens), _of_kept(stats.logsumexp, tokens))
    return jax.tree.map(lambda values: _share(values, options), found)


def collect(
    shares: Shares[jax.Array], stats: Statistics, tokens: Tokens, shape: tuple[int, ...], options: LossOptions
) -> Results:
    """Sums the shares, and gives the tokens their `shape`."""
    stats = lax.stop_gradient(stats)

    def total(share: jax.Array) -> jax.Array:
        if share.ndim:
            return lax.psum(share, options.vocab_axis).reshape(shape)
        return lax.psum(share, options.vocab_axis + options.data_axis)

    def once(values: jax.Array) -> jax.Array:
        return total(_share(values, options))

    loss, entropy, logsumexp = jax.tree.map(total, shares)
    z_loss = accuracy = predicted = log_prob = None
    if options.return_z_loss:
        z_loss = once(_reduced(formulas.z_losses(stats, tokens, options), options))
    if options.return_token_accuracy:
        correct = (tokens.kept & (stats.predicted == tokens.label)).astype(jnp.float32)
        accuracy = once(_reduced(jnp.where(jnp.isnan(tokens.z_scale), jnp.nan, correct), options))
        if options.reduction != "none":
            accuracy *= reciprocal_or_zero(once(tokens.kept.sum()).astype(jnp.float32))
    if options.return_predicted_tokens:
        assert stats.predicted is not None
        predicted = once(jnp.where(tokens.kept, stats.predicted, -1))
    if options.return_logsumexp:
        logsumexp = once(stats.logsumexp)
    if entropy is None and stats.entropy is not None:
        entropy = once(_of_kept(stats.entropy, tokens))
    if options.return_log_prob:
        log_prob = once(_of_kept(-stats.surprise, tokens))
    return Results(loss, z_loss, accuracy, predicted, logsumexp, entropy, log_prob)


def sharding_rule(options: LossOptions) -> str:
    """The dimensions of `Results`, for `run_on_shards`."""
    reduced = "..." if options.reduction == "none" else ""
    return f"{reduced}, {reduced}, {reduced}, ..., ..., ..., ..."


def for_caller(results: Sequence[Any]) -> jax.Array | CrossEntropyOutput:
    record = CrossEntropyOutput(*results[: len(CrossEntropyOutput._fields)])
    return record.loss if all(field is None for field in record[1:]) else record


def _of_kept(per_token: jax.Array, tokens: Tokens) -> jax.Array:
    """0 for an ignored token, and NaN where the label is out of range."""
    return jnp.where(jnp.isnan(tokens.z_scale), jnp.nan, jnp.where(tokens.kept, per_token, 0))


def _reduced(per_token: jax.Array, options: LossOptions) -> jax.Array:
    return per_token if options.reduction == "none" else per_token.sum()


def _share(values: jax.Array, options: LossOptions) -> jax.Array:
    """Keeps `values`, which every vocabulary shard holds, on the first shard only."""
    return jnp.where(lax.axis_index(options.vocab_axis) == 0, values, 0) if options.vocab_axis else values

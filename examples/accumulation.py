"""Adds up the gradients of microbatches on each device, so that they cross the `data` axis once a step."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import flax_modules as fm


def loss_and_gradients(model: fm.Decoder, trained: Any, batch: Any, microbatches: int) -> tuple[jax.Array, Any]:
    """Those of the whole `batch`, in the memory of one part of it."""
    weights = nnx.state(model, trained)
    graph, cast, *frozen = nnx.split(fm.cast_kernels(model), trained, ...)
    data, scored = {"data"} & set(jax.sharding.get_abstract_mesh().explicit_axes), _scored_positions(**batch)

    def laid_out(array: jax.Array, like: jax.Array, **state: set[str]) -> jax.Array:
        return jax.reshard(array, jax.typeof(like).sharding.spec.update(**state)) if data else array

    def part_of_loss(weights: Any, part: Any) -> jax.Array:
        return nnx.merge(graph, weights, *frozen).loss(**part, num_items_in_batch=scored)

    def add(totals: Any, part: Any) -> tuple[Any, jax.Array]:
        loss, gradients = jax.value_and_grad(part_of_loss)(local, part)
        return jax.tree.map(jnp.add, totals, gradients), loss

    # The gradient of a `reduced` weight is `unreduced`: each device keeps its own term of the sum.
    local = jax.tree.map(lambda weight: laid_out(weight, weight, reduced=data), cast)
    zeros = jax.tree.map(lambda weight: laid_out(jnp.zeros_like(weight), weight, unreduced=data), weights)
    parts = jax.tree.map(lambda rows: _replicated(rows).reshape(microbatches, -1, rows.shape[1]), batch)
    totals, losses = jax.lax.scan(add, zeros, parts)
    return losses.sum(), jax.tree.map(laid_out, totals, weights)


def _scored_positions(ids: jax.Array, labels: Any = None, segment_ids: Any = None) -> jax.Array:
    scored = (ids if labels is None else labels)[:, 1:] != -100
    if segment_ids is not None:
        scored &= (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] >= 0)
    return scored.sum()


def _replicated(array: jax.Array) -> jax.Array:
    return jax.reshard(array, jax.P()) if jax.sharding.get_abstract_mesh().explicit_axes else array

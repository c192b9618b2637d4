"""Lays a batch of sequences out on the mesh, and moves its padding out of the way."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from flax_modules.parallel.placement import axis_size


def splitting_axes(batch: int, model_axis: str | None) -> tuple[str, ...]:
    """The mesh axes that split `batch` sequences: all but the model's, as far as they divide it."""
    mesh = jax.sharding.get_abstract_mesh()
    chosen: list[str] = []
    for name in mesh.axis_names:
        if name != model_axis and name not in mesh.manual_axes and batch % axis_size(mesh, *chosen, name) == 0:
            chosen.append(name)
    return tuple(chosen)


def spread(array: jax.Array, model_axis: str | None) -> jax.Array:
    """`array` with whole sequences on each device."""
    mesh, axes = jax.sharding.get_abstract_mesh(), splitting_axes(len(array), model_axis)
    if mesh.explicit_axes:
        return jax.reshard(array, PartitionSpec(tuple(name for name in axes if name in mesh.explicit_axes) or None))
    return jax.lax.with_sharding_constraint(array, PartitionSpec(axes)) if axes else array


def padding_last(real: jax.Array) -> jax.Array:
    """The order that puts each sequence's real tokens first.

    Causal attention then hides the padding by itself, so cuDNN can serve the batch, and windows count real tokens.
    """
    return jnp.argsort(~real, axis=1, stable=True)


# Autodiff would scatter, and inside a partly manual shard_map it cannot keep the Explicit axes that `_like` hides.
@jax.custom_vjp
def reorder(array: jax.Array, order: jax.Array) -> jax.Array:
    """`array[b, order[b]]` for each sequence `b`, where `order[b]` is a permutation."""
    return _like(array, jax.vmap(lambda row, order: row.at[order].get(unique_indices=True)))(array, order)


reorder.defvjp(
    lambda array, order: (reorder(array, order), order),
    lambda order, cotangent: (reorder(cotangent, jnp.argsort(order, axis=1)), None),
)


def _like(array: jax.Array, fn: Callable[..., Any]) -> Callable[..., Any]:
    """Explicit sharding has no rule for a gather, so tell it that the result is laid out like `array`."""
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.auto_axes(fn, axes=axes, out_sharding=jax.typeof(array).sharding.spec) if axes else fn

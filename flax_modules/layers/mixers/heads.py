"""Runs the middle of a mixer on each device's own heads."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

import pallas_kernels
from flax_modules.layers.mixers.mixer import RopeTables
from flax_modules.layers.norm import RMSNorm
from flax_modules.parallel import collectives
from flax_modules.parallel.placement import axis_size
from flax_modules.parallel.token_split import TokenSplit
from pallas_kernels.internal import Placed, normed_rope, run_as_placed, vary, varying_axes


def arrives_split(axis: str | None) -> bool:
    """Whether there is nothing left to split: with no mesh, or inside the caller's `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.empty or axis in mesh.manual_axes or mesh.are_all_axes_manual


def norm_and_rotate(
    norm: RMSNorm, heads: jax.Array, tables: RopeTables | None, implementation: pallas_kernels.Implementation | None
) -> jax.Array:
    """`heads` is `[batch, sequence, heads, head_dim]`."""
    if tables is None:
        return norm(heads)
    # A subclass may compute otherwise, so it is called.
    if type(norm) is RMSNorm and norm.implementation == implementation:
        return normed_rope(norm._input(heads), *tables, implementation=implementation)
    return pallas_kernels.rope(norm(heads), *tables, rotary_dim=tables[0].shape[-1], implementation=implementation)


def run_on_heads(
    fn: Callable[..., jax.Array],
    first: jax.Array,
    *operands: tuple[Any, str],
    axis: str | None,
    heads: Mapping[str, int],
    **options: Any,
) -> jax.Array:
    """`fn(first, *operands, context_axes=..., **options)`, where `context_axes` split the sequence.

    Args:
      first: `[batch, sequence, features]`, with the heads `n`, like the result.
      operands: Pytrees, each with its arrays' entry in a sharding rule. Those without tokens are whole parameters.
      heads: How many each dimension holds. Those that `axis` does not divide arrive whole.
    """
    mesh = jax.sharding.get_abstract_mesh()

    def own(array: jax.Array, dims: str) -> jax.Array:
        for index, dim in enumerate(dims.split()):
            if dim in heads and "..." not in dims and axis is not None and axis in mesh.manual_axes:
                array = collectives.own_slice(array, axis, index)
        return array

    def placed(array: jax.Array, dims: str) -> Placed:
        # The gradients' sums over the caller's axes belong outside a nested shard_map.
        return Placed(vary(array, varying_axes(first)), dims)

    def each(place: Callable[[jax.Array, str], Any]) -> list[Any]:
        return [jax.tree.map(lambda array, dims=dims: place(array, dims), tree) for tree, dims in operands]

    if arrives_split(axis):
        return fn(first, *each(own), context_axes=(), **options)
    devices, tokens = axis_size(mesh, axis), TokenSplit.in_mixer(first.shape[:2], axis)
    fixed = {dim: (axis,) if axis and count % devices == 0 else () for dim, count in heads.items()}
    arrays = Placed(first, "... n", tokens), *each(placed)
    return run_as_placed(mesh, fn, *arrays, results="... n", fixed=fixed, context_axes=tokens[1], **options)

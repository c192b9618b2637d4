"""Sorts the (token, expert) pairs into rows, so that each tile of rows belongs to one expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.matmul.order import Groups
from pallas_kernels.mosaic.rows import experts as kernels


class Routing(NamedTuple):
    """There are rows enough for any routing. An index past the end stands for no row, or for no pair."""

    groups: Groups
    row_of_pair: jax.Array  # [tokens, top_k]
    pair_of_row: jax.Array  # [rows]

    @classmethod
    def of(cls, ids: jax.Array, experts: int, tile: int, most: int | None = None) -> "Routing":
        """A pair whose id is not in `range(experts)` gets no row. The caller may know the `most` that do."""
        pairs, most = ids.size, most or ids.size
        rows = max((most + min(experts, most) * (tile - 1)) // tile, 1) * tile
        keys = jnp.where((ids >= 0) & (ids < experts), ids, experts).ravel()
        sorted_keys, order = lax.sort_key_val(keys, jnp.arange(pairs, dtype=jnp.int32))
        firsts = _counts_below(sorted_keys, jnp.arange(experts + 1, dtype=jnp.int32))
        sizes = jnp.diff(firsts)
        starts = jnp.pad(jnp.cumsum(-(-sizes // tile) * tile, dtype=jnp.int32), (1, 0))
        of_tile = jnp.minimum(_counts_below(starts[1:], jnp.arange(1, rows + 1, tile, dtype=jnp.int32)), experts - 1)
        # Distinct places past the end keep the indices unique.
        place = jnp.arange(pairs, dtype=jnp.int32) + (starts - firsts).at[experts].set(rows)[sorted_keys]
        row_of_pair = jnp.zeros_like(order).at[order].set(place, unique_indices=True)
        pair_of_row = jnp.full(rows, pairs, jnp.int32).at[place].set(order, mode="drop", unique_indices=True)
        return cls(Groups(starts, sizes, of_tile), row_of_pair.reshape(ids.shape), pair_of_row)

    def of_tokens(self, implementation: Implementation, per_token: jax.Array) -> jax.Array:
        """Each row's token, or zeros. Tiles after the last expert's may hold anything."""
        if implementation != "xla" and kernels.serves(per_token):
            return kernels.spread(per_token, self.row_of_pair, self.groups, len(self.pair_of_row))
        return _take(per_token, self.pair_of_row // self.row_of_pair.shape[1])

    def of_pairs(self, per_pair: jax.Array) -> jax.Array:
        return _take(per_pair.ravel(), self.pair_of_row)

    def to_pairs(self, per_row: jax.Array) -> jax.Array:
        return _take(per_row, self.row_of_pair)

    def to_tokens(self, implementation: Implementation, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """The sum of each token's rows, in a fixed order. Written out, it is one pass that reads whole rows."""
        if implementation != "xla" and kernels.serves(rows):
            return kernels.combine(rows, self.row_of_pair, weights)
        total = jnp.float32(0)
        for slot in range(self.row_of_pair.shape[1]):
            term = _take(rows, self.row_of_pair[:, slot]).astype(jnp.float32)
            total += term if weights is None else term * weights[:, slot, None]
        return total.astype(rows.dtype)


def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="fill", fill_value=0)


def _counts_below(ascending: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.searchsorted(ascending, values, method="scan_unrolled").astype(jnp.int32)

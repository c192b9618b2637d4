"""Bounds the rows of a device that has only some of the experts. Pairs that do not fit wait for another round."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.epilogues.linear import group_rows
from pallas_kernels.mosaic.matmul.order import TILE_ROWS, Groups
from pallas_kernels.ops.experts import xla_path
from pallas_kernels.ops.experts.routing import Routing
from pallas_kernels.sharding.call import Axes

# A round's room over the balanced load. It shrinks, as far as the least, so that with the padding of each expert's last
# tile the rows stay within the limit.
_HEADROOM, _LEAST_HEADROOM, _ROW_LIMIT = 1.4, 1.25, 1.5


def should_gather(top_k: int, devices: int) -> bool:
    """Whether an all-to-all among the experts' `devices` would send each at least a row for every token."""
    return _HEADROOM * top_k >= devices


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Round:
    """Takes one round's pairs to their experts' rows and back. Across an `axis`, each travels as a token of its own."""

    routing: Routing  # of the tokens that `send` gives
    outbound: Routing | None  # to the rows that cross, a group for each device
    axis: Axes = dataclasses.field(metadata={"static": True})

    def send(self, implementation: Implementation, per_token: jax.Array) -> jax.Array:
        return _swap(self.outbound.of_tokens(implementation, per_token), self.axis) if self.outbound else per_token

    def of_pairs(self, per_pair: jax.Array) -> jax.Array:
        return self.routing.of_pairs(_swap(self.outbound.of_pairs(per_pair), self.axis) if self.outbound else per_pair)

    def to_pairs(self, per_row: jax.Array) -> jax.Array:
        per_pair = self.routing.to_pairs(per_row)
        return self.outbound.to_pairs(_swap(per_pair.ravel(), self.axis)) if self.outbound else per_pair

    def to_tokens(self, implementation: Implementation, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        if self.outbound:
            rows = _swap(self.routing.to_tokens(implementation, rows), self.axis)
        return (self.outbound or self.routing).to_tokens(implementation, rows, weights)


class Rounds(NamedTuple):
    """Each round takes the next `capacity` pairs for this device or, by all-to-all, for each device along `axis`.

    Ids count the experts of those devices, and any other id is left out.
    """

    experts: int  # of one device
    capacity: int
    axis: Axes = ()

    @classmethod
    def of(cls, experts: int, pairs: int, devices: int, axis: Axes = ()) -> "Rounds":
        """For `pairs` whose experts lie on so many `devices`."""
        balanced, padding = pairs / devices, experts * TILE_ROWS / lax.axis_size(axis)
        room = min(max(_ROW_LIMIT * balanced - padding, _LEAST_HEADROOM * balanced), _HEADROOM * balanced)
        return cls(experts, math.ceil(room if axis else min(max(room, TILE_ROWS), pairs)), axis)

    def take(self, implementation: Implementation, ids: jax.Array, index: jax.Array | int) -> Round:
        outbound, devices = None, lax.axis_size(self.axis)
        if self.axis or self.capacity < ids.size:
            is_for = self._destinations(ids)
            turn = (is_for * jnp.cumsum(is_for, axis=1, dtype=jnp.int32)).sum(axis=0, dtype=jnp.int32)
            place = turn.reshape(ids.shape) - 1 - index * self.capacity
            ids = jnp.where((place >= 0) & (place < self.capacity), ids, -1)
            if self.axis:
                outbound = self._outbound(ids, place)
                # Rows without a pair cross as they are. Their id of -1 keeps them from being read.
                ids = _swap(outbound.of_pairs(ids % self.experts + 1) - 1, self.axis)[:, None]
        pairs = devices * self.capacity
        on_kernels = group_rows(portable=implementation == "portable")
        tile = xla_path.tile_rows(pairs, self.experts) if implementation == "xla" else on_kernels
        return Round(Routing.of(ids, self.experts, tile, pairs), outbound, self.axis)

    def add_later[Sums](self, first: Sums, ids: jax.Array, one_round: Callable[[jax.Array], Sums]) -> Sums:
        """`first`, plus `one_round(index)` of any further rounds.

        On a GPU the host waits at each test of such a loop. With the first round outside, balanced routing has one.
        """
        if self.capacity >= ids.size:
            return first
        most = lax.pmax(self._destinations(ids).sum(axis=1, dtype=jnp.int32).max(), self.axis)
        count = -(-most // self.capacity)
        return lax.fori_loop(1, count, lambda index, sums: jax.tree.map(jnp.add, sums, one_round(index)), first)

    def _destinations(self, ids: jax.Array) -> jax.Array:
        return jax.nn.one_hot(ids.ravel() // self.experts, lax.axis_size(self.axis), dtype=bool, axis=0)

    def _outbound(self, ids: jax.Array, place: jax.Array) -> Routing:
        devices = jnp.arange(lax.axis_size(self.axis) + 1, dtype=jnp.int32)
        rows, pairs = (len(devices) - 1) * self.capacity, jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
        row_of_pair = jnp.where(ids >= 0, ids // self.experts * self.capacity + place, rows + pairs)
        pair_of_row = jnp.full(rows, ids.size, jnp.int32).at[row_of_pair].set(pairs, mode="drop", unique_indices=True)
        starts = devices * self.capacity
        return Routing(Groups(starts, jnp.diff(starts), devices[:-1]), row_of_pair, pair_of_row)


def _swap(rows: jax.Array, axis: Axes) -> jax.Array:
    return lax.all_to_all(rows, axis, 0, 0, tiled=True)

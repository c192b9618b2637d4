"""Cuts the queries into chunks, and lays arrays out for the main loop.

Each key head of each sequence is a group. Its rows are a chunk's tokens times the query heads that share it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels import device
from pallas_kernels.mosaic.matmul.operands import TILE_COLUMNS
from pallas_kernels.mosaic.matmul.order import TILE_ROWS, Groups
from pallas_kernels.mosaic.tile import STRIP
from pallas_kernels.scores import Blocks, Scores, block_ranges

# The keys' gradients are added to in memory once a chunk, which so many rows of a group hide.
_LEAST_ROWS = 2048
# But a causal chunk does half its square of scores in vain, so it grows no longer than this for their sake.
_LONG_CHUNK = 512
_WAVES = 4


class QueryChunk(NamedTuple):
    """Some queries, and the keys that any of them sees. The columns of its scores count from the first of those."""

    scores: Scores
    groups: Groups
    parts: Groups  # of those, each with sums of its own for the keys' gradients
    queries: int
    keys: int
    bounds: jax.Array  # in keys: start, full_start, full_stop and stop, as `block_ranges` has them in blocks
    positions: jax.Array  # of each row
    row_ids: jax.Array | None
    key_ids: jax.Array | None  # [groups, keys]

    @property
    def start(self) -> jax.Array:
        return self.bounds[0]

    @property
    def columns(self) -> jax.Array:
        return self.bounds[3] - self.bounds[0]


class QueryChunks:
    def __init__(self, query: jax.Array, value: jax.Array, segment_ids: jax.Array | None, scores: Scores) -> None:
        (batch, length, heads, _), (_, keys, self.key_heads, _) = query.shape, value.shape
        self.queries, self.keys = Blocks(length, _chunk_length(query, value)), Blocks(keys, TILE_COLUMNS)
        self.shape, self.scores = (batch, self.queries.block, heads), scores
        self._bounds = _hull(
            block_ranges(scores, segment_ids, length, keys, self.queries.block, TILE_COLUMNS, own_is_key=False)
        )
        self.parts = _parts(value, self.queries.block * heads // self.key_heads)
        self._row_ids = self._key_ids = None
        if segment_ids is not None:
            # Padding gets a different id on each side, so that it matches nothing.
            self._row_ids = self.queries.pad(jnp.maximum(segment_ids, -1), fill=-1)
            self._key_ids = self.keys.pad(jnp.where(segment_ids < 0, -2, segment_ids), fill=-2).repeat(
                self.key_heads, 0
            )

    def at(self, index: jax.Array) -> QueryChunk:
        def per_row(per_token: jax.Array) -> jax.Array:
            return self.to_rows(jnp.broadcast_to(per_token[..., None], self.shape))

        count = self.shape[0] * self.key_heads
        groups, parts = (_equal_groups(math.prod(self.shape), count * each) for each in (1, self.parts))
        ids = None if self._row_ids is None else per_row(self.queries.read(self._row_ids, index))
        lengths, positions = (self.queries.length, self.keys.length), per_row(self.queries.positions(index)[None])
        return QueryChunk(self.scores, groups, parts, *lengths, self._bounds[index], positions, ids, self._key_ids)

    def to_rows(self, chunk: jax.Array) -> jax.Array:
        """`[batch, tokens, heads, ...]` as `[rows, ...]`."""
        return chunk.reshape(*self.shape[:2], self.key_heads, -1).swapaxes(1, 2).reshape(-1, *chunk.shape[3:])

    def read(self, padded: jax.Array, index: jax.Array) -> jax.Array:
        rows = self.to_rows(self.queries.read(padded, index))
        return rows if rows.ndim == 1 else _in_whole_strips(rows)

    def write(self, padded: jax.Array, rows: jax.Array, index: jax.Array) -> jax.Array:
        rows = rows if rows.ndim == 1 else rows[:, : padded.shape[3]]
        by_token = rows.reshape(self.shape[0], self.key_heads, self.shape[1], -1).swapaxes(1, 2)
        return self.queries.write(padded, by_token.reshape(*self.shape, *padded.shape[3:]), index)

    def stacked(self, array: jax.Array) -> jax.Array:
        """Keys or values as `[groups, keys, features]`."""
        stack = _in_whole_strips(self.keys.pad(array)).swapaxes(1, 2)
        return stack.reshape(-1, *stack.shape[2:])

    def sums_shape(self, stack: jax.Array) -> tuple[int, ...]:
        return len(stack) * self.parts, *stack.shape[1:]

    def summed(self, sums: jax.Array, like: jax.Array) -> jax.Array:
        """The gradient of keys or values, from each part's sums."""
        array = sums.reshape(-1, self.key_heads, self.parts, *sums.shape[1:]).sum(2).swapaxes(1, 2)
        return array[:, : like.shape[1], :, : like.shape[3]].astype(like.dtype)


def _chunk_length(query: jax.Array, value: jax.Array) -> int:
    """Each group gets whole tiles of rows, and the chunk's output about one tile for each pair of SMs."""
    batch, length, heads, _ = query.shape
    sharing = heads // value.shape[2]
    tiles = device.target_gpu().sm_count // 2 // -(-value.shape[3] // TILE_COLUMNS)
    tokens = max(tiles * TILE_ROWS // (batch * heads), min(_LEAST_ROWS // sharing, _LONG_CHUNK))
    unit = TILE_ROWS // math.gcd(sharing, TILE_ROWS)
    chunks = -(-length // max(tokens - tokens % unit, unit))
    return -(-length // (chunks * unit)) * unit


def _parts(value: jax.Array, rows: int) -> int:
    """With few keys, their gradients have too few tiles to fill a few waves. A group's `rows` are then cut up."""
    batch, keys, key_heads, size = value.shape
    tiles = batch * key_heads * -(-keys // TILE_ROWS) * -(-size // TILE_COLUMNS)
    most = min(_WAVES * (device.target_gpu().sm_count // 2) // tiles, rows // max(_LEAST_ROWS, TILE_ROWS))
    return next((parts for parts in (4, 2) if parts <= most), 1)


def _equal_groups(rows: int, count: int) -> Groups:
    size = rows // count
    tops = jnp.arange(0, rows, TILE_ROWS, dtype=jnp.int32)
    return Groups(jnp.arange(count + 1, dtype=jnp.int32) * size, jnp.full(count, size, jnp.int32), tops // size)


def _hull(ranges: ArrayLike) -> jax.Array:
    """Each chunk's `bounds` for all sequences together. One that sees nothing takes a masked tile."""
    start, full_start, full_stop, stop = jnp.moveaxis(jnp.asarray(ranges), 2, 0)
    sees = start < stop
    stop = stop.max(0, where=sees, initial=1)
    start = jnp.where(sees, start, stop[None] - 1).min(0)
    return jnp.stack([start, full_start.max(0), full_stop.min(0), stop], axis=1) * TILE_COLUMNS


def _in_whole_strips(array: jax.Array) -> jax.Array:
    """At least two, since a copy ignores its index along a dimension of one."""
    size = array.shape[-1]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, max(-size % STRIP, 2 * STRIP - size))])

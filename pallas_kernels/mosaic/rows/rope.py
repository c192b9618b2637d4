"""Rotary embedding. A block loads the angles of a few positions once, and turns a group of heads by them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import rows

# As many angles as stay in L2 while one head after another streams past them.
_BAND_BYTES = 2 * 2**20


def obstacle(head_dim: int, interleaved: bool) -> str | None:
    return f"interleaved pairs need an even head size, not {head_dim}" if interleaved and head_dim % 2 else None


def slower_than_xla(length: int, head_dim: int, rotary_dim: int, head_axis: int) -> str | None:
    if head_axis == -2 and 64 < head_dim < 128:
        return f"heads of {head_dim} after positions make the kernel read and write parts of cache lines"
    # A tile holds one position for every few features, so a shorter sequence is padded and mostly wasted.
    narrowest = min(rotary_dim // 2, head_dim - rotary_dim or head_dim)
    if length * rows.floor_power_of_two(narrowest // 8) < rows.THREADS:
        return f"{length} positions do not fill the kernel's tile"
    return None


def rotate(
    arrays: Sequence[jax.Array],
    cos: jax.Array,
    sin: jax.Array,
    *,
    head_axis: int,
    rotary_dim: int,
    interleaved: bool,
    inverse: bool,
) -> list[jax.Array]:
    """Rotates arrays of four axes that differ only in their heads, by tables of `[1 or batch, sequence, width]`."""
    batch, head_dim, length, half = len(arrays[0]), arrays[0].shape[-1], cos.shape[1], rotary_dim // 2
    heads_first = head_axis == -3
    position_axis = -2 if heads_first else -3
    strides = half, head_dim, cos.shape[-1]
    vector = 1 if interleaved else min(rows.vector_length(x.dtype, *strides) for x in arrays)
    passing = (head_dim - rotary_dim) // (2 if interleaved else 1)
    tile = rows.RowTile.fitting(length, min(half, passing or half), vector, threads=32, per_thread=8)
    cos, sin = (rows.padded(table, tile.rows, 1) for table in (cos, sin))
    padded = [rows.padded(x, tile.rows, position_axis) for x in arrays]
    views = [x.reshape(*x.shape[:-1], -1, 2) for x in padded] if interleaved else padded
    walk = rows.Walk.over(cos.shape[1], tile)
    # Blocks follow the order of memory: along a band of positions if heads come first, else across the heads.
    group_sizes = [rows.largest_divisor(x.shape[head_axis], 1 if heads_first else 2) for x in arrays]
    group_counts = [x.shape[head_axis] // size for x, size in zip(arrays, group_sizes, strict=True)]
    groups, angle_bytes = sum(group_counts), tile.rows * rotary_dim * cos.dtype.itemsize
    band = rows.largest_divisor(walk.blocks, pl.cdiv(_BAND_BYTES, angle_bytes)) if heads_first else 1
    features = (_Interleaved if interleaved else _Halves)(tile, half, passing)

    def kernel(block: jax.Array, in_refs: Any, out_refs: Sequence[Any]) -> None:
        x_refs, table_refs = in_refs
        # Bands of positions vary slowest, so that blocks which share angles run together and find them in cache.
        within, rest = lax.rem(block, band), lax.div(block, band)
        group, rest = lax.rem(rest, groups), lax.div(rest, groups)
        sequence, positions = lax.rem(rest, batch), lax.div(rest, batch) * band + within
        tables = [ref.at[sequence if len(cos) > 1 else 0] for ref in table_refs]

        def turn_group(index: int, group: jax.Array, row: jax.Array) -> None:
            heads = [group * group_sizes[index] + i for i in range(group_sizes[index])]
            sources, targets = (
                [ref.at[sequence, head] if heads_first else ref.at[sequence, :, head] for head in heads]
                for ref in (x_refs[index], out_refs[index])
            )
            # Every load comes before the first store, which the compiler would not move it past.
            loaded = [[features.load(ref, row, piece) for ref in sources] for piece in features.turning]
            angles = [[piece.load(ref, row).astype(jnp.float32) for ref in tables] for piece in features.turning]
            features.pass_through(sources, targets, row)
            for piece, pairs, (c, s) in zip(features.turning, loaded, angles, strict=True):
                s = -s if inverse else s
                for ref, (a, b) in zip(targets, pairs, strict=True):
                    features.store(ref, row, piece, *turned(a, b, c, s))

        for index, count in enumerate(group_counts):
            own = group - sum(group_counts[:index])
            turn = functools.partial(walk.each, positions, functools.partial(turn_group, index, own))
            pl.when((own >= 0) & (own < count))(turn)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in views]
    results = rows.run_blocks("rope", kernel, (views, (cos, sin)), types, walk.blocks * batch * groups)
    return [
        lax.slice_in_dim(result.reshape(x.shape), 0, length, axis=position_axis)
        for result, x in zip(results, padded, strict=True)
    ]


def turned(first: jax.Array, second: jax.Array, cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, jax.Array]:
    return first * cos - second * sin, second * cos + first * sin


class _Halves:
    """Reads and writes heads of `[sequence, head_dim]` in which feature i pairs with i + half."""

    def __init__(self, tile: rows.RowTile, half: int, passing: int) -> None:
        self.half, self.turning, self.passing = half, tile.pieces(half), tile.pieces(passing)

    def load(self, ref: Any, row: jax.Array, piece: rows.Piece) -> list[jax.Array]:
        return [piece.load(ref, row, column).astype(jnp.float32) for column in (0, self.half)]

    def store(self, ref: Any, row: jax.Array, piece: rows.Piece, first: jax.Array, second: jax.Array) -> None:
        piece.store(ref, row, first)
        piece.store(ref, row, second, self.half)

    def pass_through(self, sources: Sequence[Any], targets: Sequence[Any], row: jax.Array) -> None:
        for piece in self.passing:
            for ref, values in zip(targets, [piece.load(ref, row, 2 * self.half) for ref in sources], strict=True):
                piece.store(ref, row, values, 2 * self.half)


class _Interleaved:
    """The same for heads viewed as `[sequence, head_dim / 2, 2]`."""

    def __init__(self, tile: rows.RowTile, half: int, passing: int) -> None:
        self.half, self.turning, self.passing = half, tile.pieces(half), tile.pieces(passing)
        self.layout = tile.layout(paired=True)

    def load(self, ref: Any, row: jax.Array, piece: rows.Piece) -> list[jax.Array]:
        pairs, is_first = self._pairs(ref, piece.window(row)).astype(jnp.float32), self._is_first(piece)
        return [jnp.where(is_first, pairs, 0.0).sum(axis=2), jnp.where(is_first, 0.0, pairs).sum(axis=2)]

    def store(self, ref: Any, row: jax.Array, piece: rows.Piece, first: jax.Array, second: jax.Array) -> None:
        first, second = (
            plgpu.layout_cast(lax.broadcast_in_dim(values, (*piece.shape, 2), (0, 1)), self.layout)
            for values in (first, second)
        )
        rows.store(ref.at[piece.window(row)], jnp.where(self._is_first(piece), first, second))

    def pass_through(self, sources: Sequence[Any], targets: Sequence[Any], row: jax.Array) -> None:
        for piece in self.passing:
            window = piece.window(row, self.half)
            for ref, pairs in zip(targets, [self._pairs(ref, window) for ref in sources], strict=True):
                rows.store(ref.at[window], pairs)

    def _pairs(self, ref: Any, window: tuple[Any, Any]) -> jax.Array:
        return plgpu.load(ref.at[window], layout=self.layout, optimized=False)

    def _is_first(self, piece: rows.Piece) -> jax.Array:
        return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (*piece.shape, 2), 2), self.layout) == 0

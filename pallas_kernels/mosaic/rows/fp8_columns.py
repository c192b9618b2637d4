"""Quantises a matrix by columns, tile by tile: one pass finds their largest magnitudes, and one writes the transpose.

Four rows' bytes make a word of the transpose, so a matrix is read as four that interleave.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.fp8_scales import E4M3, E5M2
from pallas_kernels.mosaic import rows

_WORD = 4  # bytes
_WORDS = 32  # in a row of a tile's transpose: one cache line
_TILE_ROWS = _WORD * _WORDS
_COLUMNS = 128, 64  # of a tile; the first that divides the width
_VECTOR = 4  # Mosaic reduces no longer ones across warps
_LANES = 16  # that write to one row of the transpose


def serves(shape: tuple[int, ...]) -> bool:
    count, width = shape
    return count * width > 0 and count % _TILE_ROWS == 0 and width % _COLUMNS[-1] == 0


def largest(matrix: jax.Array) -> jax.Array:
    """`abs(matrix).max(axis=0)`, in float32."""

    def visit(piece: rows.Piece, tile: jax.Array, left: jax.Array, parts: list[jax.Array], _: Any, out: Any) -> None:
        sizes = functools.reduce(jnp.maximum, (jnp.abs(part) for part in parts)).astype(jnp.float32)
        rows.store(out.at[tile, pl.ds(left, piece.size)], sizes.max(axis=0))

    result = jax.ShapeDtypeStruct((len(matrix) // _TILE_ROWS, matrix.shape[1]), jnp.float32)
    return _over_tiles("fp8_largest", visit, matrix, None, None, result).max(axis=0)


def transposed(matrix: jax.Array, per_row: jax.Array | None, per_column: jax.Array | None) -> jax.Array:
    """`(matrix * per_row[:, None] * per_column).T` in E4M3. The cast saturates. Without factors, E5M2 stays so."""
    count, width = matrix.shape
    dtype = matrix.dtype if matrix.dtype == E5M2 and per_row is None and per_column is None else E4M3

    def visit(piece: rows.Piece, tile: jax.Array, left: jax.Array, parts: list[jax.Array], ref: Any, out: Any) -> None:
        if ref is not None:
            factors = piece.load_per_column(ref, left)
            parts = [part.astype(jnp.float32) * factors for part in parts]
        bits = (lax.bitcast_convert_type(part.astype(dtype), jnp.uint8).astype(jnp.uint32) for part in parts)
        words = functools.reduce(jnp.bitwise_or, (byte << 8 * place for place, byte in enumerate(bits)))

        def turn(stash: Any) -> None:
            piece.store(stash.at[:, :, 0], 0, words)
            turned = plgpu.load(stash.at[:, : piece.size].transpose((1, 0, 2)), layout=_by_words(), optimized=False)
            rows.store(out.at[pl.ds(left, piece.size), pl.ds(tile * _WORDS, _WORDS)], turned)

        # The padding spreads a column over the banks.
        pl.run_scoped(turn, plgpu.SMEM((_WORDS, piece.size + _VECTOR, 1), jnp.uint32))

    result = jax.ShapeDtypeStruct((width, count // _WORD, 1), jnp.uint32)
    words = _over_tiles("fp8_transpose", visit, matrix, per_row, per_column, result)
    return lax.bitcast_convert_type(words, dtype).reshape(width, count)


def _over_tiles(
    name: str,
    visit: Callable[..., None],
    matrix: jax.Array,
    per_row: jax.Array | None,
    other: jax.Array | None,
    result: jax.ShapeDtypeStruct,
) -> jax.Array:
    """Calls `visit(piece, row tile, first column, the four parts, other's reference, the result's)` in each block."""
    count, width = matrix.shape
    columns = next(size for size in _COLUMNS if width % size == 0)
    piece, across = rows.Piece(rows.RowTile(_WORDS, columns // _VECTOR, _VECTOR), 0, columns), width // columns

    def kernel(block: jax.Array, in_refs: Any, out_refs: Sequence[Any]) -> None:
        source, row_ref, other_ref = in_refs
        tile, left = lax.div(block, across), lax.rem(block, across) * columns
        parts = [piece.load(source, tile * _WORDS, place * width + left) for place in range(_WORD)]
        if row_ref is not None:
            load = functools.partial(plgpu.load, layout=piece.tile.layout().reduce(1), optimized=False)
            factors = (piece.spread(load(row_ref.at[place, pl.ds(tile * _WORDS, _WORDS)])) for place in range(_WORD))
            parts = [part.astype(jnp.float32) * factor for part, factor in zip(parts, factors, strict=True)]
        visit(piece, tile, left, parts, other_ref, out_refs[0])

    operands = matrix.reshape(-1, _WORD * width), None if per_row is None else per_row.reshape(-1, _WORD).T, other
    return rows.run_blocks(name, kernel, operands, [result], count // _TILE_ROWS * across, barriers=True)[0]


def _by_words() -> Any:
    """Mosaic wants a contiguous axis for a thread's accesses, so a last one of length 1 stands in."""
    tiling = plgpu.Tiling(((rows.THREADS // _LANES, _LANES, 1), (32 // _LANES, _LANES, 1)))
    return plgpu.Layout.TILED(tiling, (-6,), (-3, -2), -1)

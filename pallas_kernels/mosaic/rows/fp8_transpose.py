"""Writes a matrix's transpose in FP8. Four rows' bytes are joined into words, which turn in shared memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.fp8_scales import E4M3
from pallas_kernels.mosaic import rows

_WORD = 4  # bytes
_WORDS = 32  # in a row of a tile's result: one cache line
_COLUMNS = 128, 64  # of a tile; the first that divides the width
_VECTOR = 8
_LANES = 16  # that write to one row of the result


def serves(shape: tuple[int, ...]) -> bool:
    count, width = shape
    return count * width > 0 and count % (_WORD * _WORDS) == 0 and width % _COLUMNS[-1] == 0


def transposed(matrix: jax.Array, per_row: jax.Array | None, per_column: jax.Array | None) -> jax.Array:
    """`(matrix * per_row[:, None] * per_column).T` in E4M3. The cast saturates."""
    count, width = matrix.shape
    columns = next(size for size in _COLUMNS if width % size == 0)
    read = rows.Piece(rows.Tile(_WORDS, columns // _VECTOR, _VECTOR), 0, columns)

    def kernel(block: jax.Array, in_refs: Any, out_refs: Sequence[Any]) -> None:
        source, row_ref, column_ref = in_refs
        top, left = lax.div(block, width // columns) * _WORDS, lax.rem(block, width // columns) * columns
        loaded = [read.load(source, top, byte * width + left) for byte in range(_WORD)]
        words: Any = None
        for byte, values in enumerate(loaded):
            if row_ref is not None:
                layout = read.tile.layout().reduce(1)
                factors = plgpu.load(row_ref.at[byte, pl.ds(top, _WORDS)], layout=layout, optimized=False)
                values = values.astype(jnp.float32) * read.spread(factors)
            if column_ref is not None:
                values = values.astype(jnp.float32) * read.load_per_column(column_ref, left)
            bits = lax.bitcast_convert_type(values.astype(E4M3), jnp.uint8).astype(jnp.uint32)
            words = words | (bits << 8 * byte) if byte else bits

        def turn(stash: Any) -> None:
            read.store(stash.at[:, :, 0], 0, words)
            turned = plgpu.load(stash.at[:, :columns].transpose((1, 0, 2)), layout=_by_words(), optimized=False)
            rows.store(out_refs[0].at[pl.ds(left, columns), pl.ds(top, _WORDS)], turned)

        # The padding spreads a column over the banks.
        pl.run_scoped(turn, plgpu.SMEM((_WORDS, columns + _VECTOR, 1), jnp.uint32))

    operands = matrix.reshape(-1, _WORD * width), None if per_row is None else per_row.reshape(-1, _WORD).T, per_column
    result = jax.ShapeDtypeStruct((width, count // _WORD, 1), jnp.uint32)
    blocks = count // (_WORD * _WORDS) * (width // columns)
    (words,) = rows.run_blocks("fp8_transpose", kernel, operands, [result], blocks, barriers=True)
    return lax.bitcast_convert_type(words, E4M3).reshape(width, count)


def _by_words() -> Any:
    """Mosaic wants a contiguous axis for a thread's accesses, so a last one of length 1 stands in."""
    tiling = plgpu.Tiling(((rows.THREADS // _LANES, _LANES, 1), (32 // _LANES, _LANES, 1)))
    return plgpu.Layout.TILED(tiling, (-6,), (-3, -2), -1)

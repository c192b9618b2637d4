"""Computes rows and quantises them to FP8 in one pass. A row waits in shared memory until its scale is known."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import fp8_scales
from pallas_kernels.fp8_scales import E4M3, Formula, Scaled
from pallas_kernels.mosaic import rows

_VECTOR = 8
_AHEAD_BYTES = 400  # of a thread's registers
# What a block may have on Ada, and two blocks on each of Hopper's SMs.
_HELD_BYTES = 96 * 2**10


def obstacle(shape: tuple[int, ...], results: int, held: DTypeLike) -> str | None:
    count, width = shape
    if width * results * jnp.dtype(held).itemsize > _HELD_BYTES:
        return f"{results} rows of {width} elements do not fit a block's shared memory"
    if not 0 < count <= rows.MAX_ROWS or width < rows.THREADS or width % _VECTOR:
        return f"the kernel needs rows of {rows.THREADS} or more elements, a multiple of {_VECTOR}, not {shape}"
    return None


def quantize(
    name: str, formula: Formula, operands: Sequence[Scaled], results: int, held: DTypeLike
) -> list[tuple[jax.Array, jax.Array]]:
    """Each result of `formula`, rounded to `held` and then to E4M3, with its rows' scales."""

    def run(per_row: Any, per_column: Any) -> list[jax.Array]:
        count, width = per_row[0][0].shape
        vector = min(_VECTOR, rows.floor_power_of_two(width // rows.THREADS))
        pieces = rows.Tile(1, rows.THREADS, vector).pieces(width, per_thread=vector)
        read = [values for values, _ in per_row] + jax.tree.leaves(per_column)
        ahead = _AHEAD_BYTES // (_VECTOR * sum(array.dtype.itemsize for array in read))

        def kernel(row: jax.Array, in_refs: Any, out_refs: Sequence[Any]) -> None:
            row_scales = [None if ref is None else ref[row] for _, ref in in_refs[0]]

            def load(piece: rows.Piece) -> list[list[Any]]:
                return [
                    [piece.load(ref, row), scale, *(None if v is None else piece.load_per_column(v) for v in vectors)]
                    for (ref, _), vectors, scale in zip(*in_refs, row_scales, strict=True)
                ]

            def through(stash: Any) -> None:
                # A thread reads back only what it wrote. Parts of one size meet in each thread before threads do.
                largest: list[dict[int, jax.Array]] = [{} for _ in range(results)]
                # The compiler cannot move a load above a write to shared memory, so loads are started early by hand.
                loaded = [load(piece) for piece in pieces[:ahead]]
                for position, piece in enumerate(pieces):
                    loaded += map(load, pieces[position + ahead :][:1])
                    arguments = (fp8_scales.apply_scales(*operand) for operand in loaded[position])
                    for index, result in enumerate(formula(*arguments)):
                        piece.store(stash, index, result)
                        size = jnp.abs(result.astype(held))
                        largest[index][piece.size] = jnp.maximum(largest[index].get(piece.size, size), size)
                for index, sizes in enumerate(largest):
                    widened = (size.astype(jnp.float32) for size in sizes.values())
                    scale, inverse = fp8_scales.scale_and_inverse(rows.over_pieces(jnp.max, jnp.maximum, widened))
                    out_refs[results + index][pl.ds(row, 1)] = lax.broadcast(scale, (1,))
                    for piece in pieces:
                        piece.store(out_refs[index], row, piece.load(stash, index).astype(jnp.float32) * inverse)

            pl.run_scoped(through, plgpu.SMEM((results, width), held))

        types = [jax.ShapeDtypeStruct((count, width), E4M3)] * results
        types += [jax.ShapeDtypeStruct((count,), jnp.float32)] * results
        return rows.run_blocks(name, kernel, (per_row, per_column), types, count)

    # Every row reads the columns' scales again, and bfloat16 holds a power of two exactly.
    columns = [None if operand.columns is None else operand.columns.astype(jnp.bfloat16) for operand in operands]
    found = rows.merging_vmap(run)(
        [(operand.values, operand.rows) for operand in operands],
        [(scales, operand.bias) for scales, operand in zip(columns, operands, strict=True)],
    )
    return list(zip(found[:results], found[results:], strict=True))

"""RMSNorm of each head and then its rotation, one pass in each direction.

Arrays are `[batch, sequence, heads, head_dim]`, and tables `[1 or batch, sequence, rotary_dim]`. As in RoPE's kernel, a
block loads the angles of a few positions once for a group of heads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.mosaic import rows
from pallas_kernels.mosaic.rows.norm import NormSteps
from pallas_kernels.mosaic.rows.rope import turned

# Each thread holds this many features of a head: one access to each half.
_FEATURES = 16
_HEAD_DIMS = 64, 128, 256, 512
# How many heads share a block's angles. The backward pass is faster with the registers that a second would take.
_FORWARD_HEADS, _BACKWARD_HEADS = 2, 1
# A block sums this many tiles into its share of the weight's gradient.
_TILES_PER_SHARE = 8


def serves(shape: tuple[int, ...], rotary_dim: int) -> bool:
    """Whether a head's threads share its halves evenly, and the positions fill a tile."""
    _, length, _, head_dim = shape
    if head_dim not in _HEAD_DIMS or not rotary_dim or not 0 < math.prod(shape[:-1]) <= rows.MAX_ROWS:
        return False
    threads = head_dim // _FEATURES
    return rotary_dim % (2 * threads) == 0 and length * threads >= rows.THREADS


def forward(x: jax.Array, weight: jax.Array | None, cos: jax.Array, sin: jax.Array, **options: Any) -> jax.Array:
    norm, pieces = NormSteps(x.shape[-1], x.dtype, **options), _pieces(x, cos, x.dtype)
    grid = _HeadBlocks(x, pieces[0].tile, _FORWARD_HEADS, tiles_per_block=1)

    def kernel(block: jax.Array, in_refs: Any, out_refs: Sequence[Any]) -> None:
        x_ref, weight_ref, table_refs = in_refs
        positions, heads_of, angles_at = grid.place(block, table_refs, pieces[0])

        def one_tile(row: jax.Array) -> None:
            # Every load comes before the first store, which the compiler would not move it past.
            loaded, angles = [_load(pieces, ref, row) for ref in heads_of(x_ref)], angles_at(row)
            normed = [list(map(norm.rounded, norm.normalized(pieces, head, weight_ref))) for head in loaded]
            for ref, (first, second, *passing) in zip(heads_of(out_refs[0]), normed, strict=True):
                for piece, values in zip(pieces, (*turned(first, second, *angles), *passing), strict=True):
                    piece.store(ref, row, values)

        grid.walk.each(positions, one_tile)

    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return rows.run_blocks("rms_norm_rope", kernel, (x, weight, (cos, sin)), [result], grid.blocks)[0]


def backward(
    x: jax.Array,
    weight: jax.Array | None,
    cos: jax.Array,
    sin: jax.Array,
    dy: jax.Array,
    *,
    want_dweight: bool,
    **options: Any,
) -> tuple[jax.Array, jax.Array | None]:
    """dx, and if it is wanted, the float32 dweight. The blocks' shares of that are added in a fixed order."""
    # Mosaic GPU sums across warps only in vectors of one access.
    norm, pieces = NormSteps(x.shape[-1], x.dtype, **options), _pieces(x, cos, jnp.float32)
    grid = _HeadBlocks(x, pieces[0].tile, _BACKWARD_HEADS, _TILES_PER_SHARE if want_dweight else 1)

    def kernel(block: jax.Array, in_refs: Any, out_refs: Sequence[Any]) -> None:
        x_ref, dy_ref, weight_ref, table_refs = in_refs
        positions, heads_of, angles_at = grid.place(block, table_refs, pieces[0])

        def gradients(inputs: list[jax.Array], d_normed: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            """One head's dx, and its terms of dweight."""
            scales = [norm.scale(piece, weight_ref) for piece in pieces]
            scaled = [d if scale is None else d * scale for d, scale in zip(d_normed, scales, strict=True)]
            each = list(zip(pieces, inputs, scaled, strict=True))
            factor = norm.factor(piece.row_sums(values * values) for piece, values, _ in each)
            along = norm.along((piece.row_sums(d * values) for piece, values, d in each), factor)
            normed = [values * piece.spread(factor) for piece, values, _ in each]
            dx = [norm.input_gradient(p, d, n, factor, along) for (p, _, d), n in zip(each, normed, strict=True)]
            return dx, [d * norm.as_weighted(n) for d, n in zip(d_normed, normed, strict=True)]

        def one_tile(step: rows.Index, shares: list[jax.Array]) -> list[jax.Array]:
            row = grid.walk.first_row(positions, step)
            loaded = [[_load(pieces, ref, row) for ref in heads_of(whole)] for whole in (x_ref, dy_ref)]
            c, s = angles_at(row)
            for ref, inputs, (first, second, *passing) in zip(heads_of(out_refs[0]), *loaded, strict=True):
                dx, terms = gradients(inputs, [*turned(first, second, c, -s), *passing])
                for piece, values in zip(pieces, dx, strict=True):
                    piece.store(ref, row, values)
                shares = [
                    share + grid.walk.without_overlap(piece, term, positions, step)
                    for piece, share, term in zip(pieces, shares, terms, strict=False)
                ]
            return shares

        shares = grid.walk.fold(positions, one_tile, [piece.zeros() for piece in pieces if want_dweight])
        for piece, share in zip(pieces, shares, strict=False):
            rows.store(out_refs[1].at[block, pl.ds(piece.start, piece.size)], share.sum(axis=0))

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    types += [jax.ShapeDtypeStruct((grid.blocks, x.shape[-1]), jnp.float32)] * want_dweight
    dx, *shares = rows.run_blocks("rms_norm_rope_backward", kernel, (x, dy, weight, (cos, sin)), types, grid.blocks)
    return dx, shares[0].sum(axis=0) if want_dweight else None


class _HeadBlocks:
    """Blocks follow the order of memory: across the groups of heads, then along a sequence."""

    def __init__(self, x: jax.Array, tile: rows.RowTile, most_heads: int, tiles_per_block: int) -> None:
        batch, length, heads, _ = x.shape
        self._group_size = rows.largest_divisor(heads, most_heads)
        self._groups = heads // self._group_size
        self.walk = rows.Walk.over(length, tile, pl.cdiv(length // tile.rows, tiles_per_block))
        self.blocks = batch * self.walk.blocks * self._groups

    def place(
        self, block: jax.Array, table_refs: Sequence[Any], half: rows.Piece
    ) -> tuple[jax.Array, Callable[[Any], list[Any]], Callable[[jax.Array], list[jax.Array]]]:
        """The block's number in `walk`, its heads of an array, and the cosines and sines of its tile at a row."""
        group, rest = lax.rem(block, self._groups), lax.div(block, self._groups)
        positions, sequence = lax.rem(rest, self.walk.blocks), lax.div(rest, self.walk.blocks)
        tables = [ref.at[sequence if ref.shape[0] > 1 else 0] for ref in table_refs]
        return (
            positions,
            lambda ref: [ref.at[sequence, :, group * self._group_size + i] for i in range(self._group_size)],
            lambda row: [half.load(ref, row).astype(jnp.float32) for ref in tables],
        )


def _pieces(x: jax.Array, cos: jax.Array, widest: DTypeLike) -> list[rows.Piece]:
    """The two halves that rotate, and any features that pass through."""
    head_dim, half = x.shape[-1], cos.shape[-1] // 2
    threads = head_dim // _FEATURES

    def piece(start: int, size: int) -> rows.Piece:
        vector = rows.vector_length(widest, start, size // threads)
        return rows.Piece(rows.RowTile(rows.THREADS // threads, threads, vector), start, size)

    spans = (0, half), (half, half), (2 * half, head_dim - 2 * half)
    return [piece(start, size) for start, size in spans if size]


def _load(pieces: Sequence[rows.Piece], ref: Any, row: jax.Array) -> list[jax.Array]:
    return [piece.load(ref, row).astype(jnp.float32) for piece in pieces]

"""RMSNorm over the rows of a matrix, one pass in each direction."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import activations, device, fp8_scales
from pallas_kernels.activations import Activation
from pallas_kernels.mosaic import rows

MAX_WIDTH = 16384
# Two blocks fit an SM however many registers they use. In two whole waves, a block that has to wait for a collective's
# SM is half as long.
_BLOCKS_PER_SM = 4
# With a gate, more and shorter blocks are faster. Each sums this many rows into a row of its share.
_GATED_ROWS_PER_SHARE = 32

# How many bytes of the inputs one thread's 255 registers take in the backward pass: of a row that stays there between
# its sums and its gradient, of a tile when the next one is loaded meanwhile, and of each piece of a longer row.
_HELD_BYTES = 256
_PREFETCH_BYTES = 192
_PIECE_BYTES = 64
# A thread that sums more columns of the weight's gradient than this has no room to prefetch.
_PREFETCH_COLUMNS = 32

# A row that one warp can hold needs no barrier for its sums.
_WIDEST_FOR_A_WARP = 1024


class NormSteps(NamedTuple):
    """The norm's steps on the float32 pieces of a tile, whose rows are `width` elements of `dtype`."""

    width: int
    dtype: DTypeLike
    eps: float
    offset: float
    casting_mode: str

    def normalized(
        self, pieces: Sequence[rows.Piece], inputs: Sequence[jax.Array], weight_ref: Any
    ) -> Iterator[jax.Array]:
        pairs = list(zip(pieces, inputs, strict=True))
        factor = self.factor(piece.row_sums(values * values) for piece, values in pairs)
        factor = self.rounded(factor) if self.casting_mode == "none" else factor
        for piece, values in pairs:
            normed = values * piece.spread(factor)
            if (scale := self.scale(piece, weight_ref)) is not None:
                normed = self.as_weighted(normed) * (self.rounded(scale) if self.casting_mode == "none" else scale)
            yield normed

    def factor(self, squares: Iterable[jax.Array]) -> jax.Array:
        return lax.rsqrt(rows.total(squares) * (1 / self.width) + self.eps)

    def scale(self, piece: rows.Piece, weight_ref: Any) -> jax.Array | None:
        if weight_ref is None:
            return None
        weight = piece.load_per_column(weight_ref)
        return weight + self.offset if self.offset else weight

    def as_weighted(self, normed: jax.Array) -> jax.Array:
        """What the weight multiplies."""
        return normed if self.casting_mode == "gemma" else self.rounded(normed)

    def along(self, dots: Iterable[jax.Array], factor: jax.Array) -> jax.Array:
        """The part of the scaled cotangent that points along the normalised row, from its dot products with x."""
        return rows.total(dots) * factor * (1 / self.width)

    def input_gradient(
        self, piece: rows.Piece, scaled: jax.Array, normed: jax.Array, factor: jax.Array, along: jax.Array
    ) -> jax.Array:
        return piece.spread(factor) * (scaled - normed * piece.spread(along))

    def rounded(self, values: jax.Array) -> jax.Array:
        return values.astype(self.dtype).astype(jnp.float32)


def obstacle(shape: tuple[int, ...]) -> str | None:
    row_count, width = math.prod(shape[:-1]), shape[-1]
    if width > MAX_WIDTH:
        return f"a row of {width} elements does not fit a block's registers, which hold {MAX_WIDTH}"
    if row_count > rows.MAX_ROWS:
        return f"{row_count} rows are more than the kernel's {rows.MAX_ROWS}"
    return None


def _tile(x: jax.Array, per_thread: int) -> rows.RowTile:
    count, width = x.shape
    threads = rows.THREADS if width > _WIDEST_FOR_A_WARP else 32
    return rows.RowTile.fitting(
        count, width, rows.vector_length(x.dtype, width), threads=threads, per_thread=per_thread
    )


def forward(
    matrices: Sequence[jax.Array],
    weight: jax.Array | None,
    *,
    eps: float,
    offset: float,
    casting_mode: str,
    activation: Activation | None = None,
    quantize: bool = False,
) -> list[jax.Array]:
    """[normed] from [x], or [normed, sum] from [x, residual]. With an `activation`, [gated] from [x, gate].

    With `quantize`, the first result is E4M3 and its scales come last.
    """
    x = matrices[0]
    count, width = x.shape
    norm = NormSteps(width, x.dtype, eps, offset, casting_mode)
    addends = 1 if activation else len(matrices)
    tile = _tile(x, per_thread=128 // (len(matrices) * x.dtype.itemsize) if width > _WIDEST_FOR_A_WARP else 16)
    pieces = tile.pieces(width)
    matrices = [rows.padded(matrix, tile.rows) for matrix in matrices]
    walk = rows.Walk.over(len(matrices[0]), tile)

    def kernel(block: jax.Array, in_refs: Any, out_refs: Sequence[Any]) -> None:
        matrix_refs, weight_ref = in_refs

        def one_tile(row: jax.Array) -> None:
            inputs = [rows.total(p.load(ref, row).astype(jnp.float32) for ref in matrix_refs[:addends]) for p in pieces]
            gates = [piece.load(matrix_refs[-1], row) for piece in pieces if activation]
            if addends > 1:
                inputs = [norm.rounded(values) for values in inputs]
                for piece, values in zip(pieces, inputs, strict=True):
                    piece.store(out_refs[1], row, values)
            results: Iterable[jax.Array] = norm.normalized(pieces, inputs, weight_ref)
            if activation:
                pairs = zip(gates, results, strict=True)
                results = (activations.gated(activation, gate.astype(jnp.float32), normed) for gate, normed in pairs)
            if quantize:
                results = [norm.rounded(normed) for normed in results]
                largest = functools.reduce(jnp.maximum, (jnp.abs(normed).max(axis=1) for normed in results))
                scale, inverse = fp8_scales.scale_and_inverse(largest)
                place = out_refs[-1].at[pl.ds(row, tile.rows)]
                if tile.rows == 1:
                    rows.store_scalar(place, scale.max(axis=0))
                else:
                    rows.store(place, scale)
                results = [normed * piece.spread(inverse) for piece, normed in zip(pieces, results, strict=True)]
            for piece, normed in zip(pieces, results, strict=True):
                piece.store(out_refs[0], row, normed)

        walk.each(block, one_tile)

    types = [jax.ShapeDtypeStruct(matrices[0].shape, x.dtype)] * addends
    if quantize:
        types = [types[0].update(dtype=fp8_scales.E4M3), *types[1:], jax.ShapeDtypeStruct(matrices[0].shape[:1], "f4")]
    results = rows.run_blocks(_name(activation), kernel, (matrices, weight), types, walk.blocks)
    return [result[:count] for result in results]


def backward(
    matrices: Sequence[jax.Array],
    weight: jax.Array | None,
    *,
    dx_dtype: DTypeLike | None,
    dgate_dtype: DTypeLike | None,
    want_dweight: bool,
    eps: float,
    offset: float,
    casting_mode: str,
    activation: Activation | None = None,
) -> tuple[jax.Array | None, jax.Array | None, jax.Array | None]:
    """(dx + dsum, dgate, float32 dweight), each None unless asked for.

    `matrices` is [x, dy] or [x, dy, dsum], or with an `activation`, [x, dy, gate].

    Each block keeps its share of dweight in registers, and the shares are added in a fixed order: no atomics.
    """
    x = matrices[0]
    count, width = x.shape
    norm = NormSteps(width, x.dtype, eps, offset, casting_mode)
    bytes_per_element = len(matrices) * x.dtype.itemsize
    tile = _tile(x, per_thread=_PREFETCH_BYTES // bytes_per_element)
    columns = pl.cdiv(width, tile.threads)
    held = columns * bytes_per_element <= _HELD_BYTES
    prefetch = want_dweight and columns <= min(_PREFETCH_COLUMNS, _PREFETCH_BYTES // bytes_per_element)
    pieces = tile.pieces(width, per_thread=None if held else _PIECE_BYTES // x.dtype.itemsize)

    # At `eps=0`, a row of zeros in x would add NaN to the weight's gradient.
    matrices = [rows.padded(x, tile.rows, fill=1), *(rows.padded(matrix, tile.rows) for matrix in matrices[1:])]
    share_rows = rows.THREADS // tile.threads
    waves = _BLOCKS_PER_SM * device.target_gpu().sm_count
    blocks = max(waves, count // (_GATED_ROWS_PER_SHARE * share_rows)) if activation else waves
    most_blocks = min(blocks, rows.MAX_PARTIAL_BYTES // (4 * share_rows * width)) if want_dweight else rows.MAX_ROWS
    # The kernel before this one finished with the last rows, so those are still in cache.
    walk = rows.Walk.over(len(matrices[0]), tile, most_blocks, upwards=True)

    def kernel(block: jax.Array, in_refs: Any, out_refs: Sequence[Any]) -> None:
        matrix_refs, weight_ref = in_refs

        def load(step: rows.Index, piece: rows.Piece) -> list[jax.Array]:
            return [piece.load(ref, walk.first_row(block, step)) for ref in matrix_refs]

        def load_tile(step: rows.Index) -> list[list[jax.Array]]:
            return [load(step, piece) for piece in pieces]

        def widened(piece: rows.Piece, loaded: Sequence[jax.Array]) -> list[jax.Array]:
            """[x, the norm's dy, that times the weight], then dsum, or dgate over the normalised x, if there is one."""
            values, dy, *third = (a.astype(jnp.float32) for a in loaded)
            scale = norm.scale(piece, weight_ref)
            if activation:
                third[0], dy, _ = activations.gated_gradients(activation, third[0], 1.0 if scale is None else scale, dy)
            return [values, dy, dy if scale is None else dy * scale, *third]

        def one_tile(step: rows.Index, carry: Any) -> Any:
            shares, loaded = carry
            upcoming = load_tile(step + 1) if prefetch else None
            if held and not prefetch:
                loaded = load_tile(step)
            kept, squares, dots = [], [], []
            for index, piece in enumerate(pieces):
                kept.append(widened(piece, loaded[index] if held else load(step, piece)))
                values, _, scaled, *_ = kept[-1]
                squares.append(piece.row_sums(values * values))
                dots.append(piece.row_sums(scaled * values))
            factor = norm.factor(squares)
            along = norm.along(dots, factor)

            new_shares = []
            for index, piece in enumerate(pieces):
                values, dy, scaled, *third = kept[index] if held else widened(piece, load(step, piece))
                normed = values * piece.spread(factor)
                if dx_dtype is not None:
                    dx = norm.input_gradient(piece, scaled, normed, factor, along)
                    piece.store(
                        out_refs[0], walk.first_row(block, step), dx if activation else rows.total([dx, *third])
                    )
                if dgate_dtype is not None:
                    piece.store(out_refs[dx_dtype is not None], walk.first_row(block, step), third[0] * normed)
                if want_dweight:
                    terms = walk.without_overlap(piece, dy * norm.as_weighted(normed), block, step)
                    slabs = (terms[top : top + share_rows] for top in range(0, tile.rows, share_rows))
                    new_shares.append(rows.total([shares[index], *slabs]))
            return new_shares, upcoming

        zeros = [piece.placed(jnp.zeros((share_rows, piece.size), jnp.float32)) for piece in pieces if want_dweight]
        shares, _ = walk.fold(block, one_tile, (zeros, load_tile(0) if prefetch else None))
        for piece, share in zip(pieces, shares, strict=False):
            rows.store(out_refs[-1].at[block, :, pl.ds(piece.start, piece.size)], share)

    dtypes = dx_dtype, dgate_dtype
    types = [jax.ShapeDtypeStruct(matrices[0].shape, dtype) for dtype in dtypes if dtype is not None]
    types += [jax.ShapeDtypeStruct((walk.blocks, share_rows, width), jnp.float32)] * want_dweight
    results = iter(rows.run_blocks(f"{_name(activation)}_backward", kernel, (matrices, weight), types, walk.blocks))
    dx, dgate = (None if dtype is None else next(results)[:count] for dtype in dtypes)
    return dx, dgate, next(results).sum(axis=(0, 1)) if want_dweight else None


def _name(activation: Activation | None) -> str:
    return "gated_rms_norm" if activation else "rms_norm"

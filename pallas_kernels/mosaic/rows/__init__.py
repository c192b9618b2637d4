"""Cuts a matrix into blocks of rows for the kernels that only move bytes.

These kernels use nothing but plain loads and stores between global memory and registers, which every GPU from Ampere on
has. Such accesses cannot be masked, so a ragged edge is covered by moving the last piece back over its neighbour. The
overlap is written twice with the same values, by one block, and is left out of sums.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic.launch import launch, launch_in_place
from pallas_kernels.mosaic.tile import Index

THREADS = 128
MAX_ROWS = 2**30  # Row numbers are int32, with room to step past the end. Addresses are 64 bits wide.
MAX_PARTIAL_BYTES = 15 * 2**20  # For the blocks' shares of a weight's gradient.
_LANES = 32
_ACCESS_BYTES = 16


def vector_length(dtype: DTypeLike, *strides: int) -> int:
    """The most elements that a thread can access at once, where accesses start at multiples of `strides`."""
    return math.gcd(_ACCESS_BYTES // jnp.dtype(dtype).itemsize, *strides)


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def largest_divisor(n: int, limit: int) -> int:
    return max(d for d in range(1, limit + 1) if n % d == 0)


def total(terms: Iterable[jax.Array]) -> jax.Array:
    """`sum` without its leading zero, whose addition a compiler may not drop."""
    return functools.reduce(operator.add, terms)


def store(ref: Any, values: jax.Array) -> None:
    """Rounds `values` and writes them to global memory."""
    # From jax 0.12 on, a plain assignment is refused unless it fills whole cache lines.
    if unchecked_store := getattr(plgpu, "store", None):
        unchecked_store(ref, values.astype(ref.dtype), optimized=False)
    else:
        ref[...] = values.astype(ref.dtype)


def store_scalar(ref: Any, value: jax.Array) -> None:
    """Writes a window of one element, which `store` cannot do from a tile's layout."""
    ref[...] = lax.broadcast(value, (1,))


@dataclasses.dataclass(frozen=True)
class RowTile:
    """`rows` rows in the registers of one block. `threads` threads share a row, `vector` neighbouring elements each."""

    rows: int
    threads: int
    vector: int

    @classmethod
    def fitting(cls, rows: int, width: int, vector: int, *, threads: int, per_thread: int) -> "RowTile":
        """A tile with up to `threads` threads a row, and as many rows as keep a thread within `per_thread` elements."""
        threads = min(threads, floor_power_of_two(width // vector))
        least = THREADS // threads
        return cls(least * floor_power_of_two(min(per_thread * threads // width, rows // least)), threads, vector)

    def pieces(self, width: int, *, per_thread: int | None = None) -> list["Piece"]:
        """Covers `width` columns with pieces of at most `per_thread` elements for each thread and row."""
        sweep = self.threads * self.vector
        whole = width - width % sweep
        step = max(sweep, per_thread * self.threads // sweep * sweep if per_thread else whole)
        pieces = [Piece(self, start, min(step, whole - start)) for start in range(0, whole, step)]
        if rest := width - whole:
            vector = pl.next_power_of_2(pl.cdiv(rest, self.threads))
            size = vector * self.threads
            pieces.append(Piece(dataclasses.replace(self, vector=vector), width - size, size, overlap=size - rest))
        return pieces

    def layout(self, *, paired: bool = False) -> Any:
        """The register layout of `[rows, columns]`; if `paired`, that of `[rows, columns, 2]` with whole pairs."""
        lanes = min(self.threads, _LANES)
        tiles = (THREADS // self.threads, self.threads * self.vector), (_LANES // lanes, lanes * self.vector)
        if paired:
            tiling = plgpu.Tiling((*((*tile, 2) for tile in tiles), (2,))).canonicalize()
        else:
            tiling = plgpu.Tiling((*tiles, (self.vector,))).canonicalize()
        # Tiling splits the block into warps, then lanes, then vectors. Only the splits that are not 1 are named.
        base = tiling.tiles[0]
        sizes = tiling.tile_shape(base)[len(base) :]
        splits = tuple(axis - len(sizes) for axis, size in enumerate(sizes[:-1]) if size > 1)
        warp_splits = 2 if self.threads == 2 * _LANES else 1
        return plgpu.Layout.TILED(tiling, splits[:warp_splits], splits[warp_splits:], -1)


@dataclasses.dataclass(frozen=True)
class Piece:
    """`size` columns of a tile from `start` on. The first `overlap` of them also belong to the piece before."""

    tile: RowTile
    start: int
    size: int
    overlap: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.tile.rows, self.size

    def window(self, row: Index, column: Index = 0) -> tuple[Any, Any]:
        """Where this piece lies when the tile's corner is at `[row, column]`."""
        return pl.ds(row, self.tile.rows), pl.ds(column + self.start, self.size)

    def load(self, ref: Any, row: Index, column: Index = 0) -> jax.Array:
        return plgpu.load(ref.at[self.window(row, column)], layout=self.tile.layout(), optimized=False)

    def store(self, ref: Any, row: Index, values: jax.Array, column: Index = 0) -> None:
        store(ref.at[self.window(row, column)], values)

    def load_per_column(self, ref: Any, column: Index = 0) -> jax.Array:
        """This piece of a vector, in float32, repeated in every row."""
        window = ref.at[pl.ds(column + self.start, self.size)]
        values = plgpu.load(window, layout=self.tile.layout().reduce(0), optimized=False)
        return self.placed(lax.broadcast_in_dim(values.astype(jnp.float32), self.shape, (1,)))

    def spread(self, per_row: jax.Array) -> jax.Array:
        """A value for each row, repeated in every column."""
        return self.placed(lax.broadcast_in_dim(per_row, self.shape, (0,)))

    def placed(self, values: jax.Array) -> jax.Array:
        return plgpu.layout_cast(values, self.tile.layout())

    def zeros(self) -> jax.Array:
        return self.placed(jnp.zeros(self.shape, jnp.float32))

    def iota(self, axis: int) -> jax.Array:
        return self.placed(lax.broadcasted_iota(jnp.int32, self.shape, axis))

    def without_overlap(self, values: jax.Array, fill: float = 0.0) -> jax.Array:
        return jnp.where(self.iota(1) >= self.overlap, values, fill) if self.overlap else values

    def row_sums(self, values: jax.Array) -> jax.Array:
        return self.without_overlap(values).sum(axis=1)


@dataclasses.dataclass(frozen=True)
class Walk:
    """Deals the tiles of `rows` rows out to `blocks` blocks, in turn, from the top or `upwards` from the bottom."""

    rows: int
    tile_rows: int
    blocks: int
    upwards: bool

    @classmethod
    def over(cls, rows: int, tile: RowTile, most_blocks: int = MAX_ROWS, *, upwards: bool = False) -> "Walk":
        tiles = rows // tile.rows
        # The fewest blocks that need no more rounds, so that none idles for a whole round.
        return cls(rows, tile.rows, pl.cdiv(tiles, pl.cdiv(tiles, most_blocks)), upwards)

    @property
    def ragged(self) -> bool:
        return self.rows % self.tile_rows != 0

    def first_row(self, block: Index, step: Index) -> jax.Array:
        """Where this step's tile starts. A step past the end gives the last tile, so it is safe to prefetch."""
        last = self.rows - self.tile_rows
        distance = jnp.minimum((block + step * self.blocks) * self.tile_rows, last)
        return last - distance if self.upwards else distance

    def without_overlap(self, piece: Piece, values: jax.Array, block: Index, step: Index) -> jax.Array:
        """`values` with zeros in the rows that an earlier step has seen."""
        if not self.ragged:
            return values
        is_ragged_tile = block + step * self.blocks >= self.rows // self.tile_rows
        new_rows = jnp.where(is_ragged_tile, self.rows % self.tile_rows, self.tile_rows)
        is_new = piece.iota(0) < new_rows if self.upwards else piece.iota(0) >= self.tile_rows - new_rows
        return jnp.where(is_new, values, 0.0)

    def fold[Carry](self, block: jax.Array, body: Callable[[Index, Carry], Carry], carry: Carry) -> Carry:
        """Runs `body(step, carry)` for each tile of `block`. The owner of the last whole tile takes the ragged one."""
        rounds, last_owner = divmod(self.rows // self.tile_rows - 1, self.blocks)
        if last_owner == self.blocks - 1 and not self.ragged:
            return lax.fori_loop(0, rounds + 1, body, carry) if rounds else body(0, carry)
        steps = jnp.where(block <= last_owner, rounds + 1, rounds)
        return lax.fori_loop(0, steps + jnp.where(block == last_owner, int(self.ragged), 0), body, carry)

    def each(self, block: jax.Array, body: Callable[[jax.Array], None]) -> None:
        """Runs `body(first_row)` for each tile of `block`."""
        self.fold(block, lambda step, _: body(self.first_row(block, step)), None)


def over_pieces(within: Callable[..., jax.Array], between: Callable[..., jax.Array], pieces: Any) -> jax.Array:
    # Mosaic reduces a tiled layout one axis at a time.
    return functools.reduce(between, (within(within(values, axis=1), axis=0) for values in pieces))


def padded(array: jax.Array, least: int, axis: int = 0, fill: int = 0) -> jax.Array:
    """`array` with `fill` added where it is shorter than `least`, the size of a tile. Only tiny arrays are copied."""
    missing = max(0, least - array.shape[axis])
    widths = [(0, missing * (a == axis % array.ndim)) for a in range(array.ndim)]
    return jnp.pad(array, widths, constant_values=fill) if missing else array


def merging_vmap(fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Makes `vmap` of the row-wise `fn(per_row, shared)` one call on more rows, rather than a grid of small ones."""
    merged = jax.custom_batching.custom_vmap(fn)

    @merged.def_vmap
    def rule(size: int, batched: Sequence[Any], per_row: Any, shared: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves(batched[1])):
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
            results = jax.vmap(fn, in_axes=axes)(per_row, shared)
        else:
            stacked = jax.tree.map(lambda a, has: a if has else lax.broadcast(a, (size,)), per_row, batched[0])
            results = merged(jax.tree.map(lambda a: lax.collapse(a, 0, 2), stacked), shared)
            results = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return merged


def run_blocks(
    name: str,
    body: Callable[..., None],
    operands: Any,
    results: Sequence[jax.ShapeDtypeStruct],
    blocks: int,
    *,
    exact_math: bool = False,
    barriers: bool = False,
    scratch: dict[str, Any] | None = None,
    groups: int = 1,
) -> list[jax.Array]:
    """Runs `body(block, operand_refs, result_refs, **scratch)` in each block, on a tree of `operands`.

    The hardware's exp2 and rsqrt are good to the last bits of float32, but a body that uses tanh needs `exact_math`.
    One whose threads read what others wrote needs `barriers`. Several warpgroups differ in the axis "thread".
    """

    def kernel(operand_refs: Any, *result_refs: Any, **scratch_refs: Any) -> None:
        body(lax.axis_index("block"), operand_refs, result_refs, **scratch_refs)

    options: dict[str, Any] = _options(name, blocks, exact_math, barriers) | {"scratch_types": scratch or ()}
    options |= {"num_threads": groups, "thread_name": "thread"} if groups > 1 else {}
    return list(launch(kernel, operands, out_type=tuple(results), **options))


def run_blocks_in_place(
    name: str,
    body: Callable[[jax.Array, Any, Sequence[Any]], None],
    arrays: Sequence[jax.Array],
    blocks: int,
    *,
    operands: Any = None,
    exact_math: bool = False,
    overlaps: bool = False,
) -> list[jax.Array]:
    """`run_blocks` with `arrays` as results, and as operands if there are no others.

    A thread may overwrite only what it alone reads, or with `overlaps`, what its block has read before any write.
    """

    def kernel(operand_refs: Any, refs: Sequence[Any]) -> None:
        body(lax.axis_index("block"), refs if operand_refs is None else operand_refs, refs)

    return list(launch_in_place(kernel, operands, arrays, **_options(name, blocks, exact_math, overlaps))[0])


def _options(name: str, blocks: int, exact_math: bool, barriers: bool) -> dict[str, Any]:
    parameters = plgpu.CompilerParams(
        approx_math=not exact_math,
        unsafe_no_auto_barriers=not barriers,
        # Layouts are spelled out, so there is nothing for the default lowering to infer.
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    return {"grid": (blocks,), "grid_names": ("block",), "compiler_params": parameters, "kernel_name": name}

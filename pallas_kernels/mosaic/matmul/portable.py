"""The grouped matmuls on `mma`, for every GPU from Ampere on. The order of tiles and the epilogues are Hopper's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import device
from pallas_kernels.mosaic.matmul.operands import DEPTH, OperandFormat, Operands
from pallas_kernels.mosaic.matmul.order import DepthGroups, Groups, Place, RowGroups, TileShape, Window
from pallas_kernels.mosaic.portable import copies, fragments
from pallas_kernels.mosaic.portable.products import add_products, zeros
from pallas_kernels.mosaic.portable.stages import Stages, fetch_together, run_tasks
from pallas_kernels.mosaic.tile import GROUP_ROWS, STRIP, SWIZZLE_BYTES, Index, Ref, Tile, load_per_row, swizzled

# A warpgroup sums this many parts of 64 rows, by this many columns, which the right operands share equally.
_PARTS, TILE_COLUMNS = 2, 128


class GroupedTiling(NamedTuple):
    groups: int  # warpgroups, which share the right operands
    stages: int

    @property
    def rows(self) -> int:
        return self.groups * _PARTS * GROUP_ROWS


def tiling() -> GroupedTiling:
    """Two blocks fit an SM where they can, so that one multiplies during the other's epilogue."""
    return GroupedTiling(1, 3 if device.target_gpu().shared_bytes >= 2 * 104 * 1024 else 2)


def matmul(
    epilogue: Callable[..., None],
    lhs: jax.Array,
    rhs: Sequence[jax.Array],
    *,
    name: str,
    extra: Sequence[Operands] = (),
    inputs: Any = (),
    per_row: Any = (),
    overwrite: Any = (),
    out_type: Any = (),
    stores: DTypeLike | None = None,
    streamed: Callable[[Any, Any], Sequence[Ref]] = lambda inputs, overwritten: (),
    lhs_transposed: bool = False,
    rhs_transposed: bool = False,
    groups: Groups,
) -> tuple[Any, Any]:
    """As the main loop's `matmul`, for groups that each start a tile of `tiling().rows`."""
    form, tiles = OperandFormat(lhs.dtype, len(rhs), lhs_transposed, rhs_transposed), tiling()
    (rows, depth), columns = form.lhs_axes(*lhs.shape), form.rhs_axes(*rhs[0].shape[-2:])[1]
    shape, stored = TileShape(tiles.rows, TILE_COLUMNS // len(rhs), paired=False), jnp.dtype(stores or lhs.dtype)
    tasks = pl.cdiv(rows, shape.rows) * pl.cdiv(columns, shape.columns) * (len(groups.sizes) if lhs_transposed else 1)

    def body(number: Index, read: Any, overwritten: Any, outputs: Any, slots: Operands, staging: Ref) -> None:
        operands, input_refs, row_refs, group_refs = read
        order = (DepthGroups if lhs_transposed else RowGroups)(Window(rows, columns, depth), shape, group_refs)

        @pl.when(number < order.count)
        def _() -> None:
            block = _GroupedBlock(form, tiles, order.place(number), slots)
            sums = block.multiply(operands)
            for top, results in zip(block.tops, sums, strict=True):
                entries = jax.tree.map(lambda ref, top=top: load_per_row(ref.at[pl.ds(top, GROUP_ROWS)]), row_refs)
                strips = block.stream(streamed(input_refs, overwritten), top)
                place, buffer = block.place, staging.at[block.group]
                tile = _StagedTile(top, place.column_tile, place.group, entries, results, strips, buffer)
                epilogue(tile, input_refs, overwritten, outputs)

    slots = Operands(
        swizzled((tiles.groups, tiles.stages * _PARTS, GROUP_ROWS, DEPTH), lhs.dtype),
        [swizzled((tiles.stages, *form.rhs_axes(DEPTH, shape.columns)), lhs.dtype)] * len(rhs),
    )
    return run_tasks(
        body,
        ((Operands(lhs, tuple(rhs)), *extra), inputs, per_row, groups),
        overwrite,
        name=name,
        tasks=tasks,
        flops=2 * rows * columns * (depth + sum(map(form.steps_of, extra)) * DEPTH) * len(rhs),
        groups=tiles.groups,
        out_type=out_type,
        scratch=[slots, swizzled((tiles.groups, GROUP_ROWS, SWIZZLE_BYTES // stored.itemsize), stored)],
    )


class _GroupedBlock:
    """One warpgroup's share of a tile. It has the left operand's slots to itself."""

    def __init__(self, form: OperandFormat, tiles: GroupedTiling, place: Place, slots: Operands) -> None:
        self._form, self._tiles, self.place = form, tiles, place
        self.group = lax.axis_index("group") if tiles.groups > 1 else 0
        self._lefts, self._rights = slots.lhs.at[self.group], slots.rhs
        self.tops = [place.top + (self.group * _PARTS + part) * GROUP_ROWS for part in range(_PARTS)]
        self._columns = TILE_COLUMNS // form.rhs_count

    def multiply(self, terms: Sequence[Operands]) -> list[tuple[jax.Array, ...]]:
        """Each part's results. `terms` continue each other along the depth."""
        form, own_depth = self._form, self.place.depth
        counts = [form.steps(own_depth[1])] if own_depth else list(map(form.steps_of, terms))

        def fetch(step: Index, stage: Index) -> None:
            for operands, count in zip(terms, counts, strict=True):
                start = step * DEPTH + (own_depth[0] if own_depth else 0)
                is_its_turn = len(terms) == 1 or (step >= 0) & (step < count)
                pl.when(is_its_turn)(functools.partial(self._fetch, operands, start, stage))
                step -= count

        def compute(_: Index, stage: Index, sums: list[list[jax.Array]]) -> list[list[jax.Array]]:
            slots = (self._lefts.at[stage * _PARTS + part] for part in range(_PARTS))
            lefts = [fragments.load(slot, is_left=True, transposed=form.lhs_transposed) for slot in slots]
            return [
                add_products(parts, lefts, right.at[stage], transposed=form.rhs_transposed)
                for parts, right in zip(sums, self._rights, strict=True)
            ]

        stages = Stages(self._tiles.stages, sum(counts), fetch)
        stages.start()
        return list(zip(*stages.run(compute, [zeros(_PARTS, self._columns)] * form.rhs_count), strict=True))

    def stream(self, matrices: Sequence[Ref], top: Index) -> Callable[[int], list[jax.Array]]:
        """Copies these rows of the tile into the slots that `multiply` is done with. Returns what reads a strip."""
        count = len(matrices)
        if count:
            copies.wait(0)
            for index in range(count * self._columns // STRIP):
                left = self.place.column_tile * self._columns + index // count * STRIP
                copies.fetch(matrices[index % count], top, left, self._lefts.at[index])
            copies.commit()
            copies.wait(0)
        load = functools.partial(plgpu.load, layout=plgpu.Layout.WGMMA)
        return lambda strip: [load(self._lefts.at[strip * count + index]) for index in range(count)]

    def _fetch(self, operands: Operands, start: Index, stage: Index) -> None:
        for part, top in enumerate(self.tops):
            copies.fetch(operands.lhs, *self._form.lhs_axes(top, start), self._lefts.at[stage * _PARTS + part])
        corner = self._form.rhs_axes(start, self.place.column_tile * self._columns)
        for stored, slots in zip(operands.rhs, self._rights, strict=True):
            matrix = stored.at[self.place.group] if len(stored.shape) == 3 else stored
            fetch_together(matrix, corner[0], corner[1], slots.at[stage], self._tiles.groups)


class _StagedTile(Tile):
    def _copy_out(self, ref: Ref, top: Index, left: Index, values: jax.Array, reduction: Any) -> None:
        assert reduction is None, "no grouped matmul adds to its output"
        self._staging[...] = values.astype(ref.dtype)
        copies.store(self._staging, ref, top, left)

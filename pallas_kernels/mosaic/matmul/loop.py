"""The two roles inside the kernel.

In each block one warpgroup copies operand tiles into a ring in shared memory, and two others multiply 64 rows each by
256 columns. Two blocks form a cluster and share every copy of the right operand. The ring runs on across output tiles,
so the next tile's operands arrive during the epilogue.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.matmul.operands import HALF_COLUMNS, OperandFormat, Operands, SumScales
from pallas_kernels.mosaic.matmul.order import Place, TileOrder, Window
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.scheduler import PAIR, TileQueue
from pallas_kernels.mosaic.tile import (
    GROUP_ROWS,
    STRIP,
    Index,
    Ref,
    Tile,
    load_per_column,
    load_per_row,
    staging_buffers,
)

COPIER = 2  # the warpgroup that copies
_STAGES = 4  # slots in the ring, which fill shared memory
# Steps that the first warpgroup runs ahead of the second, so that each has the tensor cores in the other's epilogue.
_LEAD = 3
# Promoted sums leave gaps that only the other warpgroup can fill, so a longer lead costs more than it hides.
_PROMOTED_LEAD = 1


def scratch(form: OperandFormat, scales: SumScales | None, stores: jnp.dtype) -> tuple[Ring, Any, Any]:
    """The last fields of `MainLoop`."""
    ring = Ring.scratch(form.slots(_STAGES), copies=2 + form.rhs_count, readers=2, cluster_axis=PAIR)
    if scales:
        ring = ring._replace(slots=plgpu.RefUnion(ring.slots, form.in_dtype_of(scales).slots(_STAGES)))
    return ring, staging_buffers(stores), plgpu.Barrier()


@dataclasses.dataclass
class MainLoop:
    """Both roles count ring positions in the same way, which keeps them in step."""

    form: OperandFormat
    scales: SumScales | None
    steps: Index  # of each tile, or None if each has its own; the last `extra_steps` are on the extra operands
    extra_steps: int
    order: TileOrder
    queue: TileQueue
    ring: Ring
    staging: Ref
    ahead: Ref

    def copy(self, main: Operands, extra: Sequence[Operands], window: Window, streams: Sequence[Ref]) -> None:
        plgpu.set_max_registers(40, action="decrease")
        form, ring = self.form, self.ring

        def copy_rows(source: Ref, top: Index, across: Any, position: Index, axes: Any = lambda *same: same) -> Ref:
            filled, slot = ring.claim(position), self._slot(position, source.dtype)
            for group in range(2):
                piece = source.at[axes(pl.ds(top + group * GROUP_ROWS, GROUP_ROWS), across)]
                plgpu.copy_gmem_to_smem(piece, slot.lhs.at[group], filled)
            return filled

        def copy_tile(place: Place, position: Index) -> Index:
            top, left, all_steps = place.top, place.column_tile * form.tile_columns, self._steps(place)
            columns = _aligned(window.column_offset + left, form.tile_columns)

            def copy_step(operands: Operands, first: Index, depth_offset: Index, step: Index) -> None:
                size = form._replace(dtype=operands.lhs.dtype).depth
                start = step * size if place.depth is None else place.depth[0] + step * size
                filled = copy_rows(operands.lhs, top, _aligned(start, size), first + step, form.lhs_axes)
                depth, slots = _aligned(depth_offset + start, size), self._slot(first + step, operands.lhs.dtype).rhs
                for index, stored in enumerate(operands.rhs):
                    operand = stored.at[place.group] if len(stored.shape) == 3 else stored
                    piece = operand.at[form.rhs_axes(depth, columns)]
                    plgpu.copy_gmem_to_smem(piece, slots.at[index], filled, collective_axes=PAIR)

            steps = all_steps - self.extra_steps
            pl.loop(0, steps)(functools.partial(copy_step, main, position, window.depth_offset))
            for operands in extra:
                pl.loop(0, form.steps_of(operands))(functools.partial(copy_step, operands, position + steps, 0))
                steps += form.steps_of(operands)

            def stream_strip(strip: Index, position: Index) -> Index:
                for index, source in enumerate(streams):
                    filled = copy_rows(source, top, _aligned(left + strip * STRIP, STRIP), position + index)
                    for _ in main.rhs:
                        plgpu.barrier_arrive(filled)
                return position + len(streams)

            end = position + all_steps
            return lax.fori_loop(0, form.tile_columns // STRIP, stream_strip, end) if streams else end

        ring.close(self._for_each_tile(copy_tile, draws=True))

    def multiply(self, epilogue: Callable[[Tile], None], row_refs: Any, stream_count: int) -> None:
        plgpu.set_max_registers(232, action="increase")
        form, ring, group = self.form, self.ring, lax.axis_index("group")

        def read_streamed(position: Index) -> jax.Array:
            ring.wait(position)
            strip = plgpu.load(self._slot(position, self._true_dtype).lhs.at[group], layout=plgpu.Layout.WGMMA)
            plgpu.commit_smem()  # orders these reads before the copy that refills the slot
            ring.release(position)
            return strip

        def multiply_tile(place: Place, position: Index) -> Index:
            top, steps = place.top + group * GROUP_ROWS, self._steps(place)
            per_row = jax.tree.map(lambda ref: load_per_row(ref.at[pl.ds(top, GROUP_ROWS)]), row_refs)
            if self._has_lead:
                pl.when(group == 1)(lambda: plgpu.barrier_wait(self.ahead))
            if self.scales:
                results = self._scaled_sums(self.scales, top, place.column_tile * form.tile_columns, position)
                if self.extra_steps:
                    results = self._sums(position + steps - self.extra_steps, self.extra_steps, results)
            else:
                results = self._sums(position, steps)
            position += steps

            def streamed(strip: int) -> list[jax.Array]:
                return [read_streamed(position + strip * stream_count + index) for index in range(stream_count)]

            epilogue(Tile(top, place.column_tile, place.group, per_row, results, streamed, self.staging.at[group]))
            return position + stream_count * (form.tile_columns // STRIP)

        self._for_each_tile(multiply_tile, draws=False)
        plgpu.wait_smem_to_gmem(0)

    def _sums(self, position: Index, steps: Index, so_far: Sequence[jax.Array] = ()) -> list[jax.Array]:
        form, ring, group = self.form, self.ring, lax.axis_index("group")

        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            for accumulator, values in zip(accumulators, so_far, strict=False):
                accumulator[...] = values

            @pl.loop(0, steps)
            def _(step: Index) -> None:
                ring.wait(position + step)
                slot = self._slot(position + step, self._true_dtype)
                form.multiply(accumulators, slot.lhs.at[group], slot.rhs)
                if not self.scales:
                    self._let_the_second_start(group, step, _LEAD)
                plgpu.wgmma_wait(len(accumulators))
                pl.when(step > 0)(lambda: ring.release(position + step - 1))

            results = [accumulator[...] for accumulator in accumulators]
            ring.release(position + steps - 1)
            return results

        return pl.run_scoped(accumulate, *[plgpu.ACC((GROUP_ROWS, form.tile_columns), jnp.float32)] * form.rhs_count)

    def _scaled_sums(self, scales: SumScales, top: Index, left: Index, position: Index) -> list[jax.Array]:
        """While one warpgroup adds a step's FP8 sums to its float32 ones, the other has the tensor cores."""
        form, ring, group = self.form, self.ring, lax.axis_index("group")
        rows, shape = load_per_row(scales.rows.at[pl.ds(top, GROUP_ROWS)]), (GROUP_ROWS, HALF_COLUMNS)

        def add_step(step: Index, halves: list[jax.Array]) -> list[jax.Array]:
            ring.wait(position + step)
            slot = self._slot(position + step, form.dtype)
            first = form.half_product(0, slot.lhs.at[group], slot.rhs)
            self._let_the_second_start(group, step, _PROMOTED_LEAD)
            first += halves[0]
            second = form.half_product(1, slot.lhs.at[group], slot.rhs)
            ring.release(position + step)
            return [first, halves[1] + second]

        zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)
        halves = lax.fori_loop(0, self.steps - self.extra_steps, add_step, [zeros, zeros])
        for half in range(2):
            halves[half] *= load_per_column(scales.columns, left + half * HALF_COLUMNS, HALF_COLUMNS)
            halves[half] *= lax.broadcast_in_dim(rows, shape, (0,))
        return [jnp.concatenate(halves, axis=1)]

    def _let_the_second_start(self, group: Index, step: Index, lead: int) -> None:
        if self._has_lead:
            pl.when((group == 0) & (step == lead - 1))(lambda: plgpu.barrier_arrive(self.ahead))

    @property
    def _has_lead(self) -> bool:
        """In a short tile the leader could lap the `ahead` barrier."""
        return isinstance(self.steps, int) and self.steps > _STAGES

    @property
    def _true_dtype(self) -> jnp.dtype:
        return self.form.in_dtype_of(self.scales).dtype

    def _slot(self, position: Index, dtype: jnp.dtype) -> Operands:
        slots = self.ring.slots[dtype == self.scales.dtype] if self.scales else self.ring.slots
        return self.ring._replace(slots=slots).at(position)

    def _steps(self, place: Place) -> Index:
        return self.steps if place.depth is None else self.form.steps(place.depth[1])

    def _for_each_tile(self, visit: Callable[[Place, Index], Index], *, draws: bool) -> Index:
        """Calls `visit(place, ring position) -> next position` on this block's tiles."""

        def one_tile(_: Index, tile: Index, position: Index) -> Index:
            return visit(self.order.place(tile), position)

        return self.queue.for_each(self.order.count, one_tile, jnp.int32(0), draws=draws)[1]


def _aligned(start: Index, size: int) -> Any:
    return pl.ds(pl.multiple_of(start, STRIP), size)

"""What a kernel's arithmetic sees of the pipeline."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.attention import masks
from pallas_kernels.mosaic.attention.block import ThreadBlock, down_rows, entries_of, rows_of
from pallas_kernels.mosaic.attention.schedule import Task
from pallas_kernels.mosaic.tile import GROUP_ROWS, Index, Ref, load_per_row, unforeseen_zero


class Work:
    """One warpgroup's share of one task. Steps count from 0, and there is at least one."""

    def __init__(self, block: ThreadBlock, task: Task, place: Index, position: Index, own_ids: Ref | None) -> None:
        self._block, self._task, self._place, self._position = block, task, place, position
        self.group, self.steps = lax.axis_index("group"), block.schedule.steps(task)
        self.head, self._top = block.schedule.part(task, self.group)
        self._ids = None if own_ids is None else self.read_per_row(own_ids)

    def wait_for_own(self) -> None:
        self._block.own_ring.wait(self._place)

    def own(self, step: Index) -> list[Ref]:
        """This warpgroup's own operands."""
        return self._block.own_ring.at(self._place + unforeseen_zero(self._position + step))

    def partner(self, ring: int, step: Index) -> Ref:
        """Waits for a step's block of one partner matrix."""
        self._block.rings[ring].wait(self._position + step)
        return self.arrived(ring, step)

    def arrived(self, ring: int, step: Index) -> Ref:
        """A block that `partner` has waited for."""
        return self._block.rings[ring].at(self._position + step).matrix

    def read_once(self) -> jax.Array:
        """These rows of the matrix that is needed only once. They come before step 0, a ring for each warpgroup."""
        width = self._block.schedule.problem.value_width
        slots = [self.partner(ring, -1).at[:GROUP_ROWS, :width] for ring in range(2)]
        load = functools.partial(plgpu.load, layout=plgpu.Layout.WGMMA)
        rows = lax.cond(self.group == 0, lambda: load(slots[0]), lambda: load(slots[1]))
        plgpu.commit_smem()  # orders these reads before the copies that refill the slots
        for ring in range(2):
            self.release(ring, -1)
        return rows

    def per_partner(self, ring: int, step: Index, key: str) -> jax.Array:
        """A vector that came with that block, repeated down the rows."""
        return down_rows(self._block.rings[ring].at(self._position + step).vectors[key])

    def release(self, ring: int, step: Index) -> None:
        self._block.rings[ring].release(self._position + step)

    def per_row(self, vector: Ref) -> Ref:
        return entries_of(vector, self._task.batch, self.head, self._top, GROUP_ROWS)

    def read_per_row(self, vector: Ref) -> jax.Array:
        return load_per_row(self.per_row(vector))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Encloses the starts of a step's matmuls."""
        tiling, turns = self._block.tiling, self._block.turns
        if tiling.take_turns:
            plgpu.barrier_wait(turns.at[self.group])
        yield
        if tiling.take_turns:
            plgpu.barrier_arrive(turns.at[lax.rem(self.group + 1, tiling.groups)])

    def masked(self, scores: jax.Array, step: Index) -> jax.Array:
        """`scores` with -inf for the invisible pairs. Only a block on a boundary pays for that."""
        schedule = self._block.schedule
        _, block = schedule.partner(self._task, step)
        ids = self._ids, lambda: self.per_partner(0, step, "ids")
        mask = functools.partial(masks.masked, schedule, scores, self._top, block, *ids)
        return lax.cond(masks.is_on_boundary(self._task, block), mask, lambda: scores)

    def sum_over_steps(self, one_step: Callable[..., None], *, sums: Sequence[int], dots: int) -> list[jax.Array]:
        """Calls `one_step(step, *sums, *dots)` with accumulators of these widths, and so many that start anew."""
        schedule = self._block.schedule

        def accumulate(*totals: Ref) -> list[jax.Array]:
            fresh = [plgpu.ACC((GROUP_ROWS, schedule.block), jnp.float32)] * dots
            pl.loop(0, self.steps)(lambda step: pl.run_scoped(functools.partial(one_step, step, *totals), *fresh))
            return [total[...] for total in totals]

        return pl.run_scoped(accumulate, *(plgpu.ACC((GROUP_ROWS, width), jnp.float32) for width in sums))

    def finish(self, *results: tuple[Ref, jax.Array]) -> None:
        """Writes these rows of the results, by way of the own operands' slot, and gives that back."""
        pairs = list(zip(self._block.own_ring.at(self._place), results, strict=False))
        for slot, (_, values) in pairs:
            slot[:, : values.shape[1]] = values.astype(slot.dtype)
        plgpu.commit_smem()
        for slot, (matrix, values) in pairs:
            width = values.shape[1]
            # A copy needs contiguous memory, which a part of the columns is only within the swizzle's 8 rows.
            band = GROUP_ROWS if width == slot.shape[1] else 8
            for row in range(0, GROUP_ROWS, band):
                part = slot.at[row : row + band, :width]
                plgpu.copy_smem_to_gmem(
                    part, rows_of(matrix, self._task.batch, self.head, self._top + row, width, part)
                )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self._block.own_ring.release(self._place)

"""What the kernels share: a warpgroup keeps some parts of 64 own rows, while blocks of two partners pass by."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.attention import masks
from pallas_kernels.mosaic.attention.block import down_rows, entries_of
from pallas_kernels.mosaic.attention.portable.tilings import PortableTiling
from pallas_kernels.mosaic.attention.schedule import Schedule, Task
from pallas_kernels.mosaic.attention.softmax import unscaled_scores
from pallas_kernels.mosaic.portable import copies, fragments, products
from pallas_kernels.mosaic.portable.stages import Stages, fetch_together, run_tasks
from pallas_kernels.mosaic.tile import GROUP_ROWS, Index, Ref, load_per_row, swizzled, unforeseen_zero


class PortableStep(NamedTuple):
    """The own operands' parts, a block of each partner in shared memory, and the vectors that travel with those."""

    block: Index
    own: list[list[Any]]
    partners: list[Ref]
    vectors: dict[str, Ref]

    def per_partner(self, key: str) -> jax.Array:
        return down_rows(self.vectors[key])


class _Matrices(NamedTuple):
    """As arrays, as references to those, or as their slots in shared memory."""

    own: Sequence[Any]
    partners: Sequence[Any]
    vectors: dict[str, Any]


class PortableWork:
    """One warpgroup's share of one task. Lists have an entry for each of its parts."""

    def __init__(
        self,
        schedule: Schedule,
        tiling: PortableTiling,
        task: Task,
        given: _Matrices,
        slots: _Matrices,
        own_ids: Ref | None,
    ) -> None:
        self._schedule, self._tiling, self._task, self._given, self._slots = schedule, tiling, task, given, slots
        first = lax.axis_index("group") * tiling.parts if tiling.groups > 1 else 0
        self.parts, self._numbers = tiling.parts, [first + part for part in range(tiling.parts)]
        self.heads, self._tops = zip(*(schedule.part(task, number) for number in self._numbers), strict=True)
        for matrix, own_slots in zip(given.own, self._own(0), strict=True):
            for head, top, slot in zip(self.heads, self._tops, own_slots, strict=True):
                copies.fetch(matrix.at[task.batch], top, head * slot.shape[1], slot)
        self._stages = Stages(tiling.stages, schedule.steps(task), self._fetch, tiling.eager)
        self._stages.start()
        self._ids = [None] * self.parts if own_ids is None else self.read_per_row(own_ids)

    def over_steps[T](self, one_step: Callable[[PortableStep, T], T], carry: T) -> T:
        if self._tiling.held:
            copies.wait(self._tiling.stages - 2)
        held = [[fragments.load(slot, is_left=True) for slot in slots] for slots in self._own(0)[: self._tiling.held]]

        def compute(step: Index, stage: Index, carry: T) -> T:
            own = held + self._own(unforeseen_zero(step))[len(held) :]
            partners, vectors = jax.tree.map(lambda ref: ref.at[stage], (self._slots.partners, self._slots.vectors))
            return one_step(PortableStep(self._schedule.partner(self._task, step)[1], own, partners, vectors), carry)

        return self._stages.run(compute, carry)

    def dots(self, operand: int, step: PortableStep) -> list[jax.Array]:
        """Those of the first or second own operand with the rows of the same partner."""
        zeros = products.zeros(self.parts, self._schedule.block)
        return products.add_products(zeros, step.own[operand], step.partners[operand], transposed=True)

    def scores(self, step: PortableStep) -> list[jax.Array]:
        """Unscaled, with -inf for the invisible pairs."""
        scores = [unscaled_scores(self._schedule.problem.scores, dots) for dots in self.dots(0, step)]

        def mask() -> list[jax.Array]:
            return [
                masks.masked(self._schedule, part, top, step.block, ids, lambda: step.per_partner("ids"))
                for part, top, ids in zip(scores, self._tops, self._ids, strict=True)
            ]

        return lax.cond(masks.is_on_boundary(self._task, step.block), mask, lambda: scores)

    def per_row(self, vector: Ref) -> list[Ref]:
        places = zip(self.heads, self._tops, strict=True)
        return [entries_of(vector, self._task.batch, head, top, GROUP_ROWS) for head, top in places]

    def read_per_row(self, vector: Ref) -> list[Any]:
        return list(map(load_per_row, self.per_row(vector)))

    def finish(self, matrix: Ref, results: Sequence[jax.Array]) -> None:
        """Writes these rows of a result, by way of the first own operand's slots."""
        for head, top, own, values in zip(self.heads, self._tops, self._own(0)[0], results, strict=True):
            slot = own.at[:, : values.shape[1]]
            slot[...] = values.astype(slot.dtype)
            copies.store(slot, matrix.at[self._task.batch], top, head * values.shape[1])

    def _own(self, zero: Index) -> list[list[Ref]]:
        return [[slots.at[number + zero] for number in self._numbers] for slots in self._slots.own]

    def _fetch(self, step: Index, stage: Index) -> None:
        batch, size = self._task.batch, self._schedule.block
        head, block = self._schedule.partner(self._task, step)
        for matrix, slots in zip(self._given.partners, self._slots.partners, strict=True):
            fetch_together(matrix.at[batch], block * size, head * slots.shape[2], slots.at[stage], self._tiling.groups)
        for key, vector in self._given.vectors.items():
            copies.fetch_entries(
                entries_of(vector, batch, head, block * size, size), self._slots.vectors[key].at[stage]
            )


def run(
    compute: Callable[[PortableWork, Any, Any], None],
    schedule: Schedule,
    tiling: PortableTiling,
    *,
    name: str,
    matmuls: tuple[int, int],
    own: Sequence[jax.Array],
    partners: tuple[jax.Array, jax.Array],
    vectors: dict[str, jax.Array],
    segment_ids: jax.Array | None,
    inputs: Any = (),
    out_type: Any,
) -> Any:
    """Calls `compute(work, inputs, outputs)` for each task in each warpgroup. See `pipeline.run` for the arguments."""
    problem, own_ids = schedule.problem, None
    if segment_ids is not None:
        own_ids, ids = masks.own_and_partner_ids(problem, segment_ids)
        vectors = vectors | {"ids": ids}
    slots = _Matrices(
        [swizzled((tiling.all_parts, GROUP_ROWS, width), own[0].dtype) for width in problem.widths[: len(own)]],
        [swizzled((tiling.stages, tiling.block, width), own[0].dtype) for width in problem.widths],
        {key: plgpu.SMEM((tiling.stages, tiling.block), vector.dtype) for key, vector in vectors.items()},
    )

    def body(number: Index, read: Any, _: Any, outputs: Any, slots: _Matrices) -> None:
        tables, given, own_ids, inputs = read
        compute(PortableWork(schedule, tiling, schedule.task(tables, number), given, slots, own_ids), inputs, outputs)

    return run_tasks(
        body,
        (schedule.tables(segment_ids), _Matrices(own, partners, vectors), own_ids, inputs),
        name=name,
        tasks=schedule.tasks,
        flops=math.sumprod(matmuls, problem.widths) * schedule.flops(packed=segment_ids is not None),
        groups=tiling.groups,
        out_type=out_type,
        scratch=[slots],
    )[1]

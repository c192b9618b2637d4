"""What the three kernels share: a persistent block in which one warpgroup copies and the others compute.

A computing warpgroup keeps 64 rows of its own operands in shared memory for a whole task. Blocks of the two partner
operands pass by in two rings, which run on from one task to the next.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.attention.block import Stream, ThreadBlock, Tiling, entries_of, rows_of
from pallas_kernels.mosaic.attention.masks import own_and_partner_ids
from pallas_kernels.mosaic.attention.schedule import Schedule, Task
from pallas_kernels.mosaic.attention.work import Work
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.scheduler import TileQueue, run_persistent
from pallas_kernels.mosaic.tile import GROUP_ROWS, Index, Ref, swizzled

# For a computing and for the copying warpgroup, by the number of computing ones.
_REGISTERS = {2: (240, 24), 4: (112, 32)}


def run(
    compute: Callable[..., None],
    schedule: Schedule,
    tiling: Tiling,
    *,
    name: str,
    matmuls: tuple[int, int],
    own: Sequence[jax.Array],
    streams: tuple[Stream, Stream],
    segment_ids: jax.Array | None,
    read_once: jax.Array | None = None,
    inputs: Any = (),
    out_type: Sequence[Any],
    one_own_each: bool = False,
    scratch: Sequence[Any] = (),
) -> Sequence[jax.Array]:
    """Calls `compute(work, inputs, outputs, *scratch)` for each task in each computing warpgroup.

    Args:
      matmuls: How many a step has with the keys' width, and with the values'. Of `own` and of `streams`, the first
        has the one and the second the other.
      own: The matrices whose rows a warpgroup keeps. With `one_own_each`, it gets only the one with its number.
      read_once: One more such matrix, as wide as the values, for `Work.read_once`.
      inputs: A tree of further arrays to read.
    """
    problem, groups, dtype = schedule.problem, tiling.groups, own[0].dtype
    own_ids = None
    if segment_ids is not None:
        own_ids, ids = own_and_partner_ids(problem, segment_ids)
        streams = streams[0]._replace(vectors=streams[0].vectors | {"ids": ids}), streams[1]
    own_widths = problem.widths[: 1 if one_own_each else len(own)]
    matrices = functools.partial(swizzled, dtype=dtype)

    def stream_ring(stream: Stream, stages: int, width: int) -> Ring:
        vectors = {key: plgpu.SMEM((stages, tiling.block), vector.dtype) for key, vector in stream.vectors.items()}
        slots = Stream(matrices((stages, tiling.block, width)), vectors)
        return Ring.scratch(slots, copies=1 + len(vectors), readers=groups)

    own_slots = [matrices((groups * tiling.own_stages, GROUP_ROWS, width)) for width in own_widths]
    own_ring = Ring.scratch(own_slots, copies=len(own_slots), readers=1)
    rings = tuple(map(stream_ring, streams, tiling.stages, problem.widths))

    def body(queue: TileQueue, read: Any, _: Any, outputs: Sequence[Ref], shared: Any) -> None:
        tables, own_refs, once_ref, stream_refs, own_ids_ref, input_refs = read
        own_ring, rings, turns, extra = shared
        block = ThreadBlock(schedule, tiling, queue, tables, own_ring, rings, turns, once_ref)
        own_of = [own_refs[group : group + 1] if one_own_each else own_refs for group in range(groups)]
        lax.cond(
            lax.axis_index("group") == groups,
            lambda: _copy(block, own_of, stream_refs),
            lambda: _compute(block, lambda work: compute(work, input_refs, outputs, *extra), own_ids_ref),
        )

    return run_persistent(
        body,
        (schedule.tables(segment_ids), tuple(own), read_once, streams, own_ids, inputs),
        name=name,
        tiles=schedule.tasks,
        flops=sum(map(operator.mul, matmuls, problem.widths)) * schedule.flops(packed=segment_ids is not None),
        groups=groups + 1,
        out_type=list(out_type),
        scratch=(own_ring, rings, plgpu.Barrier(num_barriers=groups), tuple(scratch)),
    )[1]


def _copy(block: ThreadBlock, own_of: Sequence[Sequence[Ref]], streams: Sequence[Stream]) -> None:
    schedule, groups, widths = block.schedule, block.tiling.groups, block.schedule.problem.widths
    plgpu.set_max_registers(_REGISTERS[groups][1], action="decrease")

    def copy_task(turn: Index, task: Task, position: Index) -> Index:
        def copy_own_rows(matrix: Ref, width: int, group: int, slot: Ref, barrier: Ref) -> None:
            rows = rows_of(matrix, task.batch, *schedule.part(task, group), width, slot)
            plgpu.copy_gmem_to_smem(rows, slot, barrier)

        if block.read_once is not None:
            for group, (ring, stream) in enumerate(zip(block.rings, streams, strict=True)):
                barrier = ring.claim(position)
                copy_own_rows(block.read_once, widths[1], group, ring.at(position).matrix.at[:GROUP_ROWS], barrier)
                for _ in stream.vectors:
                    plgpu.barrier_arrive(barrier)
            position += 1
        for group, sources in enumerate(own_of):
            place = turn * groups + group
            barrier = block.own_ring.claim(place)
            for source, slot in zip(sources, block.own_ring.at(place), strict=True):
                copy_own_rows(source, slot.shape[1], group, slot, barrier)

        @pl.loop(0, schedule.steps(task))
        def copy_step(step: Index) -> None:
            head, index = schedule.partner(task, step)
            top = index * schedule.block
            for ring, stream, width in zip(block.rings, streams, widths, strict=True):
                barrier, slot = ring.claim(position + step), ring.at(position + step)
                rows = rows_of(stream.matrix, task.batch, head, top, width, slot.matrix)
                plgpu.copy_gmem_to_smem(rows, slot.matrix, barrier)
                if stream.vectors:
                    plgpu.commit_smem()  # orders the plain reads of the slot before these copies
                for key, vector in stream.vectors.items():
                    entries = entries_of(vector, task.batch, head, top, schedule.block)
                    plgpu.copy_gmem_to_smem(entries, slot.vectors[key], barrier)

        return position + schedule.steps(task)

    turns, end = block.for_each_task(copy_task, draws=True)
    block.own_ring.close(turns * groups)
    for ring in block.rings:
        ring.close(end)


def _compute(block: ThreadBlock, compute: Callable[[Work], None], own_ids: Ref | None) -> None:
    groups, group = block.tiling.groups, lax.axis_index("group")
    plgpu.set_max_registers(_REGISTERS[groups][0], action="increase")
    if block.tiling.take_turns:
        pl.when(group == groups - 1)(lambda: plgpu.barrier_arrive(block.turns.at[0]))

    def compute_task(turn: Index, task: Task, position: Index) -> Index:
        position += int(block.read_once is not None)
        compute(Work(block, task, turn * groups + group, position, own_ids))
        return position + block.schedule.steps(task)

    block.for_each_task(compute_task, draws=False)
    if block.tiling.take_turns:
        pl.when(group == 0)(lambda: plgpu.barrier_wait(block.turns.at[0]))
    plgpu.wait_smem_to_gmem(0)

"""What the warpgroups of one thread block share: its tiling, its rings in shared memory, and its tasks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.attention.problem import AttentionProblem
from pallas_kernels.mosaic.attention.schedule import Schedule, Task
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.scheduler import TileQueue
from pallas_kernels.mosaic.tile import GROUP_ROWS, Index, Ref


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel uses a block's registers and shared memory.

    Attributes:
      groups: Computing warpgroups.
      block: Partner rows in one step.
      stages: Slots in each ring.
      own_stages: With two, the next task's own operands arrive during this one.
      take_turns: Warpgroups start their matmuls in turn, so that one multiplies while another exponentiates.
    """

    groups: int
    block: int
    stages: tuple[int, int]
    own_stages: int
    take_turns: bool = False

    def fitted_to_backward(self, problem: AttentionProblem) -> "Tiling":
        """The cap's derivative takes the registers that a longer block would need."""
        if not problem.scores.softcap or self.block == 64:
            return self
        return dataclasses.replace(self, block=64, stages=(2 * self.stages[0], 2 * self.stages[1]))


class Stream(NamedTuple):
    """A partner matrix, and vectors of `[batch, heads or 1, length]` that travel with it."""

    matrix: Any
    vectors: dict[str, Any]


class ThreadBlock(NamedTuple):
    schedule: Schedule
    tiling: Tiling
    queue: TileQueue
    tables: tuple[Ref, Ref]
    own_ring: Ring
    rings: tuple[Ring, ...]
    turns: Ref
    read_once: Ref | None

    def for_each_task(self, visit: Callable[[Index, Task, Index], Index], *, draws: bool) -> tuple[Index, Index]:
        """Calls `visit(turn, task, ring position) -> next position` on this block's tasks. Returns both at the end."""

        def one_task(turn: Index, number: Index, position: Index) -> Index:
            return visit(turn, self.schedule.task(self.tables, number), position)

        return self.queue.for_each(self.schedule.tasks, one_task, jnp.int32(0), draws=draws)


def rows_of(matrix: Ref, batch: Index, head: Index, top: Index, width: int, slot: Ref) -> Ref:
    """What fills `slot`, from a head of `width` features on. In a wider slot, the rest goes unused."""
    rows, columns = slot.shape
    return matrix.at[batch, _span(top, rows), _span(head * width, columns)]


def entries_of(vector: Ref, batch: Index, head: Index, top: Index, count: int) -> Ref:
    return vector.at[batch, head if vector.shape[1] > 1 else 0, _span(top, count)]


def down_rows(entries: Ref) -> jax.Array:
    """One value for each partner, repeated down the rows."""
    values = plgpu.load(entries, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(values, (GROUP_ROWS, len(values)), (1,))


def _span(start: Index, size: int) -> Any:
    return pl.ds(pl.multiple_of(start, math.gcd(size, 64)), size)

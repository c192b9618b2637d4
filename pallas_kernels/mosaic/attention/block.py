"""What the warpgroups of one thread block share: its tiling, its rings in shared memory, and its tasks."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.attention.problem import Problem
from pallas_kernels.mosaic.attention.schedule import Schedule
from pallas_kernels.mosaic.tile import Index, Ref


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel uses a block's registers and shared memory.

    Attributes:
      groups: Computing warpgroups.
      block: Partner rows in one step.
      stages: Slots in each ring.
      own_stages: With two, the next task's own operands arrive during this one.
      take_turns: Warpgroups start their products in turn, so that one multiplies while another exponentiates.
    """

    groups: int
    block: int
    stages: tuple[int, int]
    own_stages: int
    take_turns: bool = False

    def fitted_to_backward(self, problem: Problem) -> "Tiling":
        """The cap's derivative takes the registers that a longer block would need."""
        if not problem.scores.softcap or self.block == 64:
            return self
        return dataclasses.replace(self, block=64, stages=(2 * self.stages[0], 2 * self.stages[1]))


class Stream(NamedTuple):
    """A partner matrix, and vectors of `[batch, heads or 1, length]` that travel with it."""

    matrix: Any
    vectors: dict[str, Any]


class Ring(NamedTuple):
    """Slots that the copier fills and the others drain. Positions count up for ever."""

    slots: Any
    filled: Ref
    drained: Ref

    @property
    def stages(self) -> int:
        return self.filled.shape[0]

    def at(self, position: Index) -> Any:
        return jax.tree.map(lambda ref: ref.at[self._slot(position)], self.slots)

    def wait(self, position: Index) -> None:
        plgpu.barrier_wait(self.filled.at[self._slot(position)])

    def release(self, position: Index) -> None:
        plgpu.barrier_arrive(self.drained.at[self._slot(position)])

    def claim(self, position: Index) -> Ref:
        """Waits until a slot is free, and returns the barrier for the copies into it."""
        pl.when(position >= self.stages)(lambda: plgpu.barrier_wait(self.drained.at[self._slot(position)]))
        return self.filled.at[self._slot(position)]

    def close(self, end: Index) -> None:
        """Leaves no barrier with an arrival that nobody has waited for."""
        pl.loop(jnp.maximum(end - self.stages, 0), end)(lambda at: plgpu.barrier_wait(self.drained.at[self._slot(at)]))

    def _slot(self, position: Index) -> Index:
        return lax.rem(position, self.stages)


class Block(NamedTuple):
    schedule: Schedule
    tiling: Tiling
    tables: tuple[Ref, Ref]
    own_ring: Ring
    rings: tuple[Ring, ...]
    turns: Ref
    glanced: Ref | None

    def rows_of(self, matrix: Ref, batch: Index, head: Index, top: Index, count: int) -> Ref:
        width = self.schedule.problem.width
        return matrix.at[batch, _span(top, count), _span(head * width, width)]


def entries_of(vector: Ref, batch: Index, head: Index, top: Index, count: int) -> Ref:
    return vector.at[batch, head if vector.shape[1] > 1 else 0, _span(top, count)]


def _span(start: Index, size: int) -> Any:
    return pl.ds(pl.multiple_of(start, 64), size)

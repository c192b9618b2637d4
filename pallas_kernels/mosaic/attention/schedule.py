"""Cuts a kernel's work into tasks, longest first, so that all blocks finish together."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import device
from pallas_kernels.mosaic.attention.problem import AttentionProblem
from pallas_kernels.mosaic.tile import GROUP_ROWS, Index, Ref
from pallas_kernels.scores import Scores, block_ranges

# Tasks are sorted by length only within about this many rounds, so that those running together share operands in L2.
_ROUNDS_SORTED_TOGETHER = 8
# How far a token is taken to see within its document, whose length the compiler cannot know.
_USUAL_REACH = 1024


class Task(NamedTuple):
    """Some rows of some heads, and the blocks of partners that they see, as `block_ranges` gives them."""

    batch: Index
    head: Index
    top: Index
    start: Index
    full_start: Index
    full_stop: Index
    stop: Index


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A task keeps `heads` times `rows` queries, or keys if `own_is_key`. Their partners come `block` at a time."""

    problem: AttentionProblem
    own_is_key: bool
    heads: int
    rows: int
    block: int

    @property
    def lengths(self) -> tuple[int, int]:
        """Those of the own side and of the partners."""
        problem = self.problem
        return (problem.keys, problem.queries) if self.own_is_key else (problem.queries, problem.keys)

    @property
    def window(self) -> Scores:
        """As the own side sees it."""
        return self.problem.scores.transposed() if self.own_is_key else self.problem.scores

    @property
    def tasks(self) -> int:
        return math.prod(self._grid)

    def flops(self, *, packed: bool) -> int:
        """Those of one matmul in each step, for each feature of a head."""
        scores = self.problem.scores
        if packed:
            left, right = (min(_USUAL_REACH, _USUAL_REACH if r is None else r) for r in (scores.left, scores.right))
            scores = dataclasses.replace(scores, left=left, right=right)
        steps = int(self._steps(self._ranges(scores, None)).sum()) * self._partner_heads
        return 2 * steps * self.heads * self.rows * self.block

    def tables(self, segment_ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The tasks in the order in which they are drawn, and each tile's ranges."""
        ranges = self._ranges(self.problem.scores, segment_ids)
        # Without ids the order is a constant.
        xp: Any = np if isinstance(ranges, np.ndarray) else jnp
        runs = max(1, round(self.tasks / (device.target_gpu().sm_count * _ROUNDS_SORTED_TOGETHER)))
        padding = -self.tasks % runs
        steps = xp.pad(self._steps(ranges), (0, padding), constant_values=-1).reshape(runs, -1)
        order = xp.argsort(-steps, axis=1, stable=True) + xp.arange(0, steps.size, steps.shape[1])[:, None]
        return jnp.asarray(order.ravel(), jnp.int32), jnp.asarray(ranges)

    def task(self, tables: tuple[Ref, Ref], number: Index) -> Task:
        order, ranges = tables
        _, key_heads, tiles, head_sets = self._grid
        rest, head_set = _divide(order[number], head_sets)
        rest, tile = _divide(rest, tiles)
        batch, key_head = _divide(rest, key_heads)
        start, full_start, full_stop, stop = (ranges[batch if ranges.shape[0] > 1 else 0, tile, i] for i in range(4))
        # Rows that see nothing take one masked step, which leaves zeros.
        start = jnp.minimum(start, pl.cdiv(self.lengths[1], self.block) - 1)
        head = (key_head * head_sets + head_set) * self.heads
        return Task(batch, head, tile * self.rows, start, full_start, full_stop, jnp.maximum(stop, start + 1))

    def part(self, task: Task, group: Index) -> tuple[Index, Index]:
        """The head and the first row of one warpgroup's share of a task."""
        row_part, head = _divide(group, self.heads)
        return task.head + head, task.top + _divide(row_part, self.rows // GROUP_ROWS)[1] * GROUP_ROWS

    def steps(self, task: Task) -> Index:
        return (task.stop - task.start) * self._partner_heads

    def partner(self, task: Task, step: Index) -> tuple[Index, Index]:
        """The head and the block that a step reads."""
        block, head = _divide(step, self._partner_heads)
        sharing = self.problem.heads_per_key
        return task.head * sharing + head if self.own_is_key else lax.div(task.head, sharing), task.start + block

    def _ranges(self, scores: Scores, segment_ids: jax.Array | None) -> Any:
        return block_ranges(scores, segment_ids, *self.lengths, self.rows, self.block, own_is_key=self.own_is_key)

    def _steps(self, ranges: Any) -> Any:
        """Each task's count of partner blocks."""
        xp: Any = np if isinstance(ranges, np.ndarray) else jnp
        return xp.broadcast_to((ranges[..., 3] - ranges[..., 0])[:, None, :, None], self._grid).ravel()

    @property
    def _partner_heads(self) -> int:
        return self.problem.heads_per_key if self.own_is_key else 1

    @property
    def _grid(self) -> tuple[int, int, int, int]:
        problem = self.problem
        head_sets = 1 if self.own_is_key else problem.heads_per_key // self.heads
        return problem.batch, problem.key_heads, pl.cdiv(self.lengths[0], self.rows), head_sets


def over_queries(problem: AttentionProblem, groups: int, block: int) -> Schedule:
    """Warpgroups take the same rows of heads that share keys where they can: fewer rows see fewer blocks in vain."""
    heads = math.gcd(groups, problem.heads_per_key)
    return Schedule(problem, own_is_key=False, heads=heads, rows=groups // heads * GROUP_ROWS, block=block)


def _divide(index: Index, by: int) -> tuple[Index, Index]:
    return divmod(index, by) if isinstance(index, int) else (lax.div(index, by), lax.rem(index, by))

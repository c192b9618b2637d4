"""A block for each task, whose warpgroups all copy and all multiply. The GPU hands the tasks out in their order."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.launch import launch_in_place
from pallas_kernels.mosaic.portable import copies
from pallas_kernels.mosaic.portable.fragments import paired, unpaired
from pallas_kernels.mosaic.tile import Index, Ref


@dataclasses.dataclass(frozen=True)
class Stages:
    """`fetch(step, stage)` starts a step's copies, `count - 1` steps before their use.

    If `eager`, the last step is fetched again where none is left. With no branch around them, the copies' instructions
    mix with the matmuls', at the price of some registers.
    """

    count: int
    steps: Index
    fetch: Callable[[Index, Index], None]
    eager: bool = False

    def start(self) -> None:
        pl.loop(0, self.count - 1)(self._fetch)

    def run[T](self, compute: Callable[[Index, Index, T], T], carry: T) -> T:
        """After `start`, calls `compute(step, stage, carry) -> carry`. Every warpgroup takes the same steps."""

        def one_step(step: Index, carry: T) -> T:
            # Past this wait, no warp still reads the last step's stage.
            copies.wait(self.count - 2)
            self._fetch(step + self.count - 1)
            return unpaired(compute(step, lax.rem(step, self.count), paired(carry)))

        carry = paired(lax.fori_loop(0, self.steps, one_step, unpaired(carry)))
        if self.eager:
            copies.wait(0)
        return carry

    def _fetch(self, step: Index) -> None:
        stage = lax.rem(step, self.count)
        if self.eager:
            self.fetch(jnp.minimum(step, self.steps - 1), stage)
        else:
            pl.when(step < self.steps)(lambda: self.fetch(step, stage))
        copies.commit()


def fetch_together(matrix: Ref, top: Index, left: Index, slot: Ref, groups: int) -> None:
    """`copies.fetch`, with an equal share of the rows for each of the block's warpgroups."""
    rows = slot.shape[0] // groups
    first = pl.multiple_of(lax.axis_index("group") * rows, rows) if groups > 1 else 0
    copies.fetch(matrix, top + first, left, slot.at[pl.ds(first, rows)])


def run_tasks(
    body: Callable[..., None],
    read: Any,
    overwrite: Any = (),
    *,
    name: str,
    tasks: int,
    flops: float,
    groups: int,
    out_type: Any,
    scratch: Sequence[Any],
) -> tuple[Any, Any]:
    """Runs `body(task, read, overwritten, outputs, *scratch)` in `groups` warpgroups, along the axis "group".

    Returns the trees `overwrite` and `out_type`, written.
    """
    out_leaves, out_tree = jax.tree.flatten(out_type)

    def kernel(read: Any, overwritten: Any, *outputs: Ref, shared: Any) -> None:
        body(lax.axis_index("task"), read, overwritten, jax.tree.unflatten(out_tree, outputs), *shared)

    @jax.custom_batching.sequential_vmap
    def start(read: Any, overwrite: Any) -> tuple[Any, Any]:
        overwritten, outputs = launch_in_place(
            kernel,
            read,
            overwrite,
            flops=flops,
            out_type=out_leaves,
            scratch_types={"shared": tuple(scratch)},
            grid=(tasks,),
            grid_names=("task",),
            num_threads=groups,
            thread_name="group",
            kernel_name=f"portable_{name}",
            compiler_params=plgpu.CompilerParams(
                approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
            ),
        )
        return overwritten, jax.tree.unflatten(out_tree, outputs)

    return start(read, overwrite)

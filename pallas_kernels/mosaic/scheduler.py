"""The tile scheduler of the persistent kernels: whichever block is free draws the next tile from a counter.

Collectives hold some SMs while they run. With a fixed share for each block, those that wait for an SM would make a
whole second wave. Here they start late, and find little or nothing left.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import device
from pallas_kernels.mosaic import launch
from pallas_kernels.mosaic.ring import barriers
from pallas_kernels.mosaic.tile import Index, Ref

PAIR = "pair"  # the axis of the two blocks that share a tile
# No ring has this many stages, so every warpgroup has read a tile's number before the copier can overwrite it.
_SLOTS = 16


@dataclasses.dataclass(frozen=True)
class TileQueue:
    """What a block's warpgroups see of the scheduler. The copying one draws, and all visit the same tiles."""

    counter: Ref
    numbers: Ref
    drawn: Ref
    paired: bool
    interpreted: bool

    def for_each[T](
        self, count: Index, visit: Callable[[Index, Index, T], T], carry: T, *, draws: bool
    ) -> tuple[Index, T]:
        """Calls `visit(turn, tile, carry) -> carry` on this block's tiles below `count`. Also returns how many.

        Every tile must pass through a `Ring`. Nothing else keeps the drawing warpgroup from lapping the others, who
        would then wait for ever.
        """

        def tile_of(turn: Index) -> Index:
            slot = lax.rem(turn, _SLOTS)
            if draws:
                self._draw(turn, slot)
                plgpu.barrier_arrive(self.drawn.at[slot])
            plgpu.barrier_wait(self.drawn.at[slot])
            return self.numbers[slot]

        def one_tile(state: tuple[Index, Index, T]) -> tuple[Index, Index, T]:
            turn, tile, carry = state
            carry = visit(turn, tile, carry)
            return turn + 1, tile_of(turn + 1), carry

        first = jnp.int32(0)
        turns, _, carry = lax.while_loop(lambda state: state[1] < count, one_tile, (first, tile_of(first), carry))
        return turns, carry

    def _draw(self, turn: Index, slot: Index) -> None:
        if self.interpreted:
            # The interpreter has no atomics. Taking turns also keeps every block at work, for its race detector.
            tile = lax.axis_index("worker") + turn * lax.axis_size("worker")
            self.numbers[pl.ds(slot, 1)] = tile[None]
        elif self.paired:
            pl.when(lax.axis_index(PAIR) == 0)(lambda: _fetch_and_add(self.counter, self.numbers, slot, paired=True))
        else:
            _fetch_and_add(self.counter, self.numbers, slot, paired=False)


def run_persistent(
    body: Callable[..., None],
    read: Any,
    overwrite: Any = (),
    *,
    name: str,
    tiles: int,
    flops: float,
    seldom: bool = False,
    groups: int,
    paired: bool = False,
    out_type: Any,
    scratch: Any,
) -> tuple[Any, Any]:
    """Runs `body(queue, read, overwritten, outputs, scratch)` in one block on each SM, for at most `tiles` tiles.

    A block has `groups` warpgroups, along the axis "group". Returns the trees `overwrite` and `out_type`, written.
    """
    interpreted = launch.is_interpreted()
    workers = min(device.target_gpu().sm_count // (2 if paired else 1), tiles)
    out_leaves, out_tree = jax.tree.flatten(out_type)

    def kernel(read: Any, overwritten: Any, counter: Ref, *outputs: Ref, own: Any, numbers: Ref, drawn: Ref) -> None:
        queue = TileQueue(counter, numbers, drawn, paired, interpreted)
        body(queue, read, overwritten, jax.tree.unflatten(out_tree, outputs), own)
        if paired and not interpreted:
            _leave_together()

    # One call fills the GPU, so a batch of them gains nothing from running together.
    @jax.custom_batching.sequential_vmap
    def start(read: Any, overwrite: Any) -> tuple[Any, Any]:
        # The counter is a value of the program, so XLA gives every run of every call a zeroed one of its own.
        overwritten, outputs = launch.launch_in_place(
            kernel,
            read,
            overwrite,
            jnp.zeros(1, jnp.int32),
            flops=flops,
            seldom=seldom,
            out_type=out_leaves,
            scratch_types={
                "own": scratch,
                "numbers": plgpu.SMEM((_SLOTS,), jnp.int32),
                "drawn": barriers(_SLOTS, 1, PAIR if paired else None),
            },
            grid=(workers,),
            grid_names=("worker",),
            cluster=(2,) if paired else (),
            cluster_names=(PAIR,) if paired else (),
            num_threads=groups,
            thread_name="group",
            kernel_name=name,
            # Shared memory is ordered by hand, and a lane overwrites only the global memory that it read itself.
            compiler_params=plgpu.CompilerParams(
                approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
            ),
        )
        return overwritten, jax.tree.unflatten(out_tree, outputs)

    return start(read, overwrite)


_DRAW = """{
.reg .b32 tile, here;
atom.relaxed.gpu.global.add.u32 tile, [$0], 1;
mad.lo.u32 here, $2, 4, $1;
st.shared.u32 [here], tile;
}"""
# Thread 8b is the one that arrives at block b's barrier, and racecheck follows a store to another block only from it.
_DRAW_FOR_PAIR = """{
.reg .b32 thread, block, tile, here, there;
.reg .pred draws, stores;
mov.u32 thread, %tid.x;
and.b32 thread, thread, 127;
setp.eq.u32 draws, thread, 0;
setp.eq.or.u32 stores, thread, 8, draws;
shr.u32 block, thread, 3;
mov.u32 tile, 0;
@draws atom.relaxed.gpu.global.add.u32 tile, [$0], 1;
shfl.sync.idx.b32 tile, tile, 0, 31, -1;
mad.lo.u32 here, $2, 4, $1;
@stores mapa.shared::cluster.u32 there, here, block;
@stores st.shared::cluster.u32 [there], tile;
@stores fence.release.cluster;
}"""


def _fetch_and_add(counter: Ref, numbers: Ref, slot: Index, *, paired: bool) -> None:
    """`numbers[slot] = counter++`, by one thread. Pallas's `atomic_add` does not return the old value."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType(), plgpu.Layout.WG_SPLAT))
    def draw(_: Any, counter: Any, numbers: Any, slot: Any) -> None:
        addresses = mgpu_utils.memref_ptr(counter), mgpu_utils.memref_ptr(numbers), slot.registers.item()
        if paired:
            mgpu_utils.inline_ptx(_DRAW_FOR_PAIR, *addresses, has_side_effects=True)
            # So that the result is right whichever threads arrive.
            mgpu.warpgroup_barrier()
            return
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            mgpu_utils.inline_ptx(_DRAW, *addresses, has_side_effects=True)

    draw(counter, numbers, slot)


@plgpu.inline_mgpu()
def _leave_together(_: Any) -> None:
    """CUDA asks for this of blocks that write each other's shared memory."""
    mgpu_utils.inline_ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", has_side_effects=True)

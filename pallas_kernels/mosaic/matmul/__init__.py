"""The one wgmma main loop. An op passes it an epilogue, a plain function of the accumulator.

The kernel is persistent. In each block one warpgroup copies operand tiles into a ring in shared memory, and two
others multiply 64 rows each by 256 columns. Two blocks form a cluster and share every copy of the right operand.
The ring runs on across output tiles, so the next tile's operands arrive during the epilogue.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import device
from pallas_kernels.mosaic.launch import launch_in_place
from pallas_kernels.mosaic.tile import GROUP_ROWS, STRIP, SWIZZLED, Index, Ref, Tile
from pallas_kernels.varying import vary_together

TILE_ROWS = 4 * GROUP_ROWS  # of one cluster
TILE_COLUMNS = 256  # shared equally among the right operands
DEPTH = 64
_BLOCK_ROWS = 2 * GROUP_ROWS
_COPIER = 2
_STAGES = 4  # slots in the ring, which fill shared memory
_BAND = 8  # tile rows that are walked together, so that their part of the left operand stays in L2
# Steps that the first warpgroup runs ahead of the second, so that each has the tensor cores in the other's epilogue.
_LEAD = 3


class Window(NamedTuple):
    """The part of the product to compute. Values may be traced; None means all of it.

    Counts are rounded up to whole tiles, and `depth` to at least one step. Offsets, which are multiples of 64, move
    only the right operand: the tile's columns still count from zero.
    """

    rows: Index | None = None
    columns: Index | None = None
    depth: Index | None = None
    column_offset: Index = 0
    depth_offset: Index = 0


class Operands(NamedTuple):
    lhs: Any
    rhs: Sequence[Any]


def matmul(
    epilogue: Callable[..., None],
    lhs: jax.Array,
    rhs: Sequence[jax.Array],
    *,
    name: str,
    extra: Operands | None = None,
    inputs: Any = (),
    per_row: Any = (),
    overwrite: Any = (),
    out_type: Any = (),
    streamed: Callable[[Any, Any], Sequence[Ref]] = lambda inputs, overwritten: (),
    lhs_transposed: bool = False,
    rhs_transposed: bool = False,
    window: Window = Window(),  # noqa: B008
) -> tuple[Any, Any]:
    """Multiplies `lhs` by each array in `rhs`, and hands the float32 products to `epilogue` tile by tile.

    Every 16-bit matrix has, as stored, a multiple of 8 rows and of 64 columns. Tiles may overhang the edges.

    Args:
      epilogue: Called as `epilogue(tile, inputs, overwritten, outputs)` with a `Tile` and three trees of references.
      lhs: `[rows, depth]`, or `[depth, rows]` if `lhs_transposed`.
      rhs: One or two arrays of `[depth, columns]`, or of `[columns, depth]` if `rhs_transposed`.
      name: The kernel's name in profiles.
      extra: Operands of the same orientation that continue `lhs` and `rhs` along the depth, by a multiple of 64.
      inputs: A tree of further arrays for the epilogue to read.
      per_row: A tree of vectors, padded to whole tiles. Each tile's entries are loaded early, into `tile.per_row`.
      overwrite: A tree of arrays for the epilogue to update in place. XLA copies one first if it is still needed.
      out_type: A tree of the shapes and dtypes of new outputs.
      streamed: Picks, from the references to `inputs` and `overwrite`, matrices of the product's shape and of the
        dtype of `lhs`. Their strips are prefetched through the ring, and come with those of the products.

    Returns:
      The updated `overwrite`, and the new outputs.
    """
    rows, depth = lhs.shape[::-1] if lhs_transposed else lhs.shape
    columns = rhs[0].shape[0 if rhs_transposed else 1]
    whole = Window(rows, columns, depth)
    window = Window(*(full if part is None else part for part, full in zip(window, whole, strict=True)))
    traced = {field: value for field, value in window._asdict().items() if not isinstance(value, int)}
    bounds = jnp.stack(vary_together(list(traced.values()))).astype(jnp.int32) if traced else None
    fixed = window._replace(**{field: getattr(whole, field) for field in traced})
    extra_steps = 0 if extra is None else extra.lhs.shape[0 if lhs_transposed else 1] // DEPTH
    plan = _Plan(TILE_COLUMNS // len(rhs), lhs_transposed, rhs_transposed, extra_steps)
    row_tiles, column_tiles, _ = plan.counts(fixed)
    out_leaves, out_tree = jax.tree.flatten(out_type)

    def body(read: Any, overwritten: Any, *refs: Ref, **ring: Any) -> None:
        lhs_ref, rhs_refs, extra_refs, bounds_ref, input_refs, row_refs = read
        loop = _MainLoop(plan, fixed._replace(**{field: bounds_ref[i] for i, field in enumerate(traced)}), **ring)
        streams = streamed(input_refs, overwritten)
        lax.cond(
            lax.axis_index("group") == _COPIER,
            lambda: loop.copy(Operands(lhs_ref, rhs_refs), extra_refs, streams),
            lambda: loop.multiply(
                lambda tile: epilogue(tile, input_refs, overwritten, jax.tree.unflatten(out_tree, refs)),
                row_refs,
                len(streams),
            ),
        )

    # One product fills the GPU, so a batch of them gains nothing from running together.
    @jax.custom_batching.sequential_vmap
    def run(read: Any, overwrite: Any) -> tuple[Any, Any]:
        overwritten, outputs = launch_in_place(
            body,
            read,
            overwrite,
            out_type=out_leaves,
            scratch_types=plan.scratch(lhs.dtype, len(rhs)),
            grid=(min(device.target_gpu().sm_count // 2, row_tiles * column_tiles),),
            grid_names=("cluster",),
            cluster=(2,),
            cluster_names=("pair",),
            num_threads=3,
            thread_name="group",
            kernel_name=name,
            # Shared memory is ordered by hand, and a lane overwrites only the global memory that it read itself.
            compiler_params=plgpu.CompilerParams(
                approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
            ),
        )
        return overwritten, jax.tree.unflatten(out_tree, outputs)

    return run((lhs, tuple(rhs), extra, bounds, inputs, per_row), overwrite)


@dataclasses.dataclass(frozen=True)
class _Plan:
    tile_columns: int
    lhs_transposed: bool
    rhs_transposed: bool
    extra_steps: int

    def counts(self, window: Any) -> tuple[Any, Any, Any]:
        """Row tiles, column tiles, and steps per tile."""
        steps = pl.cdiv(window.depth, DEPTH)
        steps = max(steps, 1) if isinstance(steps, int) else jnp.maximum(steps, 1)
        return pl.cdiv(window.rows, TILE_ROWS), pl.cdiv(window.columns, self.tile_columns), steps + self.extra_steps

    def scratch(self, dtype: jnp.dtype, operands: int) -> dict[str, Any]:
        buffer = functools.partial(plgpu.SMEM, dtype=dtype, transforms=SWIZZLED)
        rhs_shape = (self.tile_columns, DEPTH) if self.rhs_transposed else (DEPTH, self.tile_columns)
        return {
            "lhs_slots": buffer((_STAGES, 2, GROUP_ROWS, DEPTH)),
            "rhs_slots": buffer((_STAGES, operands, *rhs_shape)),
            "staging": buffer((2, 2, GROUP_ROWS, STRIP)),
            "filled": plgpu.Barrier(num_arrivals=2 + operands, num_barriers=_STAGES),
            "drained": plgpu.ClusterBarrier(collective_axes=("pair",), num_arrivals=2, num_barriers=_STAGES),
            "ahead": plgpu.Barrier(),
        }


@dataclasses.dataclass
class _MainLoop:
    """The two roles inside the kernel. Both count ring positions in the same way, which keeps them in step."""

    plan: _Plan
    window: Window
    lhs_slots: Ref
    rhs_slots: Ref
    staging: Ref
    filled: Ref
    drained: Ref
    ahead: Ref

    def __post_init__(self) -> None:
        self.row_tiles, self.column_tiles, self.steps = self.plan.counts(self.window)
        self.operands = self.rhs_slots.shape[1]

    def copy(self, main: Operands, extra: Operands | None, streams: Sequence[Ref]) -> None:
        plgpu.set_max_registers(40, action="decrease")
        plan = self.plan

        def claim(position: Index) -> Index:
            slot = self._slot(position)
            pl.when(position >= _STAGES)(lambda: plgpu.barrier_wait(self.drained.at[slot]))
            return slot

        def copy_rows(source: Ref, top: Index, across: Any, slot: Index, transposed: bool) -> None:
            for group in range(2):
                rows = pl.ds(top + group * GROUP_ROWS, GROUP_ROWS)
                piece = source.at[across, rows] if transposed else source.at[rows, across]
                plgpu.copy_gmem_to_smem(piece, self.lhs_slots.at[slot, group], self.filled.at[slot])

        def copy_tile(top: Index, column_tile: Index, position: Index) -> Index:
            left = column_tile * plan.tile_columns
            columns = _aligned(self.window.column_offset + left, plan.tile_columns)

            def copy_step(operands: Operands, first: Index, depth_offset: Index, step: Index) -> None:
                slot = claim(first + step)
                copy_rows(operands.lhs, top, pl.ds(step * DEPTH, DEPTH), slot, plan.lhs_transposed)
                depth = _aligned(depth_offset + step * DEPTH, DEPTH)
                for index, operand in enumerate(operands.rhs):
                    piece = operand.at[columns, depth] if plan.rhs_transposed else operand.at[depth, columns]
                    destination = self.rhs_slots.at[slot, index]
                    plgpu.copy_gmem_to_smem(piece, destination, self.filled.at[slot], collective_axes="pair")

            steps = self.steps - plan.extra_steps
            pl.loop(0, steps)(functools.partial(copy_step, main, position, self.window.depth_offset))
            if extra is not None:
                pl.loop(0, plan.extra_steps)(functools.partial(copy_step, extra, position + steps, 0))

            def stream_strip(strip: Index, position: Index) -> Index:
                for index, source in enumerate(streams):
                    slot = claim(position + index)
                    copy_rows(source, top, _aligned(left + strip * STRIP, STRIP), slot, transposed=False)
                    for _ in main.rhs:
                        plgpu.barrier_arrive(self.filled.at[slot])
                return position + len(streams)

            end = position + self.steps
            return lax.fori_loop(0, plan.tile_columns // STRIP, stream_strip, end) if streams else end

        end = self._for_each_tile(copy_tile)

        # A block must not exit while its partner can still signal its barriers.
        @pl.loop(jnp.maximum(end - _STAGES, 0), end)
        def _(position: Index) -> None:
            plgpu.barrier_wait(self.drained.at[self._slot(position)])

    def multiply(self, epilogue: Callable[[Tile], None], row_refs: Any, stream_count: int) -> None:
        plgpu.set_max_registers(232, action="increase")
        plan, group = self.plan, lax.axis_index("group")
        # In a short tile the leader could lap the `ahead` barrier.
        lead = _LEAD if isinstance(self.steps, int) and self.steps > _STAGES else 0

        def accumulate(position: Index, *accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, self.steps)
            def _(step: Index) -> None:
                slot = self._slot(position + step)
                plgpu.barrier_wait(self.filled.at[slot])
                lhs = _oriented(self.lhs_slots.at[slot, group], plan.lhs_transposed)
                for index, accumulator in enumerate(accumulators):
                    plgpu.wgmma(accumulator, lhs, _oriented(self.rhs_slots.at[slot, index], plan.rhs_transposed))
                if lead:
                    pl.when((group == 0) & (step == lead - 1))(lambda: plgpu.barrier_arrive(self.ahead))
                plgpu.wgmma_wait(len(accumulators))
                pl.when(step > 0)(lambda: self._release(position + step - 1))

            products = [accumulator[...] for accumulator in accumulators]
            self._release(position + self.steps - 1)
            return products

        def read_streamed(position: Index) -> jax.Array:
            slot = self._slot(position)
            plgpu.barrier_wait(self.filled.at[slot])
            strip = plgpu.load(self.lhs_slots.at[slot, group], layout=plgpu.Layout.WGMMA)
            plgpu.commit_smem()  # orders these reads before the copy that refills the slot
            self._release(position)
            return strip

        def multiply_tile(top: Index, column_tile: Index, position: Index) -> Index:
            top += group * GROUP_ROWS
            load = functools.partial(plgpu.load, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
            per_row = jax.tree.map(lambda ref: load(ref.at[pl.ds(top, GROUP_ROWS)]), row_refs)
            if lead:
                pl.when(group == 1)(lambda: plgpu.barrier_wait(self.ahead))
            accumulators = [plgpu.ACC((GROUP_ROWS, plan.tile_columns), jnp.float32)] * self.operands
            products = pl.run_scoped(functools.partial(accumulate, position), *accumulators)
            position += self.steps

            def streamed(strip: int) -> list[jax.Array]:
                return [read_streamed(position + strip * stream_count + index) for index in range(stream_count)]

            epilogue(Tile(top, column_tile, per_row, products, streamed, self.staging.at[group]))
            return position + stream_count * (plan.tile_columns // STRIP)

        self._for_each_tile(multiply_tile)
        plgpu.wait_smem_to_gmem(0)

    def _for_each_tile(self, visit: Callable[[Index, Index, Index], Index]) -> Index:
        """Calls `visit(first row, column tile, ring position) -> next position` on this block's tiles."""
        cluster, clusters = lax.axis_index("cluster"), lax.axis_size("cluster")
        grid = (self.row_tiles, self.column_tiles)

        def one_tile(turn: Index, position: Index) -> Index:
            row_tile, column_tile = plgpu.planar_snake(cluster + turn * clusters, grid, 0, _BAND)
            return visit(row_tile * TILE_ROWS + lax.axis_index("pair") * _BLOCK_ROWS, column_tile, position)

        return lax.fori_loop(0, pl.cdiv(grid[0] * grid[1] - cluster, clusters), one_tile, jnp.int32(0))

    def _slot(self, position: Index) -> Index:
        return lax.rem(position, _STAGES)

    def _release(self, position: Index) -> None:
        plgpu.barrier_arrive(self.drained.at[self._slot(position)])


def _aligned(start: Index, size: int) -> Any:
    return pl.ds(pl.multiple_of(start, STRIP), size)


def _oriented(ref: Ref, transposed: bool) -> Ref:
    return ref.transpose((1, 0)) if transposed else ref

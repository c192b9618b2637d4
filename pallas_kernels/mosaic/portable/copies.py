"""A warpgroup's copies between global and shared memory. Like TMA's, they stop at a matrix's edge.

Pallas has `cp.async` only before Hopper, and only within bounds, so these are written in PTX.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.tile import SWIZZLE_BYTES, Index, Ref, swizzled

_SCALAR = plgpu.Layout.WG_SPLAT
# jax 0.12 refuses a kernel that may write an input. In 0.11 a reference cannot say that it is only read.
_READ_ONLY = plgpu.RefType(**dict[str, Any](write=False) if hasattr(plgpu.RefType, "write") else {})
# Each thread moves 16 bytes at a time, and so a warpgroup the swizzle's width of this many rows.
_ROWS_AT_ONCE = 16

# $0 is the matrix, $1 and $2 the tile's top and left, and $3 the slot.
_ADDRESSES = """
.reg .b32 row, piece, within, slot, rows_left, room, a, b, c, d;
.reg .b64 matrix;
.reg .pred outside;
mov.u32 row, %tid.x;
and.b32 piece, row, 7;
bfe.u32 row, row, 3, 4;
and.b32 within, row, 7;
shr.u32 slot, row, 3;
mad.lo.u32 slot, slot, {band_bytes}, $3;
mad.lo.u32 slot, within, 128, slot;
xor.b32 within, within, piece;
mad.lo.u32 slot, within, 16, slot;
add.s32 row, row, $1;
sub.s32 rows_left, {rows}, row;
cvta.to.global.u64 matrix, $0;
mad.wide.u32 matrix, row, {row_bytes}, matrix;
mad.wide.u32 matrix, $2, {item_bytes}, matrix;
mad.wide.u32 matrix, piece, 16, matrix;
"""
_NO_ROOM_PAST = "setp.ge.s32 outside, $2, {columns}; selp.b32 room, 0, rows_left, outside;"
_FETCH = "cp.async.cg.shared.global [slot+{slot}], [matrix+{matrix}], 16, outside;"
_STORE = "ld.shared.v4.b32 {{a, b, c, d}}, [slot+{slot}]; @!outside st.global.v4.b32 [matrix+{matrix}], {{a, b, c, d}};"
_FETCH_ENTRIES = """{{
.reg .b32 thread, slot;
.reg .b64 vector;
.reg .pred takes_part;
mov.u32 thread, %tid.x;
setp.lt.u32 takes_part, thread, {threads};
mad.lo.u32 slot, thread, 16, $1;
cvta.to.global.u64 vector, $0;
mad.wide.u32 vector, thread, 16, vector;
@takes_part cp.async.cg.shared.global [slot], [vector], 16;
}}"""


def fetch(matrix: Ref, top: Index, left: Index, slot: Ref) -> None:
    """Starts to fill a `swizzled` slot. What lies past the matrix's edge arrives as zeros.

    The slot has a multiple of 16 rows. `left` is a multiple of its width.
    """
    _on_tile(_fetch, _READ_ONLY, matrix, top, left, slot)


def store(slot: Ref, matrix: Ref, top: Index, left: Index) -> None:
    """The reverse of `fetch`, for a slot that this warpgroup has just written. It may then write it again."""
    _on_tile(_store, plgpu.RefType(), matrix, top, left, slot)


def fetch_entries(entries: Ref, slot: Ref) -> None:
    """Starts to copy a few 32-bit values, which are all within bounds. The block's first warpgroup does that."""
    plgpu.inline_mgpu(arg_types=(_READ_ONLY, plgpu.RefType()))(_fetch_entries)(entries, slot)


def commit() -> None:
    """Makes one batch of the fetches since the last, which may be none."""
    plgpu.inline_mgpu()(_commit)()


def wait(in_flight: int) -> None:
    """Waits until every warpgroup is here, and has all but its latest `in_flight` batches."""
    plgpu.inline_mgpu()(functools.partial(_wait, in_flight))()


def _on_tile(move: Callable[..., None], access: plgpu.RefType, matrix: Ref, top: Index, left: Index, slot: Ref) -> None:
    layout = plgpu.RefType(swizzled(slot.shape, slot.dtype).transforms)
    plgpu.inline_mgpu(arg_types=(access, _SCALAR, _SCALAR, layout))(move)(matrix, top, left, slot)


def _fetch(_: Any, *tile: Any) -> None:
    _for_each_piece(_FETCH, *tile)


def _store(_: Any, *tile: Any) -> None:
    mgpu.warpgroup_barrier()
    _for_each_piece(_STORE, *tile)
    mgpu.warpgroup_barrier()


def _for_each_piece(instruction: str, matrix: Any, top: Any, left: Any, slot: Any) -> None:
    """Here the slot is `[bands of 8 rows, strips, 8, the swizzle's width]`."""
    (rows, columns), (bands, strips, _, width) = matrix.type.shape, slot.type.shape
    item_bytes = SWIZZLE_BYTES // width
    row_bytes = matrix.type.get_strides_and_offset()[0][0] * item_bytes
    band_bytes, strip_bytes = (stride * item_bytes for stride in slot.type.get_strides_and_offset()[0][:2])
    lines = [_ADDRESSES.format(band_bytes=band_bytes, rows=rows, row_bytes=row_bytes, item_bytes=item_bytes)]
    for strip in range(strips):
        if strip == 0 or columns % (strips * width):
            lines.append(_NO_ROOM_PAST.format(columns=columns - strip * width))
        for row in range(0, 8 * bands, _ROWS_AT_ONCE):
            in_slot, in_matrix = row // 8 * band_bytes + strip * strip_bytes, row * row_bytes + strip * SWIZZLE_BYTES
            lines += [f"setp.le.s32 outside, room, {row};", instruction.format(slot=in_slot, matrix=in_matrix)]
    corner = top.registers.item(), left.registers.item()
    operands = mgpu_utils.memref_ptr(matrix), *corner, mgpu_utils.memref_ptr(slot)
    mgpu_utils.inline_ptx("\n".join(["{", *lines, "}"]), *operands)


def _fetch_entries(_: Any, entries: Any, slot: Any) -> None:
    code = _FETCH_ENTRIES.format(threads=slot.type.shape[0] // 4)
    mgpu_utils.inline_ptx(code, mgpu_utils.memref_ptr(entries), mgpu_utils.memref_ptr(slot))


def _commit(_: Any) -> None:
    mgpu_utils.inline_ptx("cp.async.commit_group;")


def _wait(in_flight: int, _: Any) -> None:
    mgpu_utils.inline_ptx(f"cp.async.wait_group {in_flight}; bar.sync 0;", convergent=True)

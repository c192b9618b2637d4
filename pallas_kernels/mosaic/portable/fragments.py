"""The operands of `mma` in registers.

`plgpu.load` gives the same, but keeps a dozen addresses in registers across a loop, and attention then spills.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import device
from pallas_kernels.mosaic.tile import Ref, swizzled

# Where, in the first square of 16 by 16 of the slot $1, the row lies that this thread points `ldmatrix` to. Two bits of
# the thread's number pick the square's lower and right half, and two may move its warp to another square.
_FIRST_ADDRESS = """{{
.reg .b32 thread, row, band, piece, warp;
mov.u32 thread, %tid.x;
and.b32 row, thread, 7;
bfe.u32 band, thread, {lower_bit}, 1;
bfe.u32 piece, thread, {right_bit}, 1;
bfe.u32 warp, thread, 5, 2;
mad.lo.u32 band, warp, {bands_per_warp}, band;
mad.lo.u32 piece, warp, {pieces_per_warp}, piece;
xor.b32 piece, piece, row;
mad.lo.u32 piece, row, 8, piece;
mul.lo.u32 piece, piece, 16;
mad.lo.u32 piece, band, {band_bytes}, piece;
add.u32 $0, piece, $1;
}}"""
_SQUARE = """{{
.reg .b32 address;
xor.b32 address, $4, {swizzled};
ldmatrix.sync.aligned.m8n8.x4{turned}.shared.b16 {{$0, $1, $2, $3}}, [address+{offset}];
}}"""


def load(slot: Ref, *, is_left: bool, transposed: bool = False) -> jax.Array:
    """An operand from a `swizzled` slot, or from its transpose. A left one has 64 rows."""
    layout = (plgpu.Layout.MMA_LHS if is_left else plgpu.Layout.MMA_RHS)(slot.dtype)
    operand = plgpu.ShapeDtypeStruct(slot.shape[::-1] if transposed else slot.shape, slot.dtype, layout)
    stored = plgpu.RefType(swizzled(slot.shape, slot.dtype).transforms)
    return plgpu.inline_mgpu(arg_types=(stored,), return_type=operand)(
        functools.partial(_load, is_left, transposed, operand)
    )(slot)


def as_left(sums: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds sums to a left operand. Every thread already holds the right elements, which Pallas does not know."""
    operand = plgpu.ShapeDtypeStruct(sums.shape, jnp.dtype(dtype), plgpu.Layout.MMA_LHS(dtype))
    rounded = plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=operand)
    return rounded(functools.partial(_round, operand))(sums)


def unpaired[T](carry: T) -> T:
    """A loop's carry with its sums, the matrices in it, as single floats. Only `paired` can make sense of those.

    From Blackwell on, LLVM would carry each pair of sums as one 64-bit value, and ptxas then spills some.
    """
    return jax.tree.map(functools.partial(_regrouped, into_pairs=False), carry)


def paired[T](carry: T) -> T:
    return jax.tree.map(functools.partial(_regrouped, into_pairs=True), carry)


def _regrouped(values: jax.Array, *, into_pairs: bool) -> jax.Array:
    if values.ndim != 2 or device.target_gpu().capability < (10, 0):
        return values
    singles, pairs = plgpu.Layout.WG_STRIDED(values.shape, vec_size=1), plgpu.Layout.WGMMA
    old, new = (singles, pairs) if into_pairs else (pairs, singles)
    result = plgpu.ShapeDtypeStruct(values.shape, values.dtype, new)
    return plgpu.inline_mgpu(arg_types=(old,), return_type=result)(functools.partial(_regroup, result))(values)


def _load(is_left: bool, transposed: bool, operand: Any, _: Any, slot: Any) -> Any:
    band_bytes, strip_bytes = (2 * stride for stride in slot.type.get_strides_and_offset()[0][:2])
    word, pair = mgpu_utils.dtype_to_ir_type(jnp.int32), operand.layout.to_mgpu().registers_element_type
    first_address = _FIRST_ADDRESS.format(
        lower_bit=3 + transposed,
        right_bit=4 - transposed,
        bands_per_warp=2 * (is_left and not transposed),
        pieces_per_warp=2 * (is_left and transposed),
        band_bytes=band_bytes,
    )
    address = mgpu_utils.inline_ptx(first_address, mgpu_utils.memref_ptr(slot), result_types=word)
    registers = []
    for square in np.ndindex(1 if is_left else operand.shape[0] // 16, operand.shape[1] // 16):
        down, across = square[::-1] if transposed else square
        code = _SQUARE.format(
            swizzled=across % 4 * 32,
            turned=".trans" * (is_left == transposed),
            offset=2 * down * band_bytes + across // 4 * strip_bytes,
        )
        words = mgpu_utils.inline_ptx(code, address, result_types=[word] * 4, has_side_effects=True, convergent=True)
        registers += [mgpu_utils.bitcast(each, pair(slot.type.element_type)) for each in words]
    return _from_registers(operand, registers)


def _round(operand: Any, _: Any, sums: Any) -> Any:
    return _from_registers(operand, list(sums.astype(mgpu_utils.dtype_to_ir_type(operand.dtype)).registers.flat))


def _regroup(result: Any, _: Any, values: Any) -> Any:
    singles = [
        mgpu_utils.vector_slice(register, slice(place, place + 1))
        for register in values.registers.flat
        for place in range(register.type.shape[0])
    ]
    length = result.layout.to_mgpu().registers_element_type(values.mlir_dtype).shape[0]
    return _from_registers(result, list(map(mgpu_utils.vector_concat, itertools.batched(singles, length))))


def _from_registers(operand: Any, registers: list[Any]) -> Any:
    layout = operand.layout.to_mgpu()
    shaped = np.array(registers, dtype=object).reshape(layout.registers_shape(operand.shape))
    return mgpu.FragmentedArray(_registers=shaped, _layout=layout, _is_signed=None)

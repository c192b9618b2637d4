"""Teaches the Mosaic interpreter `plgpu.mma` and the PTX of `mosaic/portable`, through private JAX API.

A fetch spoils its slot at once and fills it only at the wait that covers it, so a wrong count gives wrong values.
"""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax._src.state import indexing

from pallas_kernels.mosaic.portable import copies, fragments

# For each warpgroup, its committed batches of copies, and last the open one.
_batches = collections.defaultdict(lambda: [[]])


def prepare_interpreter():
    interpreter = jaxpr_interpret.JaxprInterpreter
    arithmetic, inline = interpreter._interpret_arithmetic_primitive, interpreter._interpret_inline_mgpu_p

    def arithmetic_or_mma(self, eqn, get_invals):
        if eqn.primitive is not primitives.mma_p:
            return arithmetic(self, eqn, get_invals)
        sums, left, right = get_invals()
        return sums + left.astype(jnp.float32) @ right.astype(jnp.float32)

    def inline_or_stand_in(self, eqn, token, get_invals):
        function = eqn.params["mgpu_fn"]
        function, settings = getattr(function, "func", function), getattr(function, "args", ())
        if function.__module__ not in (copies.__name__, fragments.__name__):
            return inline(self, eqn, token, get_invals)
        values, count = get_invals(), eqn.params["pytree_args"].num_leaves
        views = eqn.params["pytree_ref_transforms"].unflatten(values[count:])
        operands = [value if view is None else (value, view) for value, view in zip(values, views, strict=False)]
        results = [jax.ShapeDtypeStruct(result.aval.shape, result.aval.dtype) for result in eqn.outvars]
        return _interpret(self, function, settings, token, operands, results)

    interpreter._interpret_arithmetic_primitive = arithmetic_or_mma
    interpreter._interpret_inline_mgpu_p = inline_or_stand_in


def _interpret(interpreter, function, settings, token, operands, results):
    if function is fragments._round:
        return token, [operands[0].astype(results[0].dtype)]
    where, stand_in = (interpreter.mesh_location, interpreter.thread), globals()[function.__name__]

    @gpu_callbacks.fail_on_exception
    def on_host(token, where, *operands):
        return token, stand_in(_Warpgroup(token, *where), *settings, *operands) or []

    token, results = callback.io_callback(on_host, (gpu_callbacks.TOKEN_SHAPE_DTYPE, results), token, where, *operands)
    if function is copies._wait:
        threads = 128 * interpreter.mesh.num_threads
        token = gpu_callbacks.call_named_barrier(token, *where, 0, num_threads=threads, sync=True)
    return token, results


class _Warpgroup:
    """Reads and writes, under the eyes of the race detector. A view is an allocation and its transforms."""

    def __init__(self, *place):
        self._place, self.batches = place, _batches[repr(place[-1])]

    def read(self, view):
        return np.array(gpu_callbacks._get(*self._place, *view)[1])

    def write(self, view, values):
        gpu_callbacks._swap(*self._place, *view, values, None)

    def start_copy(self, slot, values):
        self.write(slot, np.full_like(values, -7 if values.dtype == np.int32 else np.nan))
        self.batches[-1].append(functools.partial(self.write, slot, values))


def _shape_and_dtype(view):
    memory, key = gpu_callbacks._get_shared_memory(), gpu_callbacks.HostAllocationKey.from_array(view[0])
    transforms = jax.tree.map(int, gpu_callbacks._remove_noop_transforms(view[1]))
    return memory.access(key, transforms).shape, memory.buffer_shape_and_dtype(key).dtype


def _within(matrix, top, left, tile_shape):
    """The view of the part of a tile that lies within the matrix, or None, and that part's slices of the tile."""
    shape, corner = _shape_and_dtype(matrix)[0], (int(top), int(left))
    assert min(corner) >= 0, corner
    assert corner[1] % tile_shape[1] == 0, (corner, tile_shape)
    sizes = [min(size, end - start) for size, end, start in zip(tile_shape, shape, corner, strict=True)]
    if min(sizes) <= 0:
        return None, None
    part = indexing.NDIndexer(tuple(map(indexing.Slice, corner, sizes)), shape, ())
    return (matrix[0], (*matrix[1], part)), tuple(map(slice, sizes))


def _fetch(group, matrix, top, left, slot):
    values = np.zeros(*_shape_and_dtype(slot))
    part, inside = _within(matrix, top, left, values.shape)
    if part:
        values[inside] = group.read(part)
    group.start_copy(slot, values)


def _store(group, matrix, top, left, slot):
    values = group.read(slot)
    part, inside = _within(matrix, top, left, values.shape)
    if part:
        group.write(part, values[inside])


def _fetch_entries(group, entries, slot):
    if group._place[-1].warpgroup_id == 0:
        group.start_copy(slot, group.read(entries))


def _commit(group):
    group.batches.append([])


def _wait(group, in_flight):
    while len(group.batches) > in_flight + 1:
        for finish in group.batches.pop(0):
            finish()


def _load(group, is_left, transposed, operand, slot):
    values = group.read(slot)
    return [values.T if transposed else values]

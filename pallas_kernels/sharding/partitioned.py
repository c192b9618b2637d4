"""Executes a pass as a `custom_partitioning`: the compiler calls back with the shardings, and the plan is made then."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, Mesh

from pallas_kernels.sharding.call import Axes, Dims
from pallas_kernels.sharding.explicit import execute_by_types
from pallas_kernels.sharding.job import Job, Program
from pallas_kernels.sharding.passes import Inputs, Outputs, Pass
from pallas_kernels.sharding.plan import Layout, ShardPlan, layout_of


def open_axes(mesh: AbstractMesh) -> Axes:
    """The axes that can still split an array."""
    return tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes and mesh.shape[axis] > 1)


def execute_in_compiler(precision: str | None, job: Job, inputs: Inputs[jax.Array]) -> Outputs[jax.Array]:
    """`precision` is the caller's `default_matmul_precision`, whose context ends before the callback runs."""
    ranks: list[Any] = []
    # The pass on whole arrays only gives the outputs their types. The rule is asked for later, at lowering.
    whole, partition = functools.partial(execute_by_types, job), functools.partial(_partition, precision, job)
    outputs = _opaque(whole, partition, lambda *_: _sharding_rule(job, *ranks))(inputs)
    ranks += jax.tree.map(lambda x: x.ndim, (inputs, outputs))
    return outputs


def _sharding_rule(job: Job, inputs: Inputs[int], outputs: Outputs[int]) -> str:
    """Tells the compiler which dimensions are split alike. A gradient lies as its operand does."""
    call, batch = job.call, tuple(f"mapped{level}" for level in range(job.vmaps))

    def factors(array: str, leading: Dims, dims: Dims, rank: int) -> str:
        # A weight's split of a hidden dimension, or of one that stays whole, must not spread to the activations.
        activation = array == "operand0" or not array.startswith("operand")
        shared = (call.splittable - call.hidden).union(call.operands[0] if activation else ()) - {"_"}
        dims += ("_",) * (rank - len(leading) - len(dims))
        return " ".join([*leading, *(dim if dim in shared else f"{array}_{i}" for i, dim in enumerate(dims))])

    def entries(role: str, ranks: Sequence[int | None], kinds: Sequence[Any] = ()) -> list[str]:
        dims = {"operand": call.operands, "result": call.results, "kept": call.kept}[role]
        return [
            factors(f"{role}{i}", kinds[i].select(batch) if kinds else batch, dims[i], rank)
            for i, rank in enumerate(ranks)
            if rank is not None
        ]

    left = chain(*map(entries, ("operand", "result", "kept"), inputs, job.kinds))
    right = chain(*map(entries, ("result", "operand", "kept"), outputs))
    return f"{', '.join(left)} -> {', '.join(right)}"


def _partition(precision: str | None, job: Job, _: Any, arguments: Any, outputs: Outputs[Any]) -> tuple[Any, ...]:
    (inputs,) = arguments
    read = functools.partial(_layout, job.mesh)
    placement = job.place(inputs, read)
    kept = zip(inputs.kept, jax.tree.leaves(placement.in_specs.kept), strict=True)
    if any(read(array) != layout_of(spec, array.ndim) for array, spec in kept):
        # Under sequence parallelism the compiler may store residuals split otherwise. Recomputing beats moving them.
        placement = dataclasses.replace(job, run=functools.partial(_without_residuals, job.run)).place(inputs, read)
    if not inputs.cotangents:
        placement.plan.report_gathers()
    axes: tuple[Any, ...] = open_axes(job.mesh)
    open_mesh = AbstractMesh(tuple(job.mesh.shape[axis] for axis in axes), axes)

    def shardings(arrays: Any, specs: Any) -> Any:
        return jax.tree.map(
            lambda spec, array: None if array is None else jax.NamedSharding(open_mesh, spec), specs, arrays
        )

    def on_shard(shards: Inputs[jax.Array]) -> Outputs[jax.Array]:
        mesh = _manual_but_for_a_unit_axis(job.mesh, jax.tree.leaves(inputs)[0].sharding.device_set)
        typed = jax.shard_map(_opaque(placement.on_shard), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_matmul_precision(precision):
            return typed(shards)

    return job.mesh, on_shard, shardings(outputs, placement.out_specs), (shardings(inputs, placement.in_specs),)


def _manual_but_for_a_unit_axis(mesh: AbstractMesh, devices: Iterable[jax.Device]) -> Mesh:
    """A mesh on which `shard_map` moves nothing, and only turns on the types that gradients of collectives need."""
    grid = np.reshape(np.array(sorted(devices, key=lambda device: device.id)), (*mesh.axis_sizes, 1))
    types = (AxisType.Manual,) * len(mesh.axis_names) + (AxisType.Auto,)
    return Mesh(grid, (*mesh.axis_names, "pallas_kernels_unit"), axis_types=types)


def _without_residuals(run: Pass, plan: ShardPlan, inputs: Inputs[jax.Array]) -> Outputs[jax.Array]:
    return run(plan, inputs._replace(kept=()))


def _layout(mesh: AbstractMesh, array: Any) -> Layout:
    if isinstance(array.sharding, jax.NamedSharding):
        return layout_of(array.sharding.spec, array.ndim)
    # Inside shard_map the compiler gives no names, but only one axis is open.
    (axis,) = open_axes(mesh)
    pieces = array.sharding.shard_shape((mesh.shape[axis],) * array.ndim)
    return tuple((axis,) if piece == 1 else () for piece in pieces)


def _opaque(program: Program, partition: Any = None, sharding_rule: Any = None) -> Program:
    """`program` as one operation, which on a manual mesh is lowered in place.

    The compiler's callback refuses both constants and the mutable buffers of in-place kernels. `jit` hides the
    former, and `custom_partitioning` the latter.
    """
    operation = custom_partitioning(lambda inputs: jax.jit(program)(inputs))
    operation.def_partition(partition, sharding_rule=sharding_rule)
    return operation

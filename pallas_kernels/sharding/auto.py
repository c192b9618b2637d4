"""Runs a call on a mesh with Auto axes, where only the compiler knows how the operands lie."""

import functools
import logging
from collections.abc import Callable

import jax
from jax.experimental import io_callback
from jax.extend.core import Jaxpr, subjaxprs
from jax.sharding import AbstractMesh, AxisType

from pallas_kernels.sharding.call import Arrays, Call
from pallas_kernels.sharding.explicit import execute_by_types, plan_from_types, run_explicit
from pallas_kernels.sharding.job import launch
from pallas_kernels.sharding.partitioned import execute_in_compiler, open_axes
from pallas_kernels.sharding.passes import Inputs, run_in_passes, values
from pallas_kernels.sharding.plan import spec_of

_logger = logging.getLogger("pallas_kernels")


def run_auto(call: Call, mesh: AbstractMesh, operands: Arrays) -> Arrays:
    if obstacle := _obstacle(call, mesh, operands):
        _logger.warning(
            "%s gathers its arrays over the Auto mesh axes %s, because %s.", call.op, mesh.auto_axes, obstacle
        )
        return run_explicit(call, mesh, operands)
    return _with_auto_axes(_leave_to_compiler, call, mesh, operands)


def run_empty(call: Call, mesh: AbstractMesh, operands: Arrays) -> Arrays:
    """Runs a call with an empty operand as plain JAX, since XLA can crash on a `shard_map` of one."""

    def run(call: Call, mesh: AbstractMesh, operands: Arrays) -> Arrays:
        return plan_from_types(call, mesh, operands).compute(operands)

    return _with_auto_axes(run, call, mesh, operands)


def _with_auto_axes(
    run: Callable[[Call, AbstractMesh, Arrays], Arrays], call: Call, mesh: AbstractMesh, operands: Arrays
) -> Arrays:
    if not mesh.explicit_axes:
        return run(call, mesh, operands)
    plan = plan_from_types(call, mesh, operands)
    types = tuple(AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types)
    all_auto = mesh.update(axis_types=types)
    with jax.sharding.use_abstract_mesh(all_auto):
        # Resharding over Auto axes changes the type alone.
        results = run(call, all_auto, jax.reshard(operands, jax.P()))
    return tuple(jax.reshard(result, spec_of(plan.final(index))) for index, result in enumerate(results))


def _leave_to_compiler(call: Call, mesh: AbstractMesh, operands: Arrays) -> Arrays:
    execute = functools.partial(execute_in_compiler, jax.config.jax_default_matmul_precision)

    def retyped(array: jax.Array) -> jax.Array:
        # JAX may skip a reshard that changes only the axes' types on the way to a backward pass.
        is_explicit = jax.typeof(array).sharding.mesh.explicit_axes
        return jax.reshard(array, jax.NamedSharding(mesh, jax.P())) if is_explicit else array

    return run_in_passes(
        call, lambda run, inputs: launch(execute, call, mesh, run, jax.tree.map(retyped, inputs)), operands
    )


def _obstacle(call: Call, mesh: AbstractMesh, operands: Arrays) -> str | None:
    """Why the compiler's callback cannot build this call, and what the user can do about it."""
    if mesh.manual_axes and len(open_axes(mesh)) > 1:
        # The callback would see the devices renumbered, in an order that it is not told.
        return "inside shard_map it can follow only one open axis. Make these axes manual too, or Explicit"
    if jax.config.jax_compilation_cache_dir and jax.config.jax_remove_custom_partitioning_ptr_from_cache_key:
        # The callback's address is all that tells two calls apart, so one would get the other's program.
        return (
            "the compilation cache would confuse its calls. Turn off "
            "jax_remove_custom_partitioning_ptr_from_cache_key, or make these axes Explicit"
        )
    traced = jax.make_jaxpr(functools.partial(launch, execute_by_types, call, mesh, values))(Inputs(operands))
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        return "its function closes over traced arrays. Pass them as arguments, or make these axes Explicit"
    if _calls_host(traced.jaxpr):
        return "it calls back to Python, as interpreted kernels do. Use shard_map, or make these axes Explicit"
    return None


def _calls_host(jaxpr: Jaxpr) -> bool:
    """An interpreted kernel shows only by its effects, and a pure callback only by its primitive."""
    known = _callbacks()
    primitives = {eqn.primitive for eqn in known.eqns}
    found = any(effect in known.effects for effect in jaxpr.effects) or any(
        e.primitive in primitives for e in jaxpr.eqns
    )
    return found or any(map(_calls_host, subjaxprs(jaxpr)))


@functools.cache
def _callbacks() -> Jaxpr:
    # Without a traced argument, `jax.ensure_compile_time_eval` would run them and leave nothing to see.
    def every_kind(traced: jax.Array) -> None:
        jax.pure_callback(print, None, traced)
        for ordered in (False, True):
            io_callback(print, None, traced, ordered=ordered)
            jax.debug.callback(print, traced, ordered=ordered)

    return jax.make_jaxpr(every_kind)(0).jaxpr

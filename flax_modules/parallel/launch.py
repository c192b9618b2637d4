"""Runs a layer's per-device function in a `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from flax_modules.parallel import collectives

type Spec = tuple[tuple[str, ...], ...]
"""For each axis of an array, the mesh axes that split it, major to minor."""


class Gather(NamedTuple):
    axis: str
    dim: int
    invariant: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """An array, how it is split on entering the `shard_map`, and the gathers that follow.

    Gathering inside rather than resharding outside makes the gradient a reduce-scatter, not an all-reduce.
    """

    value: Any
    spec: Spec = dataclasses.field(metadata={"static": True})
    gathers: tuple[Gather, ...] = dataclasses.field(default=(), metadata={"static": True})


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


def explicit_spec(x: jax.Array) -> Spec:
    """How the Explicit axes split `x`."""
    entries = jax.typeof(x).sharding.spec.partitions
    return tuple(() if names is None else (names,) if isinstance(names, str) else names for names in entries)


def reshard(x: jax.Array, mesh: AbstractMesh, spec: Spec) -> jax.Array:
    """Moves `x` to `spec` as far as Explicit axes go; XLA sees to the Auto ones."""
    if not mesh.explicit_axes:
        return x
    explicit = tuple(tuple(name for name in names if name in mesh.explicit_axes) for names in spec)
    return jax.reshard(x, NamedSharding(mesh, partition_spec(explicit)))


def run_here(fn: Callable[..., Any], operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
    def gathered(operand: Operand) -> jax.Array:
        value = operand.value
        for axis, dim, invariant in operand.gathers:
            value = collectives.all_gather(value, axis, dim, invariant=invariant)
        return value

    return fn(*map_operands(gathered, operands), **options)


# The jit serves eager callers, for whom a bare shard_map would compile every primitive on every call.
@functools.partial(jax.jit, static_argnames=("fn", "options", "mesh", "out_specs"))
def run_on_shards(
    fn: Callable[..., Any],
    operands: tuple[Any, ...],
    options: tuple[tuple[str, Hashable], ...],
    mesh: AbstractMesh,
    out_specs: Any,
) -> Any:
    def placed(operand: Operand) -> Operand:
        return dataclasses.replace(operand, value=reshard(operand.value, mesh, operand.spec))

    in_specs = map_operands(lambda operand: dataclasses.replace(operand, value=partition_spec(operand.spec)), operands)
    # No names means all of them, less any that an enclosing vmap has taken.
    remaining = set(mesh.axis_names) - set(mesh.manual_axes) if mesh.manual_axes else set()

    def on_shard(*shards: Any) -> Any:
        return run_here(fn, shards, dict(options))

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            # JAX cannot lower the residuals of a nested shard_map, so that one saves only its inputs.
            jax.checkpoint(on_shard) if mesh.manual_axes else on_shard,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=remaining,
        )(*map_operands(placed, operands))


def map_operands(fn: Callable[[Operand], Any], operands: Any) -> Any:
    return jax.tree.map(fn, operands, is_leaf=lambda node: isinstance(node, Operand))

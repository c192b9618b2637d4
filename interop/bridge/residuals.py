"""Finds the values saved for a backward pass that are only views of a call's inputs or outputs.

A compiled program returns each result in a buffer of its own. Were the forward program to return all it saves, it
would copy every weight and activation that the backward pass reads.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

_RESHAPES = frozenset({"reshape", "squeeze", "broadcast_in_dim", "copy", "stop_gradient", "name"})


@dataclasses.dataclass(frozen=True)
class _Transpose:
    shape: tuple[int, ...]
    permutation: tuple[int, ...]


# A value, as the variable that it views and the transposes between the two. Reshapes need no record.
_Origin = tuple[object, tuple[_Transpose, ...]]


@dataclasses.dataclass(frozen=True)
class View:
    """How to rebuild one residual from the saved value number `source`."""

    source: int
    transposes: tuple[_Transpose, ...]
    shape: tuple[int, ...]

    def of(self, array: jax.Array) -> jax.Array:
        for step in self.transposes:
            array = array.reshape(step.shape).transpose(step.permutation)
        return array.reshape(self.shape)


def find_views(jaxpr: Any, output_count: int) -> tuple[list[View], list[int]]:
    """Plans what to save for a jaxpr that returns `output_count` outputs and then its residuals.

    Returns:
      A view for each residual, and the positions of the residuals that need buffers of their own. A view's source
      counts through the inputs, the outputs and those buffers, in that order.
    """
    inputs: list[_Origin] = [(object(), ()) for _ in jaxpr.invars]
    results = _trace_origins(jaxpr, inputs)
    sources: dict[_Origin, int] = {}
    for index, origin in enumerate(inputs + results[:output_count]):
        sources.setdefault(origin, index)
    views: list[View] = []
    own: list[int] = []
    for position, (root, transposes) in enumerate(results[output_count:]):
        shape = jaxpr.outvars[output_count + position].aval.shape
        if (root, ()) in sources:
            views.append(View(sources[root, ()], transposes, shape))
            continue
        if (root, transposes) not in sources:
            sources[root, transposes] = len(inputs) + output_count + len(own)
            own.append(position)
        views.append(View(sources[root, transposes], (), shape))
    return views, own


def _trace_origins(jaxpr: Any, inputs: Sequence[_Origin]) -> list[_Origin]:
    # By identity, because literals cannot be hashed.
    origins = {id(variable): origin for variable, origin in zip(jaxpr.invars, inputs, strict=True)}

    def origin_of(variable: object) -> _Origin:
        return origins.setdefault(id(variable), (object(), ()))

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [origin_of(variable) for variable in equation.invars]
        if name == "jit":
            found = _trace_origins(equation.params["jaxpr"].jaxpr, operands)
        elif name == "transpose":
            root, transposes = operands[0]
            step = _Transpose(equation.invars[0].aval.shape, tuple(equation.params["permutation"]))
            found = [(root, (*transposes, step))]
        elif _only_reshapes(equation):
            found = operands[:1]
        else:
            continue
        origins.update(zip(map(id, equation.outvars), found, strict=True))
    return [origin_of(variable) for variable in jaxpr.outvars]


def _only_reshapes(equation: Any) -> bool:
    if equation.primitive.name not in _RESHAPES:
        return False
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        return False
    axes = list(equation.params.get("broadcast_dimensions", ()))
    same_size = math.prod(equation.invars[0].aval.shape) == math.prod(equation.outvars[0].aval.shape)
    return same_size and axes == sorted(axes)

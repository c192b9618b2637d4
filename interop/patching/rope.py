"""Modules that call a rotary function, which is one that takes `cos` and `sin`."""

import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from interop.patching import rotation, trial
from interop.patching.forward import Forward
from pallas_kernels import Implementation

_USUAL_NAMES = re.compile("apply_.*(rotary|rope)")


def forward(module: Any, implementation: Implementation | None, /, *args: Any, **kwargs: Any) -> Any:
    stock = type(module).forward
    return (_with_our_rope(stock, implementation) or stock)(module, *args, **kwargs)


def resembles(module: nn.Module) -> bool:
    stock = inspect.unwrap(type(module).forward)
    return inspect.isfunction(stock) and (bool(_rotary_names(stock)) or any(map(_USUAL_NAMES.search, _names(stock))))


def fit(module: nn.Module) -> Forward:
    stock = inspect.unwrap(type(module).forward)
    if _with_our_rope(type(module).forward, None) is None:
        raise trial.Unfit("its forward does not directly call a function of cos and sin")
    names = _rotary_names(stock)
    for name in names:
        if _is_replaced(stock.__globals__, name):
            raise trial.Unfit(f"something else has replaced {name}")
    # A module with two such functions picks one by its settings, and the report must hold whichever that is.
    for name in names:
        if not rotation.can_match(stock.__globals__[name]):
            raise trial.Unfit(f"its {name} is another rotation")
    return forward


def _names(function: types.FunctionType) -> tuple[str, ...]:
    return function.__code__.co_names


def _rotary_names(function: types.FunctionType) -> list[str]:
    return [name for name in _names(function) if rotation.takes_tables(function.__globals__.get(name))]


def _is_replaced(namespace: dict[str, Any], name: str) -> bool:
    """Someone's wrapper may give the same values, and still be there to do something else."""
    home = getattr(namespace[name], "__module__", None) or ""
    return namespace.get("__name__", "").startswith("transformers.") and not home.startswith(
        ("transformers.", "kernels.")
    )


@torch.compiler.disable
@functools.cache
def _with_our_rope(function: Any, implementation: Implementation | None) -> Callable[..., Any] | None:
    """A copy of `function`, decorators included, that finds our rotary functions among its globals.

    Other models share the real globals. None if the function does not look a rotary function up there.
    """
    if not isinstance(function, types.FunctionType):
        return None
    namespace, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        old, ours = types.CellType(inner), _with_our_rope(inner, implementation)
        if ours is None or closure is None or old not in closure:
            return None
        closure = tuple(types.CellType(ours) if cell == old else cell for cell in closure)
    elif names := _rotary_names(function):
        namespace = namespace | {name: functools.partial(_rotate, namespace, name, implementation) for name in names}
    else:
        return None
    copy = types.FunctionType(function.__code__.replace(), namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@torch.compiler.disable
def _rotate(
    namespace: dict[str, Any], name: str, implementation: Implementation | None, /, *args: Any, **kwargs: Any
) -> Any:
    if _is_replaced(namespace, name) or not rotation.takes_tables(namespace[name]):
        return namespace[name](*args, **kwargs)
    return rotation.rotate(namespace[name], implementation, *args, **kwargs)

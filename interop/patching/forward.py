"""A `forward` for one module that acts as a method of its class would."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from pallas_kernels import Implementation

# (module, implementation, *the caller's arguments) -> its output
Forward = Callable[..., Any]


class PatchedForward:
    """Stands in for a bound method, which would tie the module into a cycle and so keep its weights after `del`.

    Accelerate rebinds `__func__` when it wraps a forward. It would close over any other callable, and a deep copy
    would then run the original's weights.
    """

    # With no `__dict__`, `functools.wraps` cannot hand `__func__` on to a wrapper, which Accelerate would then skip.
    __slots__ = ("__func__", "__weakref__", "_module", "_recipe", "_understudy")
    __name__ = "forward"

    def __init__(
        self,
        module: nn.Module,
        understudy: nn.Module,
        cls: type,
        part: Forward,
        implementation: Implementation | None,
    ) -> None:
        self._module, self._understudy, self._recipe = weakref.ref(module), understudy, (cls, part, implementation)
        self.__func__ = _function(cls, part, implementation)

    @classmethod
    def install(cls, module: nn.Module, part: Forward, implementation: Implementation | None) -> None:
        vars(module).pop("forward", None)
        module.forward = cls(module, copy.copy(module), type(module), part, implementation)

    @property
    def __self__(self) -> nn.Module:
        if (module := self._module()) is not None:
            return module
        # The forward has outlived its module. The shallow copy shares its parameters and children, but not its mode.
        self._understudy.training = next(self._understudy.children(), self._understudy).training
        return self._understudy

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(functools.partial(self.__func__, None))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__self__, self._understudy, *self._recipe)


@functools.cache
def _function(cls: type[nn.Module], part: Forward, implementation: Implementation | None) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return part(self, implementation, *args, **kwargs)

    # Trainer and generate() read the signature to decide what to pass. Accelerate would undo a `functools.wraps`.
    stock = inspect.signature(cls.forward)
    added = [p for p in inspect.signature(part).parameters.values() if p.kind is p.KEYWORD_ONLY]
    parameters = sorted([*stock.parameters.values(), *added], key=lambda parameter: parameter.kind)
    forward.__signature__ = stock.replace(parameters=parameters)  # type: ignore[attr-defined]
    forward.__doc__ = cls.forward.__doc__
    return forward

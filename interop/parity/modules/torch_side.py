"""Runs the copy of the PyTorch module, and can hand each of its layers what the Flax layer received."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import torch

from interop.parity.check import evaluate
from interop.parity.modules import scales
from interop.parity.modules.pairing import Pairing
from interop.parity.modules.rounding import Jitter
from interop.parity.modules.trace import End, Site, Trace

# From a site and its value, the value to go on with and the factor to scale it by.
type ReplaceValue = Callable[[Site, torch.Tensor], tuple[torch.Tensor, float]]
type ReplaceGradient = Callable[[Site, torch.Tensor], torch.Tensor]


class TorchSide:
    def __init__(
        self, module: torch.nn.Module, fn: Callable[..., Any], pairing: Pairing, wrt: Collection[int] | None, seed: int
    ) -> None:
        self._module, self._fn, self._pairing, self._wrt, self._seed = module, fn, pairing, wrt, seed
        self._parameters = {pairing.gradient_name(name): pairing.tensors[name] for name in pairing.users}

    def run(
        self,
        inputs: Sequence[Any],
        order: Collection[str],
        replace_value: ReplaceValue | None = None,
        replace_gradient: ReplaceGradient | None = None,
        jitter: Jitter | None = None,
    ) -> Trace:
        """`order` is as in `evaluate`. `jitter` changes the weights, the inputs and what passes between layers."""
        hooks = _Hooks(replace_value, replace_gradient, jitter)

        def forward(*inputs: Any) -> Any:
            result = _without_caches(self._fn(self._module, *inputs))
            hooks.end_forward_pass(result)
            return result

        if jitter is not None:
            inputs = jax.tree.map_with_path(
                lambda path, leaf: jitter(leaf) if scales.is_activation(path, leaf, self._wrt) else leaf, tuple(inputs)
            )
        with contextlib.ExitStack() as stack:
            for path, counterparts in self._pairing.layers.items():
                for layer in {self._pairing.modules[counterpart] for counterpart in counterparts}:
                    before, after = functools.partial(hooks.before, path), functools.partial(hooks.after, path)
                    stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                    stack.enter_context(layer.register_forward_hook(after))
            for name, parameter in self._parameters.items():
                stack.enter_context(parameter.register_hook(functools.partial(hooks.trace.gradients.__setitem__, name)))
                if jitter is not None:
                    stack.enter_context(_holding(parameter, jitter(parameter)))
            hooks.trace.whole = evaluate(forward, inputs, self._wrt, self._seed, order, self._parameters)
        return hooks.trace


class _Hooks:
    def __init__(
        self, replace_value: ReplaceValue | None, replace_gradient: ReplaceGradient | None, jitter: Jitter | None
    ) -> None:
        self.trace = Trace()
        self._replace_value, self._replace_gradient, self._jitter = replace_value, replace_gradient, jitter
        self._calls = collections.Counter[tuple[str, End]]()
        self._handed_on: dict[Site, tuple[torch.Tensor, float]] = {}
        self._is_backward = False

    def end_forward_pass(self, result: Any) -> None:
        self._is_backward = True
        for output in jax.tree.leaves(result):
            # A leaf would keep the hook after this run.
            if self._jitter and isinstance(output, torch.Tensor) and not output.is_leaf:
                output.register_hook(self._jitter)

    def before(self, path: str, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (x := _first_float([*args, *kwargs.values()])) is None:
            return None
        seen = self._pass(path, "input", x)
        return _replaced(args, x, seen), _replaced(kwargs, x, seen)

    def after(self, path: str, _: torch.nn.Module, __: Any, result: Any) -> Any:
        parts = (
            result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else [result]
        )
        y = _first_float(list(parts))
        return result if y is None else _replaced(result, y, self._pass(path, "output", y))

    def _pass(self, path: str, end: End, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_backward:
            # Checkpointing runs the layer again. Its value tells which call this repeats.
            calls = [Site(path, end, call) for call in range(self._calls[path, end])]
            alike = [site for site in calls if self.trace.values[site].shape == tensor.shape]
            site = min(alike, key=lambda site: torch.dist(self.trace.values[site], tensor.detach()).item())
        else:
            site = Site(path, end, self._calls[path, end])
            self._calls[path, end] += 1
            value = self.trace.values[site] = tensor.detach().clone()
            value, factor = self._replace_value(site, value) if self._replace_value else (value, 1.0)
            self._handed_on[site] = self._jitter(value) if self._jitter else value, factor
        return _Substitute.apply(tensor, *self._handed_on[site], functools.partial(self._pass_back, site))

    def _pass_back(self, site: Site, gradient: torch.Tensor) -> torch.Tensor:
        self.trace.gradients[site] = gradient.clone()
        gradient = self._replace_gradient(site, gradient) if self._replace_gradient else gradient
        return self._jitter(gradient) if self._jitter else gradient


class _Substitute(torch.autograd.Function):
    """Gives `value * factor`, with the derivative of `tensor * factor`."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, value: torch.Tensor, factor: float, on_gradient: Any) -> torch.Tensor:
        ctx.factor, ctx.on_gradient = factor, on_gradient
        # In the strides of `tensor`, which a later `view` may count on.
        return torch.empty_like(tensor).copy_(value * factor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.on_gradient(gradient) * ctx.factor, None, None, None


@contextlib.contextmanager
def _holding(parameter: torch.Tensor, value: torch.Tensor) -> Iterator[None]:
    original, parameter.data = parameter.data, value
    try:
        yield
    finally:
        parameter.data = original


def _first_float(leaves: list[Any]) -> torch.Tensor | None:
    tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.numel())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def _replaced(whole: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    if isinstance(whole, dict):
        for key in [key for key, part in whole.items() if part is old]:
            whole[key] = new
        return whole
    if isinstance(whole, tuple | list):
        return getattr(whole, "_make", type(whole))([new if part is old else part for part in whole])
    return new


def _without_caches(result: Any) -> Any:
    """transformers' models return their cache of keys and values beside the tensors."""

    def kept(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return jax.tree.map(kept, collections.OrderedDict(leaf))
        return leaf if isinstance(leaf, torch.Tensor | tuple | int | float) else None

    return jax.tree.map(kept, result)

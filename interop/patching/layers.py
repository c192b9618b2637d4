"""The patched norm, MLP and attention layers, and what keeps each of them from being patched."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from interop.bridge import exchange
from interop.nn import functional, layers, rotary
from pallas_kernels import Implementation

_ACTIVATION_CLASSES = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu_exact",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ROTARY = "apply_rotary_pos_emb"


def class_path(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def is_family(module: nn.Module, family: str) -> bool:
    # Sharding wrappers move a module into a subclass after it is patched.
    return any(cls.__name__.startswith(family) for cls in type(module).__mro__)


def is_gemma(module: nn.Module) -> bool:
    return is_family(module, "Gemma2")


def is_served(tensor: Tensor) -> bool:
    """Asked on every call, because a model can be cast, moved or sharded after it is patched."""
    return tensor.dtype in _DTYPES and (tensor.is_cuda or tensor.is_cpu) and exchange.holds_own_values(tensor)


def norm_obstacle(norm: Any) -> str | None:
    if exchange.holds_own_values(norm.weight) and norm.weight.dtype in _DTYPES:
        return None
    return f"its weight is a {type(norm.weight).__name__} of {norm.weight.dtype}"


def norm(module: Any, implementation: Implementation | None, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    # The families name the argument differently.
    (x,), gemma = (*args, *kwargs.values()), is_gemma(module)
    if not (is_served(x) and is_served(module.weight)):
        return type(module).forward(module, x)
    rounds_once = gemma or is_family(module, "GptOss")
    # The other norms widen their output to their weight's dtype. Without autocast, the next layer relies on that.
    widens = not rounds_once and torch.promote_types(x.dtype, module.weight.dtype) != x.dtype
    if widens and not torch.is_autocast_enabled(x.device.type):
        return type(module).forward(module, x)
    options = {"eps": module.eps, "offset": 1.0} if gemma else {"eps": module.variance_epsilon}
    options["casting_mode"] = "gemma" if rounds_once else "llama"
    return functional.rms_norm(x, module.weight, implementation=implementation, **options)


def mlp_obstacle(mlp: Any) -> str | None:
    if class_path(mlp.act_fn) not in _ACTIVATION_CLASSES:
        return f"its activation, {type(mlp.act_fn).__name__}, has no kernel"
    return "its activation has hooks or a forward of its own" if layers.is_intercepted(mlp.act_fn) else None


def activation_of(mlp: Any) -> str:
    return _ACTIVATION_CLASSES[class_path(mlp.act_fn)]


def mlp(module: Any, implementation: Implementation | None, /, x: Tensor, tiled: bool = False) -> Tensor:
    if mlp_obstacle(module) or not is_served(x):
        return type(module).forward(module, x)
    return layers.run_gated_mlp(module, activation_of(module), tiled, None, implementation, x)


def tiled_mlp(module: Any, implementation: Implementation | None, /, x: Tensor) -> Tensor:
    return mlp(module, implementation, x, tiled=True)


def attention_obstacle(attention: Any) -> str | None:
    forward = type(attention).forward
    if _with_our_rope(forward, None) is None:
        return f"its forward does not call {_ROTARY} directly"
    replaced = _is_replaced(inspect.unwrap(forward).__globals__[_ROTARY])
    return f"something else has replaced {_ROTARY}" if replaced else None


def attention(module: Any, implementation: Implementation | None, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(module).forward
    return (_with_our_rope(forward, implementation) or forward)(module, *args, **kwargs)


def _is_replaced(rotate: Callable[..., Any]) -> bool:
    # Where the `kernels` package is installed, transformers wraps its own function in one of that package's layers.
    return not getattr(rotate, "__module__", "").startswith(("transformers.", "kernels."))


@torch.compiler.disable
@functools.cache
def _with_our_rope(function: Any, implementation: Implementation | None) -> Callable[..., Any] | None:
    """A copy of `function`, decorators included, that finds our rotary function among its globals.

    Other models share the real globals. None if the function does not look the rotary function up there.
    """
    if not isinstance(function, types.FunctionType):
        return None
    namespace, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        old, ours = types.CellType(inner), _with_our_rope(inner, implementation)
        if ours is None or closure is None or old not in closure:
            return None
        closure = tuple(types.CellType(ours) if cell == old else cell for cell in closure)
    elif _ROTARY in function.__code__.co_names:
        namespace = namespace | {_ROTARY: functools.partial(_rotate, namespace, implementation)}
    else:
        return None
    copy = types.FunctionType(function.__code__.replace(), namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@torch.compiler.disable
def _rotate(
    namespace: dict[str, Any], implementation: Implementation | None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    # Our op gives no gradient to the tables, which learned frequencies need.
    if cos.requires_grad or not is_served(q) or _is_replaced(namespace[_ROTARY]):
        return namespace[_ROTARY](q, k, cos, sin)
    if 2 * cos.shape[-1] == q.shape[-1]:  # gpt-oss's tables hold each angle once
        cos, sin = cos.tile(2), sin.tile(2)
    return rotary.apply_rotary_pos_emb(q, k, cos, sin, implementation=implementation)

"""`accelerate`, which moves the layers of an existing Flax model onto the fused ops."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from flax_modules.acceleration import probe
from flax_modules.acceleration.probe import NotReproducibleError, ProjectionNames
from flax_modules.layers import arguments
from flax_modules.layers.mlp import GatedActivation
from flax_modules.layers.norm import RMSNorm
from pallas_kernels import Implementation

_DEFAULT_NAMES = ("gate_proj", "up_proj", "down_proj")
_OP_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


@dataclasses.dataclass(frozen=True)
class AccelerationReport:
    """By each layer's dotted path: the op that now runs it, or why it was left alone."""

    swapped: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = [f"swapped {path or 'the model'}: {op}" for path, op in self.swapped.items()]
        lines += [f"skipped {path or 'the model'}: {reason}" for path, reason in self.skipped.items()]
        return "\n".join(lines) or "found no nnx.RMSNorm, and no module of a class in gated_mlps"


def accelerate(
    model: nnx.Module,
    *,
    gated_mlps: Iterable[type] | Mapping[type, ProjectionNames] = (),
    implementation: Implementation | None = None,
) -> AccelerationReport:
    """Swaps, in place, every `nnx.RMSNorm` of `model` and every gated MLP of the given classes for a fused one.

    Parameters, their paths and their sharing stay as they are, so checkpoints and optimiser states still fit.

    Args:
      model: Any NNX module.
      gated_mlps: Your gated MLP classes. Each holds three `nnx.Linear`s named `gate_proj`, `up_proj` and `down_proj`;
        for other names, map the class to its (gate, up, down) names. A trial on a small copy finds the activation,
        and checks that the module computes nothing else.
      implementation: Passed to the ops.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass an nnx.Module.")
    arguments.known_implementation(implementation)
    classes = _projection_names(gated_mlps)
    report, swaps = AccelerationReport({}, {}), list[Callable[[], None]]()
    for parts, module in nnx.iter_modules(model):
        path = ".".join(map(str, parts))
        names = next((classes[cls] for cls in type(module).__mro__ if cls in classes), None)
        try:
            if isinstance(module, _SwappedRMSNorm) or isinstance(getattr(module, "_fusion", None), _Fusion):
                raise NotReproducibleError("it is swapped already")
            if isinstance(module, nnx.RMSNorm):
                _require_plain_norm(module)
                swaps.append(functools.partial(_swap_norm, module, implementation))
                report.swapped[path] = "rms_norm"
            elif names is not None:
                activation = probe.gated_activation(module, names)
                swaps.append(functools.partial(_swap_mlp, module, _Fusion(names, activation, implementation)))
                report.swapped[path] = f"gated_mlp with {activation}"
        except NotReproducibleError as reason:
            report.skipped[path] = str(reason)
    for swap in swaps:
        swap()
    return report


class _SwappedRMSNorm(RMSNorm, nnx.RMSNorm):
    """Keeps the stock formula for the calls that the op does not cover."""

    def __call__(self, x: ArrayLike, mask: jax.Array | None = None) -> jax.Array:
        x, scale = jnp.asarray(x), None if self.scale is None else self.scale[...]
        covered = x.shape[-1:] == (self.features,) and arguments.activations(x, self.dtype, scale).dtype in _OP_DTYPES
        return RMSNorm.__call__(self, x) if covered and mask is None else nnx.RMSNorm.__call__(self, x, mask)


@dataclasses.dataclass(frozen=True)
class _Fusion:
    names: ProjectionNames
    activation: GatedActivation
    implementation: Implementation | None


def _projection_names(gated_mlps: Iterable[type] | Mapping[type, ProjectionNames]) -> dict[type, ProjectionNames]:
    if isinstance(gated_mlps, type):
        gated_mlps = [gated_mlps]
    classes = dict(gated_mlps) if isinstance(gated_mlps, Mapping) else dict.fromkeys(gated_mlps, _DEFAULT_NAMES)
    for cls, names in classes.items():
        if not (isinstance(cls, type) and issubclass(cls, nnx.Module)):
            raise TypeError(f"gated_mlps holds {cls!r}; pass subclasses of nnx.Module.")
        if isinstance(names, str) or len(set(names)) != 3 or len(names) != 3:
            raise ValueError(f"gated_mlps[{cls.__name__}] is {names!r}; pass three attribute names: gate, up, down.")
    return {cls: (gate, up, down) for cls, (gate, up, down) in classes.items()}


def _require_plain_norm(norm: nnx.RMSNorm) -> None:
    if type(norm) is not nnx.RMSNorm:
        raise NotReproducibleError(f"{type(norm).__name__} is a subclass, which may compute something else")
    for option in ("reduction_axes", "feature_axes"):
        axes = getattr(norm, option)
        if (tuple(axes) if isinstance(axes, Iterable) else (axes,)) != (-1,):
            raise NotReproducibleError(f"{option}={axes!r}, and the op works on the last axis alone")
    if norm.axis_name is not None:
        raise NotReproducibleError(f"axis_name={norm.axis_name!r} averages over devices")
    if norm.promote_dtype is not inspect.signature(nnx.RMSNorm.__init__).parameters["promote_dtype"].default:
        raise NotReproducibleError("it sets promote_dtype")
    if norm.dtype is not None and jnp.dtype(norm.dtype) not in _OP_DTYPES:
        raise NotReproducibleError(f"its dtype is {jnp.dtype(norm.dtype)}, not float32, bfloat16 or float16")


# Changing an object's class, not the object, keeps every reference to it: in containers, shared, or the model itself.
def _swap_norm(norm: Any, implementation: Implementation | None) -> None:
    object.__setattr__(norm, "__class__", _SwappedRMSNorm)
    # Like Flax, the "gemma" mode scales in float32 and rounds once.
    norm._configure(norm.num_features, 0.0, "gemma", None, implementation)


def _swap_mlp(module: Any, fusion: _Fusion) -> None:
    is_pytree = not jax.tree_util.all_leaves([module])
    object.__setattr__(module, "__class__", _swapped_class(module.__class__, is_pytree))
    module._fusion = fusion


@functools.cache
def _swapped_class(cls: Any, is_pytree: bool) -> type:
    """A subclass of the user's, so that its other methods and attributes stay."""

    def call(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
        _, given = inspect.signature(cls.__call__).bind(self, *args, **kwargs).arguments.values()
        gate, up, down = (getattr(self, name) for name in self._fusion.names)
        # A layer wrapped since the swap, in an adapter say, must not be bypassed.
        if all(type(layer) is nnx.Linear for layer in (gate, up, down)):
            x = arguments.activations(given, gate.dtype, gate.kernel[...])
            if x.dtype in _OP_DTYPES:
                return probe.fused_call(x, gate, up, down, self._fusion.activation, self._fusion.implementation)
        return cls.__call__(self, given)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle finds a class by its name, which only the user's has.
        return _blank_swapped, (cls, is_pytree), *object.__reduce_ex__(self, 2)[2:]

    members = {"__call__": call, "__reduce_ex__": reduce, "__module__": __name__}
    return type(cls)(f"Accelerated{cls.__name__}", (cls,), members, pytree=is_pytree)


def _blank_swapped(cls: Any, is_pytree: bool) -> Any:
    return object.__new__(_swapped_class(cls, is_pytree))

"""Puts our kernels into one transformers model."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn

from interop.nn.layers import linear_obstacle
from interop.patching import causal_lm, experts, layers
from interop.patching.forward import Forward, PatchedForward
from pallas_kernels import Implementation
from pallas_kernels.internal import require_implementation

_logger = logging.getLogger("interop")


class _Part(NamedTuple):
    name: str
    forward: Forward
    obstacle: Callable[[Any], str | None]


# By how their classes' names end.
_KINDS = {
    "RMSNorm": _Part("rms_norm", layers.norm, layers.norm_obstacle),
    "Attention": _Part("rope", layers.attention, layers.attention_obstacle),
    "MLP": _Part("mlp", layers.mlp, layers.mlp_obstacle),
    "Experts": _Part("mlp", experts.forward, experts.obstacle),
    "ForCausalLM": _Part("loss", causal_lm.forward, causal_lm.obstacle),
}
_PARTS = tuple(dict.fromkeys(part.name for part in _KINDS.values()))
_FAMILIES = {name: name.lower() for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2")}
_FAMILIES |= {"Qwen3Moe": "qwen3_moe", "GptOss": "gpt_oss"}
# Exact classes only: a subclass may compute something else.
_KNOWN_CLASSES = {
    f"transformers.models.{package}.modeling_{package}.{family}{suffix}"
    for family, package in _FAMILIES.items()
    for suffix in _KINDS
}


@dataclasses.dataclass(frozen=True)
class PatchReport:
    """What `patch_model` did, by the names of `named_modules()`; the model itself is "".

    Attributes:
      patched: The part that each changed module now runs.
      skipped: Why a module, or a piece of one, was left as it was.
    """

    patched: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        parts = list(self.patched.values())
        counts = ", ".join(f"{part} x{parts.count(part)}" for part in _PARTS if part in parts)
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            names_by_reason.setdefault(reason, []).append(name or "the model")
        lines = [
            f"left alone: {first}{f' and {len(others)} more' if others else ''}: {reason}"
            for reason, (first, *others) in names_by_reason.items()
        ]
        return "\n".join([f"patched: {counts or 'nothing'}", *lines])


def patch_model(
    hf_model: nn.Module,
    *,
    parts: Collection[str] = _PARTS,
    tiled_mlp: bool = False,
    implementation: Implementation | None = None,
) -> PatchReport:
    """Makes a Llama, Mistral, Qwen2, Qwen3, Gemma 2, Qwen3-MoE or gpt-oss model run on our kernels, in place.

    Only the `forward` of this model's own modules changes; its classes, parameters and state dict do not. With the
    loss patched, a call with labels in training mode returns `logits=None`, as does one in a Trainer's evaluation
    that asks only for the loss. Pass `skip_logits=False` to get them, or `skip_logits=True` never to build them.

    Args:
      hf_model: A transformers model, or any module that holds one.
      parts: Which of "rms_norm", "rope", "mlp" and "loss" to patch. "mlp" includes experts.
      tiled_mlp: Run each MLP on a piece of the tokens at a time, trading time for memory. Experts are not tiled.
      implementation: "mosaic", "xla", or None for the fastest.

    Returns:
      What was patched, and what was left alone and why. The latter is also logged as a warning.
    """
    if not isinstance(hf_model, nn.Module):
        raise TypeError(f"hf_model has type {type(hf_model).__name__}; pass a loaded transformers model.")
    parts = (parts,) if isinstance(parts, str) else tuple(parts)
    if unknown := [part for part in parts if part not in _PARTS]:
        raise ValueError(f"parts holds {unknown}; choose from {list(_PARTS)}.")
    if tiled_mlp and "mlp" not in parts:
        raise ValueError(f"tiled_mlp=True has no effect with {parts=}; add 'mlp' to them.")
    require_implementation(implementation)

    report = PatchReport({}, {})
    for name, module in hf_model.named_modules():
        kind = _resembled_kind(module)
        if kind is None or _KINDS[kind].name not in parts:
            continue
        if obstacle := _obstacle(module, kind):
            report.skipped[name] = obstacle
            continue
        forward = layers.tiled_mlp if tiled_mlp and kind == "MLP" else _KINDS[kind].forward
        PatchedForward.install(module, forward, implementation)
        report.patched[name] = _KINDS[kind].name
        for child in ("gate_proj", "up_proj", "down_proj") if kind == "MLP" else ():
            if obstacle := linear_obstacle(getattr(module, child)):
                report.skipped[f"{name}.{child}".lstrip(".")] = f"it {obstacle}, so only the activation is ours"
    if not report.patched and not report.skipped and parts:
        report.skipped[""] = f"it holds no {' or '.join(parts)} layer of {', '.join(_FAMILIES)}"
    if report.skipped:
        _logger.warning("patch_model %s", report)
    return report


def _resembled_kind(module: nn.Module) -> str | None:
    names = [cls.__name__ for cls in type(module).__mro__]
    if "GptOssMLP" in names:  # it only holds the router and the experts
        return None
    return next((suffix for suffix in _KINDS if any(name.endswith(suffix) for name in names)), None)


def _obstacle(module: Any, kind: str) -> str | None:
    if layers.class_path(module) not in _KNOWN_CLASSES:
        return f"{type(module).__name__} is not transformers' own class for {', '.join(_FAMILIES)}"
    if "forward" in vars(module) and not isinstance(module.forward, PatchedForward):
        return "something else has replaced its forward"
    if not getattr(type(module).forward, "__module__", "").startswith("transformers."):
        return "something else has replaced the forward of its class"
    for parameter in module.parameters():
        if parameter.is_floating_point() and parameter.itemsize > 4:
            return f"its weights are {parameter.dtype}"
    return _KINDS[kind].obstacle(module)

"""Puts our kernels into one transformers model."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

from torch import nn

from interop.nn.layers import linear_obstacle
from interop.patching import break_even, causal_lm, experts, mlp, norm, rope, trial
from interop.patching.forward import Forward, PatchedForward
from pallas_kernels import Implementation
from pallas_kernels.internal import require_implementation

_logger = logging.getLogger("interop")


class _ModuleKind(NamedTuple):
    name: str
    part: str
    # Whether a module is worth a trial, and a reason if it fails.
    resembles: Callable[[Any], bool]
    # The forward that computes what the module does. It raises `trial.Unfit` if there is none.
    fit: Callable[[Any], Forward]


# A module is of the first kind that it resembles.
_KINDS = (
    _ModuleKind("loss", "loss", causal_lm.resembles, causal_lm.fit),
    _ModuleKind("rope", "rope", rope.resembles, rope.fit),
    _ModuleKind("experts", "mlp", experts.resembles, experts.fit),
    _ModuleKind("mlp", "mlp", mlp.resembles, mlp.fit),
    _ModuleKind("rms_norm", "rms_norm", norm.resembles, norm.fit),
)
_PARTS = ("rms_norm", "rope", "mlp", "loss")
_Patch = tuple[nn.Module, _ModuleKind, Forward]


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
    parts: Collection[str] | None = None,
    tiled_mlp: bool = False,
    implementation: Implementation | None = None,
) -> PatchReport:
    """Makes a transformers model run on our kernels, in place.

    A module is patched if a trial of a small stand-in shows that it computes what one of our ops does.

    Only the `forward` of this model's own modules changes; its classes, parameters and state dict do not. With the
    loss patched, a call with labels in training mode returns `logits=None`, as does one in a Trainer's evaluation
    that asks only for the loss. Pass `skip_logits=False` to get them, or `skip_logits=True` never to build them.

    A bridged call costs host time, so by default one that is too small to repay it runs the module's own code. So do
    the layers under `torch.compile`. Name `parts` or an `implementation` to run our ops on every call.

    Args:
      hf_model: A transformers model, or any module that holds one.
      parts: Which of "rms_norm", "rope", "mlp" and "loss" to patch, or None for each where it pays. "mlp" includes
        experts.
      tiled_mlp: Always run each MLP on a piece of the tokens at a time, trading time for memory. Experts are not
        tiled.
      implementation: "mosaic", "portable", "xla", or None for the fastest.

    Returns:
      What was patched, and what was left alone and why. The latter is also logged as a warning.
    """
    if not isinstance(hf_model, nn.Module):
        raise TypeError(f"hf_model has type {type(hf_model).__name__}; pass a loaded transformers model.")
    only_where_it_pays = parts is None and implementation is None
    parts = _PARTS if parts is None else (parts,) if isinstance(parts, str) else tuple(parts)
    if unknown := [part for part in parts if part not in _PARTS]:
        raise ValueError(f"parts holds {unknown}; choose from {list(_PARTS)}.")
    if tiled_mlp and "mlp" not in parts:
        raise ValueError(f"tiled_mlp=True has no effect with {parts=}; add 'mlp' to them.")
    require_implementation(implementation)

    report = PatchReport({}, {})
    fitted: dict[Hashable, Forward | str] = {}
    patches: list[_Patch] = []
    for name, module in hf_model.named_modules():
        kind = next((kind for kind in _KINDS if kind.resembles(module)), None)
        if kind is None or kind.part not in parts:
            continue
        forward = _obstacle(module) or _fit_once(module, kind, fitted)
        if isinstance(forward, str):
            report.skipped[name] = forward
            continue
        if isinstance(forward, mlp.PatchedMLP):
            for child in forward.projections:
                if obstacle := linear_obstacle(getattr(module, child)):
                    report.skipped[f"{name}.{child}".lstrip(".")] = f"it {obstacle}, so only the activation is ours"
            forward = dataclasses.replace(forward, tiled=tiled_mlp)
        patches.append((module, kind, forward))
        report.patched[name] = kind.part
    for module, _, forward in _where_they_pay(hf_model, patches, tiled_mlp) if only_where_it_pays else patches:
        PatchedForward.install(module, forward, implementation)
    if not report.patched and not report.skipped and parts:
        report.skipped[""] = f"it holds no {' or '.join(parts)} layer"
    if report.skipped:
        _logger.warning("patch_model %s", report)
    return report


def _where_they_pay(hf_model: nn.Module, patches: list[_Patch], tiled_mlp: bool) -> Iterator[_Patch]:
    modules: list[Any] = list(hf_model.modules())
    heads = {module.get_output_embeddings() for module in modules if causal_lm.resembles(module)}
    body = [module for module in modules if module not in heads]
    fewest = break_even.fewest_elements(body, [kind.name for _, kind, _ in patches], ["mlp"] * tiled_mlp)
    for module, kind, forward in patches:
        if isinstance(forward, causal_lm.PatchedCausalLM):
            classes, width = module.get_parameter(f"{forward.head}.weight").shape
            fewest_tokens = min(fewest["loss"] // width, break_even.MOST_UNFUSED_LOGITS // classes)
            forward = dataclasses.replace(forward, fewest_tokens=fewest_tokens)
        elif kind.name in fewest:
            forward = break_even.WhereItPays(forward, trial.inputs_of(module)[0].name, fewest[kind.name])
        yield module, kind, forward


def _obstacle(module: Any) -> str | None:
    if "forward" in vars(module) and not isinstance(module.forward, PatchedForward):
        return "something else has replaced its forward"
    home = getattr(type(module).forward, "__module__", None) or ""
    if type(module).__module__.startswith("transformers.") and not home.startswith(("transformers.", "torch.")):
        return "something else has replaced the forward of its class"
    for parameter in module.parameters():
        if parameter.is_floating_point() and parameter.itemsize > 4:
            return f"its weights are {parameter.dtype}"
    return None


def _fit_once(module: nn.Module, kind: _ModuleKind, known: dict[Hashable, Forward | str]) -> Forward | str:
    key = trial.fingerprint(module)
    if key not in known:
        try:
            known[key] = trial.run(kind.fit, module)
        except trial.Unfit as reason:
            known[key] = str(reason)
    return known[key]

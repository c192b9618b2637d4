"""Puts our kernels into one transformers model."""

import dataclasses
import functools
import logging
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from interop.bridge import exchange
from interop.nn import functional, layers, losses
from pallas_kernels import Implementation

_logger = logging.getLogger("interop")

_PARTS = {"rms_norm": "RMSNorm", "rope": "Attention", "mlp": "MLP", "loss": "ForCausalLM"}
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2")
# Exact classes only: a subclass may compute something else.
_KNOWN_CLASSES = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}{suffix}": part
    for family in _FAMILIES
    for part, suffix in _PARTS.items()
}
_ACTIVATION_CLASSES = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu_exact",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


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
    parts: Collection[str] = tuple(_PARTS),
    tiled_mlp: bool = False,
    implementation: Implementation | None = None,
) -> PatchReport:
    """Makes a Llama, Mistral, Qwen2, Qwen3 or Gemma 2 model run on our kernels, in place.

    Only the `forward` of this model's own modules changes; its classes, parameters and state dict do not. With the
    loss patched, a call with labels in training mode returns `logits=None`; pass `skip_logits=False` to get them, or
    `skip_logits=True` to do without them in evaluation too.

    Args:
      hf_model: A transformers model, or any module that holds one.
      parts: Which of "rms_norm", "rope", "mlp" and "loss" to patch.
      tiled_mlp: Run each MLP on a piece of the tokens at a time, trading time for memory.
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
    if implementation not in (None, "mosaic", "xla"):
        raise ValueError(f"implementation={implementation!r} is unknown; pass 'mosaic', 'xla' or None.")

    report = PatchReport({}, {})
    forwards: dict[str, Callable[..., Any]] = {
        "rms_norm": _norm,
        "rope": _attention,
        "mlp": _tiled_mlp if tiled_mlp else _mlp,
        "loss": _causal_lm,
    }
    for name, module in hf_model.named_modules():
        part = _KNOWN_CLASSES.get(_class_path(module)) or _resembled_part(module)
        if part is None or part not in parts:
            continue
        if obstacle := _obstacle(module, part):
            report.skipped[name] = obstacle
            continue
        # Unlike a bound method, a partial follows its module through deepcopy and pickle.
        module.forward = functools.partial(forwards[part], module, implementation)
        report.patched[name] = part
        for child in ("gate_proj", "up_proj", "down_proj") if part == "mlp" else ():
            if obstacle := layers.linear_obstacle(getattr(module, child)):
                report.skipped[f"{name}.{child}".lstrip(".")] = f"it {obstacle}, so only the activation is ours"
    if not report.patched and not report.skipped and parts:
        report.skipped[""] = f"it holds no {' or '.join(parts)} layer of {', '.join(_FAMILIES)}"
    if report.skipped:
        _logger.warning("patch_model %s", report)
    return report


def _class_path(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _resembled_part(module: nn.Module) -> str | None:
    names = [cls.__name__ for cls in type(module).__mro__]
    return next((part for part, suffix in _PARTS.items() if any(name.endswith(suffix) for name in names)), None)


def _obstacle(module: Any, part: str) -> str | None:
    if _class_path(module) not in _KNOWN_CLASSES:
        return f"{type(module).__name__} is not transformers' own class for {', '.join(_FAMILIES)}"
    own_forward = vars(module).get("forward")
    if own_forward is not None and getattr(getattr(own_forward, "func", None), "__module__", None) != __name__:
        return "something else has replaced its forward"
    if not getattr(type(module).forward, "__module__", "").startswith("transformers."):
        return "something else has replaced the forward of its class"
    for parameter in module.parameters():
        if parameter.is_floating_point() and parameter.itemsize > 4:
            return f"its weights are {parameter.dtype}"
    if part == "rms_norm" and not (exchange.holds_own_values(module.weight) and module.weight.dtype in _DTYPES):
        return f"its weight is a {type(module.weight).__name__} of {module.weight.dtype}"
    if part == "mlp" and (obstacle := _activation_obstacle(module)):
        return obstacle
    if part == "rope" and "apply_rotary_pos_emb" not in type(module).forward.__code__.co_names:
        return "its forward does not call apply_rotary_pos_emb directly"
    return _loss_obstacle(module) if part == "loss" else None


def _activation_obstacle(mlp: Any) -> str | None:
    if _class_path(mlp.act_fn) not in _ACTIVATION_CLASSES:
        return f"its activation, {type(mlp.act_fn).__name__}, has no kernel"
    return "its activation has hooks or a forward of its own" if layers.is_intercepted(mlp.act_fn) else None


def _loss_obstacle(model: Any) -> str | None:
    if obstacle := layers.linear_obstacle(model.lm_head):
        return f"its lm_head {obstacle}"
    if model.loss_function not in (sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss, losses.causal_lm_loss):
        return "it has a loss_function of its own"
    return None


def _is_gemma(module: nn.Module) -> bool:
    # Sharding wrappers move a module into a subclass after it is patched.
    return any(cls.__name__.startswith("Gemma2") for cls in type(module).__mro__)


def _norm(norm: Any, implementation: Implementation | None, hidden_states: Tensor) -> Tensor:
    # All but Gemma's norm widen their output to their weight's dtype. Without autocast, the next layer relies on that.
    widens = torch.promote_types(hidden_states.dtype, norm.weight.dtype) != hidden_states.dtype
    if widens and not _is_gemma(norm) and not torch.is_autocast_enabled(hidden_states.device.type):
        return type(norm).forward(norm, hidden_states)
    options = (
        {"eps": norm.eps, "offset": 1.0, "casting_mode": "gemma"} if _is_gemma(norm) else {"eps": norm.variance_epsilon}
    )
    return functional.rms_norm(hidden_states, norm.weight, implementation=implementation, **options)


def _mlp(mlp: Any, implementation: Implementation | None, x: Tensor, tiled: bool = False) -> Tensor:
    if _activation_obstacle(mlp):
        return type(mlp).forward(mlp, x)
    return layers.run_gated_mlp(mlp, _ACTIVATION_CLASSES[_class_path(mlp.act_fn)], tiled, None, implementation, x)


def _tiled_mlp(mlp: Any, implementation: Implementation | None, x: Tensor) -> Tensor:
    return _mlp(mlp, implementation, x, tiled=True)


def _attention(attention: Any, implementation: Implementation | None, *args: Any, **kwargs: Any) -> Any:
    return _with_our_rope(type(attention).forward, implementation)(attention, *args, **kwargs)


@torch.compiler.disable
@functools.cache
def _with_our_rope(forward: Any, implementation: Implementation | None) -> Callable[..., Any]:
    """A copy of `forward` that finds our rotary function among its globals. Other models share the real globals."""
    rotary = functools.partial(functional.apply_rotary_pos_emb, implementation=implementation)
    namespace = forward.__globals__ | {"apply_rotary_pos_emb": rotary}
    copy = types.FunctionType(forward.__code__.replace(), namespace, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


# Trainer and generate() read this signature to decide what to pass, so it spells out the arguments.
def _causal_lm(
    model: Any,
    implementation: Implementation | None,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    use_cache: bool | None = None,
    logits_to_keep: int | Tensor = 0,
    *,
    skip_logits: bool | None = None,
    **kwargs: Any,
) -> Any:
    from transformers.modeling_outputs import CausalLMOutputWithPast

    inputs = {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "position_ids": position_ids,
        "past_key_values": past_key_values,
        "inputs_embeds": inputs_embeds,
        "use_cache": use_cache,
    }
    if skip_logits and labels is None and kwargs.get("shift_labels") is None:
        raise ValueError("skip_logits=True leaves nothing to return; pass labels or shift_labels too.")
    if skip_logits is None:
        skip_logits = model.training and labels is not None
    if skip_logits and (obstacle := _loss_obstacle(model)):
        _warn_once(f"The fused loss is off for this {type(model).__name__}, because {obstacle}.")
        skip_logits = False
        labels = kwargs["shift_labels"] if labels is None else labels
    if not skip_logits:
        return type(model).forward(model, **inputs, labels=labels, logits_to_keep=logits_to_keep, **kwargs)

    return_dict = kwargs.pop("return_dict", None)
    body = model.model(**inputs, **kwargs, return_dict=True)
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    loss = losses.causal_lm_loss(
        labels=labels,
        hidden_states=body.last_hidden_state[:, kept],
        lm_head_weight=model.lm_head.weight,
        lm_head_bias=model.lm_head.bias,
        final_logit_softcapping=model.config.final_logit_softcapping if _is_gemma(model) else None,
        implementation=implementation,
        **{key: kwargs[key] for key in ("num_items_in_batch", "ignore_index", "shift_labels") if key in kwargs},
    )
    output = CausalLMOutputWithPast(
        loss=loss, past_key_values=body.past_key_values, hidden_states=body.hidden_states, attentions=body.attentions
    )
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


_warn_once = functools.cache(_logger.warning)

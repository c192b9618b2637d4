"""The patched forward of a causal language model, which fuses the head with the loss."""

import functools
import inspect
import logging
import sys
import traceback
from typing import Any

import torch
from torch import Tensor

from interop.nn import layers, losses
from interop.patching.layers import is_gemma, is_served
from pallas_kernels import Implementation

_warn_once = functools.cache(logging.getLogger("interop").warning)
_LOSS_ARGUMENTS = ("num_items_in_batch", "ignore_index", "shift_labels")
# Packages that stand between Trainer and the model, and hand its output on without reading the logits.
_GO_BETWEENS = ("accelerate", "deepspeed", "interop", "peft", "torch", "transformers")


def obstacle(model: Any) -> str | None:
    if reason := layers.linear_obstacle(model.lm_head):
        return f"its lm_head {reason}"
    if model.loss_function not in (sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss, losses.causal_lm_loss):
        return "it has a loss_function of its own"
    return None


def forward(
    model: Any, implementation: Implementation | None, /, *args: Any, skip_logits: bool | None = None, **kwargs: Any
) -> Any:
    # Only what the caller passed is passed on, since transformers renames its arguments from time to time.
    stock = type(model).forward
    inputs = _by_name(stock, args, kwargs)
    labels, shift_labels = inputs.pop("labels", None), inputs.get("shift_labels")
    if skip_logits and labels is None and shift_labels is None:
        raise ValueError("skip_logits=True leaves nothing to return; pass labels or shift_labels too.")
    if skip_logits is None:
        skip_logits = labels is not None and (model.training or _trainer_asks_only_for_the_loss())
    # transformers computes a loss only if there are `labels`, although it then reads `shift_labels` in their place.
    labels = shift_labels if labels is None else labels
    if skip_logits and (reason := obstacle(model)):
        _warn_once(f"The fused loss is off for this {type(model).__name__}, because {reason}.")
        skip_logits = False
    if not skip_logits or not is_served(model.lm_head.weight):
        return stock(model, **inputs, labels=labels)

    return_dict, logits_to_keep = inputs.pop("return_dict", None), inputs.pop("logits_to_keep", 0)
    has_experts = hasattr(model, "router_aux_loss_coef")
    if has_experts and inputs.get("output_router_logits") is None:
        inputs["output_router_logits"] = model.config.output_router_logits
    body = model.model(**inputs, return_dict=True)
    loss = losses.causal_lm_loss(
        labels=labels,
        hidden_states=_kept(body.last_hidden_state, logits_to_keep),
        lm_head_weight=model.lm_head.weight,
        lm_head_bias=model.lm_head.bias,
        final_logit_softcapping=model.config.final_logit_softcapping if is_gemma(model) else None,
        implementation=implementation,
        **{key: inputs[key] for key in _LOSS_ARGUMENTS if key in inputs},
    )
    fields = {"loss": loss, **{key: value for key, value in body.items() if key != "last_hidden_state"}}
    if has_experts and inputs["output_router_logits"]:
        balancing_loss = sys.modules[stock.__module__].load_balancing_loss_func
        sizes = model.num_experts, model.num_experts_per_tok
        fields["aux_loss"] = balancing_loss(body.router_logits, *sizes, inputs.get("attention_mask"))
        fields["loss"] = loss + model.router_aux_loss_coef * fields["aux_loss"].to(loss.device)
    return _output(fields, has_experts, model.config.return_dict if return_dict is None else return_dict)


@torch.compiler.disable
def _by_name(stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    positional = list(inspect.signature(stock).bind(None, *args).arguments.items())[1:] if args else []
    return dict(**dict(positional), **kwargs)


def _kept(hidden_states: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """What transformers would give to the head, with the tokens flat. Only newer versions have the function."""
    if choose := getattr(sys.modules["transformers.modeling_utils"], "slice_logits_to_keep", None):
        return choose(hidden_states, logits_to_keep).flatten(0, -2)
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    return hidden_states[:, kept].flatten(0, -2)


@torch.compiler.disable
def _output(fields: dict[str, Any], has_experts: bool, return_dict: bool) -> Any:
    from interop.patching.output import MoeOutputWithoutLogits, OutputWithoutLogits

    output = (MoeOutputWithoutLogits if has_experts else OutputWithoutLogits)(**fields)
    return output if return_dict else output.to_tuple()


@torch.compiler.disable
def _trainer_asks_only_for_the_loss() -> bool:
    """Trainer passes `skip_logits=True` only to models that Liger has patched, so its wish is read from its frame.

    Any code of the user's on the way, such as a `compute_loss` of their own, might read the logits.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _GO_BETWEENS:
            return False
        if frame.f_code.co_qualname == "Trainer.prediction_step":
            return bool(frame.f_locals.get("prediction_loss_only"))
    return False

"""Draws the tensors of the post-training losses."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from interop import reference
from interop.reference.post_training import HEAD_OPTIONS

# Plain functions, which take no `implementation`.
OPS = ("dpo_loss", "simpo_loss", "cpo_loss", "orpo_loss", "kto_loss", "grpo_loss")
CONSTANTS = frozenset({"desirable", "advantages", "mask", "old_log_probs", "ref_log_probs", "sampler_weights"})
_PAIRS, _TOKENS = 67, (2, 67)

Draw = Callable[..., dict[str, Tensor]]


def completions(*names: str) -> Draw:
    def draw(normal: Any, *_: Any) -> dict[str, Tensor]:
        return {name: normal(_PAIRS) > 0 if name == "desirable" else -normal(_PAIRS).exp() for name in names}

    return draw


def rollouts(normal: Any, extras: tuple[str, ...], options: Mapping[str, Any]) -> dict[str, Tensor]:
    log_probs = -normal(*_TOKENS).exp()
    return {"log_probs": log_probs, "mask": normal(*_TOKENS) < 1} | _around(log_probs, normal, extras)


def with_rollouts(head: Draw) -> Draw:
    def draw(normal: Any, extras: tuple[str, ...], options: Mapping[str, Any]) -> dict[str, Tensor]:
        drawn = head(normal, extras, options)
        settings = {name: options[name] for name in options.keys() & HEAD_OPTIONS}
        return drawn | _around(reference.token_statistics(**drawn, **settings).log_prob, normal, extras)

    return draw


def with_teacher(head: Draw) -> Draw:
    def draw(normal: Any, extras: tuple[str, ...], options: Mapping[str, Any]) -> dict[str, Tensor]:
        drawn, hidden = head(normal, extras, options), 128
        layout, mask = options.get("weight_layout", "VH"), drawn.pop("labels") >= 0
        # Where the vocabulary is padded, the teacher's is padded further.
        classes = drawn["weight"].shape[layout.index("V")] + 21 * ("vocab_size" in options)
        weight = normal(classes, hidden) / hidden**0.5
        weight = weight if options.get("teacher_weight_layout", layout) == "VH" else weight.T.contiguous()
        optional = {"mask": mask, "teacher_bias": normal(classes) / 4}
        drawn |= {"teacher_x": normal(*mask.shape, hidden), "teacher_weight": weight}
        return drawn | {name: tensor for name, tensor in optional.items() if name in extras}

    return draw


def _around(log_probs: Tensor, normal: Any, extras: tuple[str, ...]) -> dict[str, Tensor]:
    shape = log_probs.shape
    optional = {
        # Far from the bounds of the clip, so that no rounding moves a token across one.
        "old_log_probs": log_probs + normal(*shape).round() / 2,
        "ref_log_probs": log_probs + normal(*shape) / 2,
        "sampler_weights": normal(*shape).abs(),
        "segment_ids": (torch.arange(shape[-1]) // 30).repeat(shape[0], 1),
    }
    advantages = 1 + normal(*shape) if "segment_ids" in extras else torch.linspace(-0.5, 2, shape[0])
    return {"advantages": advantages} | {name: tensor for name, tensor in optional.items() if name in extras}

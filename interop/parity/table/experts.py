"""Draws the tensors of the ops of a mixture of experts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_EXPERTS, _TOP_K, _TOKENS = 5, 2, (2, 67)

Draw = Callable[..., dict[str, Tensor]]


def routed(mlp: Draw) -> Draw:
    """Stacks the weights of several draws of `mlp`, and routes its tokens among them."""

    def draw(normal: Any, extras: tuple[str, ...], options: Mapping[str, Any]) -> dict[str, Tensor]:
        each = [mlp(normal, extras, options) for _ in range(_EXPERTS)]
        drawn = {name: torch.stack([expert[name] for expert in each]) for name in each[0]} | {"x": each[0]["x"]}
        logits, ids = normal(*drawn["x"].shape[:-1], _EXPERTS).topk(_TOP_K)
        return drawn | {"expert_ids": ids, "expert_weights": logits.softmax(-1)}

    return draw


def router_logits(normal: Any, extras: tuple[str, ...], options: Mapping[str, Any]) -> dict[str, Tensor]:
    # A token's logits are far apart, so that no rounding ties two. The first experts are favoured.
    ranks = (normal(*_TOKENS, _EXPERTS) - torch.arange(_EXPERTS) / 2).argsort(-1).argsort(-1)
    drawn = {"router_logits": ranks / 2 + normal(*ranks.shape).tanh() / 8}
    return drawn | {"mask": normal(*_TOKENS) < 1} if "mask" in extras else drawn

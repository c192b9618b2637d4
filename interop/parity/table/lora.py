"""Adds adapters to the tensors of a row."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

OPS = ("lora_linear", "lora_gated_mlp")
_RANK, _ADAPTERS = 8, 3


def adapted(draw: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    """Gives every matrix of `draw` an adapter, or a stack of them for the extras "per sequence" and "per token"."""

    def with_adapters(normal: Any, extras: tuple[str, ...], options: Mapping[str, Any]) -> dict[str, Tensor]:
        drawn = draw(normal, extras, options)
        id_axes = 1 if "per sequence" in extras else 2 if "per token" in extras else 0
        stack = (_ADAPTERS,) if id_axes else ()
        for name in [name for name in drawn if name.endswith(("kernel", "weight"))]:
            outputs_first = name == "weight" or options.get("kernel_layout") == "OI"
            inputs, outputs = drawn[name].T.shape if outputs_first else drawn[name].shape
            prefix = "".join(name.rpartition("_")[:2])
            for factor, shape in {"lora_a": (inputs, _RANK), "lora_b": (_RANK, outputs)}.items():
                matrix = normal(*stack, *shape) / shape[0] ** 0.5
                drawn[prefix + factor] = matrix.mT.contiguous() if outputs_first else matrix
        if "bias" in extras and "kernel" in drawn:
            drawn["bias"] = normal(outputs)
        if id_axes:
            tokens = drawn["x"].shape[:id_axes]
            drawn["adapter_ids"] = (torch.arange(tokens.numel()).reshape(tokens) * 3) % (_ADAPTERS + 1) - 1
        return drawn

    return with_adapters

"""Describes an MLP as the peers' layers want it."""

from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import Tensor

from pallas_kernels.internal import TRANSFORMERS_ACTIVATIONS


def mlp_as_layer(
    tensors: Mapping[str, Tensor], dtype: torch.dtype, activation: str, kernel_layout: str
) -> tuple[SimpleNamespace, dict[str, Tensor]]:
    """A config, and `gate_kernel`, `up_bias` and the like as `gate_proj.weight` and `up_proj.bias`."""
    weights = {
        name.replace("_", "_proj.").replace("kernel", "weight"): (t.t() if kernel_layout == "IO" else t).to(dtype)
        for name, t in tensors.items()
    }
    config = SimpleNamespace(mlp_bias="up_bias" in tensors)
    config.intermediate_size, config.hidden_size = weights["gate_proj.weight"].shape
    name = next(theirs for theirs, ours in TRANSFORMERS_ACTIVATIONS.items() if ours == activation)
    config.hidden_act = config.hidden_activation = name
    return config, weights

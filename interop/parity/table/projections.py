"""Names an MLP's kernels as the peers' layers do."""

from collections.abc import Mapping

import torch
from torch import Tensor


def projection_weights(tensors: Mapping[str, Tensor], dtype: torch.dtype, kernel_layout: str) -> dict[str, Tensor]:
    """Turns `gate_kernel`, `up_bias` and the like into `gate_proj.weight` and `up_proj.bias`."""
    weights = {}
    for name, tensor in tensors.items():
        projection, kind = name.split("_")
        ordered = tensor.t() if kernel_layout == "IO" else tensor
        weights[f"{projection}_proj.{'weight' if kind == 'kernel' else kind}"] = ordered.to(dtype)
    return weights

"""Each op on Liger's kernels. A function takes only the options that Liger has."""

from typing import Any

import torch
from liger_kernel.transformers import LigerGEGLUMLP, LigerSwiGLUMLP, LigerTiledGEGLUMLP, LigerTiledSwiGLUMLP, functional
from liger_kernel.transformers.model.loss_utils import LigerForCausalLMLoss
from torch import Tensor

from interop.parity.table.projections import mlp_as_layer

_LOSS_OPTIONS = {
    *("ignore_index", "lse_square_scale", "label_smoothing", "reduction", "softcap"),
    *("return_z_loss", "return_token_accuracy", "return_predicted_tokens"),
}


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "llama"
) -> Tensor:
    return functional.liger_rms_norm(x, weight, eps, offset, casting_mode, in_place=False)


def add_rms_norm(x: Tensor, residual: Any, weight: Tensor, offset: float = 0.0, casting_mode: str = "llama") -> Any:
    residual = torch.zeros_like(x) if residual is None else residual
    return functional.liger_fused_add_rms_norm(x, residual, weight, 1e-6, offset, casting_mode, in_place=False)


def rope(x: Tensor, cos: Tensor, sin: Tensor, head_axis: int = 2, rotary_dim: int | None = None) -> Tensor:
    x = x.transpose(1, head_axis)
    return functional.liger_rope(x, x.detach().clone(), cos, sin, rotary_dim=rotary_dim)[0].transpose(1, head_axis)


# Without `unsqueeze_dim`, which Liger accepts and does not act on.
def apply_rotary_pos_emb(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return functional.liger_rope(q, k, cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.liger_swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.liger_geglu(gate, up)


def relu2(x: Tensor) -> Tensor:
    return functional.liger_relu_squared(x)


def gated_mlp(x: Tensor, **arguments: Any) -> Any:
    return _mlp({"silu": LigerSwiGLUMLP, "gelu_tanh": LigerGEGLUMLP}, {}, x, **arguments)


def tiled_gated_mlp(x: Tensor, num_shards: int | None = None, **arguments: Any) -> Any:
    return _mlp(
        {"silu": LigerTiledSwiGLUMLP, "gelu_tanh": LigerTiledGEGLUMLP}, {"num_shards": num_shards}, x, **arguments
    )


def cross_entropy(logits: Tensor, labels: Tensor, ce_weight: Tensor | None = None, **options: Any) -> Any:
    if not set(options) <= _LOSS_OPTIONS:
        return NotImplemented
    return _fields(
        functional.liger_cross_entropy(logits.flatten(0, -2), labels.flatten(), ce_weight, **options), labels
    )


def fused_linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Any:
    if not set(options) <= _LOSS_OPTIONS | {"bias", "ce_weight", "use_token_scaling"}:
        return NotImplemented
    # By default Liger rounds the weight's gradient after every few tokens; we sum it in float32.
    result = functional.liger_fused_linear_cross_entropy(
        x.flatten(0, -2), weight.to(x.dtype), labels.flatten(), accum_dtype=torch.float32, **options
    )
    return _fields(result, labels)


def causal_lm_loss(
    hidden_states: Tensor, weight: Tensor, labels: Tensor, softcap: float | None = None, **options: Any
) -> Tensor:
    return LigerForCausalLMLoss(
        hidden_states,
        weight,
        labels,
        weight.shape[1],
        final_logit_softcapping=softcap,
        accum_dtype=torch.float32,
        **options,
    )


def _mlp(
    classes: dict[str, Any],
    settings: dict[str, Any],
    x: Tensor,
    activation: str = "silu",
    kernel_layout: str = "IO",
    **tensors: Tensor,
) -> Any:
    if activation not in classes or "up_bias" in tensors:
        return NotImplemented
    config, weights = mlp_as_layer(tensors, x.dtype, activation, kernel_layout)
    layer = classes[activation](config, **settings)
    # Not functional_call: the tiled layers read their weights again in the backward pass.
    for path, weight in weights.items():
        projection = getattr(layer, path.removesuffix(".weight"))
        del projection.weight
        projection.weight = weight
    return layer(x)


def _fields(result: Any, labels: Tensor) -> list[Tensor]:
    """Our order and shapes."""
    fields = (
        [result]
        if isinstance(result, Tensor)
        else [result.loss, result.z_loss, result.token_accuracy, result.predicted_tokens]
    )
    loss, *reports = [field.view(labels.shape) if field.ndim else field for field in fields if field is not None]
    return [loss, *(report.detach() for report in reports)]

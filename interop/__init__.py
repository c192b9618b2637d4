"""The bridge to PyTorch: shared arrays, autograd, drop-in layers and parity checks."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        'interop needs PyTorch. Install the torch extra: pip install ".[torch]" in the pallas-kernels checkout.',
        name="torch",
    ) from None

from interop import reference
from interop.bridge.autograd import torch_function
from interop.bridge.exchange import to_jax, to_torch
from interop.nn.attention import dot_product_attention
from interop.nn.experts import load_balancing_loss, moe_mlp
from interop.nn.functional import (
    add_rms_norm,
    fp8_linear,
    gated_mlp,
    geglu,
    relu2,
    rms_norm,
    swiglu,
    swiglu_linear,
    tiled_gated_mlp,
    tiled_linear,
)
from interop.nn.layers import GeGLUMLP, RMSNorm, SwiGLUMLP, TiledGeGLUMLP, TiledLinear, TiledSwiGLUMLP
from interop.nn.losses import (
    CrossEntropyLoss,
    FusedLinearCrossEntropyLoss,
    causal_lm_loss,
    cross_entropy,
    fused_linear_cross_entropy,
)
from interop.nn.post_training import (
    cpo_loss,
    dpo_loss,
    fused_linear_distillation_loss,
    fused_linear_grpo_loss,
    grpo_loss,
    kto_loss,
    orpo_loss,
    simpo_loss,
    token_statistics,
)
from interop.nn.rotary import apply_rotary_pos_emb, rope
from interop.parity.check import Difference, ParityError, check_parity
from interop.parity.modules.check import check_module_parity
from interop.patching.attention import register_attention
from interop.patching.model import PatchReport, patch_model

__all__ = [
    "CrossEntropyLoss",
    "Difference",
    "FusedLinearCrossEntropyLoss",
    "GeGLUMLP",
    "ParityError",
    "PatchReport",
    "RMSNorm",
    "SwiGLUMLP",
    "TiledGeGLUMLP",
    "TiledLinear",
    "TiledSwiGLUMLP",
    "add_rms_norm",
    "apply_rotary_pos_emb",
    "causal_lm_loss",
    "check_module_parity",
    "check_parity",
    "cpo_loss",
    "cross_entropy",
    "dot_product_attention",
    "dpo_loss",
    "fp8_linear",
    "fused_linear_cross_entropy",
    "fused_linear_distillation_loss",
    "fused_linear_grpo_loss",
    "gated_mlp",
    "geglu",
    "grpo_loss",
    "kto_loss",
    "load_balancing_loss",
    "moe_mlp",
    "orpo_loss",
    "patch_model",
    "reference",
    "register_attention",
    "relu2",
    "rms_norm",
    "rope",
    "simpo_loss",
    "swiglu",
    "swiglu_linear",
    "tiled_gated_mlp",
    "tiled_linear",
    "to_jax",
    "to_torch",
    "token_statistics",
    "torch_function",
]

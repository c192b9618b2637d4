"""What `flax_modules` and `interop` share with the ops beyond the public API. It may change in any release."""

# ruff: noqa: F401

from pallas_kernels.activations import Gating
from pallas_kernels.device import current_gpu
from pallas_kernels.dispatch import recorded_choices, report
from pallas_kernels.nvfp4_codes import BLOCK as NVFP4_BLOCK
from pallas_kernels.ops.attention.arguments import int32_ids
from pallas_kernels.ops.attention.paths import AttentionImplementation, causal_attention_path
from pallas_kernels.ops.bias import add_bias
from pallas_kernels.ops.checks import (
    GATED_ACTIVATIONS,
    GatedActivation,
    checked_mask,
    require_activation,
    require_choice,
    require_implementation,
    stray_id,
    zeros_and_ones,
)
from pallas_kernels.ops.context import HeadExchange
from pallas_kernels.ops.experts.balance import RouterStatistics, router_statistics
from pallas_kernels.ops.experts.mlp import checked_gating, run_moe_mlp
from pallas_kernels.ops.fp8.normed import NormInput
from pallas_kernels.ops.linear.adapters import Adapters, LowRank, with_rank_features
from pallas_kernels.ops.linear.op import linear, linears_in_fp8
from pallas_kernels.ops.linear.quantized import Quantization, Quantized
from pallas_kernels.ops.linear.weight import Weight
from pallas_kernels.ops.loss.distillation import resized
from pallas_kernels.ops.mlp.arguments import MlpOptions, MlpWeights
from pallas_kernels.ops.mlp.gated import run_gated_mlp
from pallas_kernels.ops.mlp.tiled_gated import run_tiled_gated_mlp
from pallas_kernels.ops.norm import CastingMode, NormOptions
from pallas_kernels.ops.normed_rope import normed_rope
from pallas_kernels.ops.nvfp4.kernel import Nvfp4Kernel
from pallas_kernels.ops.post_training.arguments import laid_out_like
from pallas_kernels.ops.post_training.objective import reads_sequences
from pallas_kernels.ops.rope_angles import scaling_keys as rope_scaling_keys
from pallas_kernels.ops.tiling.loop import EFFICIENT_TOKENS, round_up
from pallas_kernels.residuals import DELTA_RULE
from pallas_kernels.sharding import mesh_of, require_varying_types, spans_devices
from pallas_kernels.sharding.call import as_axes
from pallas_kernels.sharding.placed import Placed, run_as_placed
from pallas_kernels.sharding.plan import GATHERED, Layout, typed_layout
from pallas_kernels.varying import tracks_variance, vary, vary_together, varying_axes

# transformers' names for the gated activations, and ours. The first name of each is the one to write.
TRANSFORMERS_ACTIVATIONS: dict[str, GatedActivation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_tanh"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu_exact"),
}

"""The patched experts of Qwen3-MoE and gpt-oss. Their routers stay transformers' own."""

from typing import Any

from torch import Tensor

from interop.bridge.autograd import autocast
from interop.nn.experts import fused_moe_mlp
from interop.patching import layers
from pallas_kernels import Implementation

_GPT_OSS_ALPHA = 1.702


def obstacle(experts: Any) -> str | None:
    if len(experts.down_proj) != experts.config.num_local_experts:
        return "it holds only some of the experts"
    if not (layers.is_served(experts.gate_up_proj) and layers.is_served(experts.down_proj)):
        return f"its weights are a {type(experts.down_proj).__name__} of {experts.down_proj.dtype}"
    if not layers.is_family(experts, "GptOss"):
        return layers.mlp_obstacle(experts)
    return None if experts.alpha == _GPT_OSS_ALPHA else f"its activation has alpha={experts.alpha}"


def forward(module: Any, implementation: Implementation | None, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    # Both families' blocks pass the tokens, the ids and the weights by position.
    if len(args) != 3 or obstacle(module) or not layers.is_served(args[0]):
        return type(module).forward(module, *args, **kwargs)
    options: dict[str, Any]
    if is_gpt_oss := layers.is_family(module, "GptOss"):
        options = {"activation": "gpt_oss", "limit": module.limit}
        options |= {"gate_up_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias}
    else:
        options = {"activation": layers.activation_of(module)}
    x, ids, weights = args
    stacks = module.gate_up_proj, module.down_proj
    y = fused_moe_mlp(
        autocast(x), ids, weights, *stacks, interleaved=is_gpt_oss, implementation=implementation, **options
    )
    return y.to(x.dtype)

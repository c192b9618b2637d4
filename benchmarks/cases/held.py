"""Other families' cases beside a kernel that holds some SMs, as a collective does when it overlaps with compute."""

import dataclasses
from typing import Any

from benchmarks.case import OURS, Case
from benchmarks.cases import select

_KERNEL = "ours, `deterministic=True`"


def cases(small: bool) -> list[Case]:
    def held(name: str, key: str, title: str, *peers: str, ours: str = OURS, **settings: Any) -> Case:
        case = select([key], small=small)[key]
        contenders = {OURS: case.contenders[ours]} | {
            peer: case.contenders[peer] for peer in peers if peer in case.contenders
        }
        no_goals: dict[str, Any] = {"target": None, "target_ms": None, "target_scratch_mib": None, "headline": False}
        return dataclasses.replace(
            case,
            name=name,
            title=title,
            contenders=contenders,
            floor=None,
            reference=OURS,
            held=True,
            **no_goals | settings,
        )

    goal: dict[str, Any] = {"target_held": (1.12, 1.20)}
    return [
        held("attention", "attention/llama-8b", "Attention on our kernel", "cuDNN", ours=_KERNEL, **goal),
        held("packed", "attention/packed", "Attention, packed", **goal),
        held("mlp", "mlp/swiglu", "Gated MLP", "plain XLA", **goal),
        held("mlp-forward", "mlp/forward", "Its forward pass", "plain XLA", **goal),
        held("loss", "loss/llama3", "Fused loss", "plain XLA", **goal),
        held("experts", "experts/qwen3", "Experts", **goal),
        held("delta-rule", "linear_attention/rule", "Gated delta rule", **goal),
        held("convolution", "linear_attention/convolution", "Causal convolution"),
        held("norm", "rows/rms-4096", "RMSNorm", "plain XLA"),
        held("fp8", "fp8/swiglu", "Gated MLP in FP8", **goal),
        held("loss-fp8", "fp8/loss", "Fused loss in FP8"),
        held("llama-1b", "model/llama-1b", "Llama 3.2 1B's step", "plain JAX"),
        held("llama-1b-fp8", "fp8/llama-1b", "The same step in FP8"),
    ]

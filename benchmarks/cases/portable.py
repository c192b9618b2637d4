"""Other families' cases on the path of the GPUs that are not Hoppers, beside the peers that those can run."""

import dataclasses
import functools
from typing import Any

import pallas_kernels as pk
from benchmarks.case import OURS, Case, Jax, Torch, forward_backward
from benchmarks.cases import attention, experts, select
from benchmarks.cases.model import COMPILED
from benchmarks.model import steps

_XLA_PATH = "ours, XLA path"


def cases(small: bool) -> list[Case]:
    # The small sizes are for a CPU, which has no kernel.
    path: dict[str, Any] = {} if small else {"implementation": "portable"}
    attending = {case.name: case.contenders[OURS] for case in attention.cases(small, **path)}

    def portable(name: str, key: str, title: str, ours: Jax | Torch, *peers: str, **settings: Any) -> Case:
        case = select([key], small=small)[key]
        contenders = {OURS: ours} | {peer: case.contenders[peer] for peer in peers if peer in case.contenders}
        no_goals: dict[str, Any] = {"target": None, "target_ms": None, "headline": False, "rivals": ()}
        return dataclasses.replace(case, name=name, title=title, contenders=contenders, **no_goals | settings)

    def attends(name: str, title: str, target_ms: float) -> Case:
        peers = _XLA_PATH, "`flex_attention`"
        return portable(name, f"attention/{name}", title, attending[name], *peers, floor=None, target_ms=target_ms)

    mixture = Jax(forward_backward(functools.partial(pk.moe_mlp, **path), experts.TRAINED))
    step = Jax(steps.ours(steps.shrunk(steps.LLAMA_1B) if small else steps.LLAMA_1B, packed=True, **path))
    return [
        attends("packed", "Attention, Llama 3 8B, packed", 3.6),
        attends("gemma2", "Attention, Gemma 2 2B", 7.5),
        attends("llama-8b", "Attention, Llama 3 8B", 14.5),
        portable(
            "experts", "experts/qwen3", "Qwen3's experts", mixture, _XLA_PATH, "PyTorch's grouped matmul", target=2.1
        ),
        portable(
            "llama-1b-packed",
            "model/llama-1b-packed",
            "Llama 3.2 1B's step, packed",
            step,
            COMPILED,
            floor=COMPILED,
            target=1.0,
        ),
    ]

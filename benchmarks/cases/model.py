"""A whole model's forward and backward pass."""

import dataclasses
import functools
from typing import Any

import jax

from benchmarks.case import OURS, Case, Jax, Torch
from benchmarks.model import peers, steps
from flax_modules import Decoder, DecoderConfig

_PLAIN = "plain JAX"
_LIGER, COMPILED = "transformers with Liger", "transformers, compiled"


def cases(small: bool) -> list[Case]:
    def case(name: str, title: str, config: DecoderConfig, batch: int, length: int, **settings: Any) -> Case:
        return step_case(
            name, title, *((steps.shrunk(config), 2, 16) if small else (config, batch, length)), **settings
        )

    dense = case("llama-1b", "Llama 3.2 1B", steps.LLAMA_1B, 4, 4096)
    goals: dict[str, Any] = {"floor": _PLAIN, "reference": _PLAIN, "target": 1 / 1.08, "target_scratch_mib": 16500}
    llama = steps.shrunk(steps.LLAMA_1B) if small else steps.LLAMA_1B
    others: dict[str, Jax | Torch] = {
        "ours, tiled MLP": Jax(steps.ours(llama, tiled_mlp=True)),
        _PLAIN: Jax(steps.plain_jax(llama)),
        _LIGER: Torch(functools.partial(peers.with_liger, llama), arrange=peers.in_torch_order),
    }
    packed: dict[str, Any] = {"packed": True, "target_ms": 220, "target_scratch_mib": 15600}
    experts = case("qwen3-moe", "Eight layers of Qwen3 30B-A3B", steps.QWEN3_30B_EIGHT_LAYERS, 4, 4096)
    lora = case("llama-8b-lora", "Llama 3 8B, LoRA and remat", steps.LLAMA_8B, 1, 8192, lora_rank=16, remat=True)
    hybrid = case("qwen3.5-packed", "Qwen3.5 0.8B, packed", steps.QWEN35_08B, 2, 8192, packed=True)
    qwen35 = steps.shrunk(steps.QWEN35_08B) if small else steps.QWEN35_08B
    on_xla = {"ours, XLA path": Jax(steps.ours(qwen35, packed=True, implementation="xla"))}
    # Our step takes 40 GiB, and the peer's 29 beside its weights.
    gemma4 = case("gemma4-e2b", "Gemma 4 E2B", steps.GEMMA4_E2B, 1, 8192, borrows=True, target=1 / 1.8)
    glm = case("glm-flash", "Six layers of GLM-4.7-Flash", steps.GLM_FLASH_SIX_LAYERS, 2, 8192, target=1 / 1.2)
    below_the_peer: dict[str, Any] = {"floor": COMPILED, "target_scratch_over_floor": 1.0}
    return [
        dataclasses.replace(dense, contenders={**dense.contenders, **others}, **goals),
        dataclasses.replace(
            case("llama-1b-packed", "Llama 3.2 1B, packed", steps.LLAMA_1B, 2, 8192, **packed),
            reference=_in_float32(llama, packed=True),
        ),
        case("gemma2-2b", "Gemma 2 2B", steps.GEMMA2_2B, 1, 8192, target_ms=320, target_scratch_mib=15000),
        dataclasses.replace(hybrid, contenders={**hybrid.contenders, **on_xla}, floor=COMPILED, target=1 / 1.3),
        # Through 35 random layers, a sound bfloat16 step drifts about 0.09 from the exact one.
        dataclasses.replace(gemma4, tolerance=0.2, **below_the_peer),
        dataclasses.replace(glm, sample=loss_and_last_norm, **below_the_peer),
        _in_a_loop(dense, llama),
        # transformers routes by bfloat16 logits, so some tokens reach other experts there.
        dataclasses.replace(experts, sample=loss_and_last_norm),
        # Through 32 random layers, two sound bfloat16 steps drift apart by about 0.2.
        dataclasses.replace(lora, tolerance=0.35),
    ]


def first_rows(leaves: list[jax.Array]) -> list[jax.Array]:
    return [leaf[:256] if leaf.ndim == 2 else leaf for leaf in leaves]


def loss_and_last_norm(leaves: list[jax.Array]) -> list[jax.Array]:
    return [leaves[0], leaves[-1]]


def _in_float32(config: DecoderConfig, **options: Any) -> Jax:
    """A reference that leaves the whole tolerance to the contender's own rounding."""
    step = steps.ours(config, dtype="float32", remat=True, implementation="xla", **options)
    return Jax(lambda *inputs: first_rows(jax.tree.leaves(step(*inputs))))


def _in_a_loop(dense: Case, config: DecoderConfig) -> Case:
    looped = Jax(jax.value_and_grad(Decoder.loss), arrange=functools.partial(steps.as_one_loop, config))
    return dataclasses.replace(
        dense,
        name="llama-1b-loop",
        title=f"{dense.title}, `scan_layers=True`",
        contenders={OURS: looped, "ours, unrolled": dense.contenders[OURS]},
        reference="ours, unrolled",
        # The loss and the gradients before and after the layers, which have one shape in both.
        sample=lambda leaves: [leaves[0], leaves[1][:256], leaves[-1]],
    )


def step_case(
    name: str,
    title: str,
    config: DecoderConfig,
    batch: int,
    length: int,
    *,
    packed: bool = False,
    lora_rank: int | None = None,
    remat: bool = False,
    borrows: bool = False,
    **goals: Any,
) -> Case:
    options: dict[str, Any] = {"packed": packed, "lora_rank": lora_rank, "remat": remat}
    peer = Torch(
        functools.partial(peers.compiled, config, **options),
        arrange=peers.in_torch_order,
        rehearse=functools.partial(peers.rehearse_compiled, config, batch, length, borrows=borrows, **options),
        borrows=borrows,
    )
    return Case(
        name=name,
        title=title,
        shape=f"{batch} x {length} tokens" + f", rank {lora_rank}" * bool(lora_rank),
        inputs=functools.partial(steps.inputs, config, batch, length, lora_rank=lora_rank),
        jit_inputs=False,
        floor=None,
        contenders={OURS: Jax(steps.ours(config, **options)), COMPILED: peer},
        # Where plain JAX has no step that fits, the check is that transformers agrees with us.
        reference=OURS,
        sample=first_rows,
        # The reference is in bfloat16 too, and both sides' rounding builds up through all the layers.
        tolerance=6e-2,
        **goals,
    )

"""A whole model's forward and backward pass."""

import dataclasses
import functools
from typing import Any

import jax

from benchmarks.case import OURS, Case, Jax, Torch
from benchmarks.model import peers, quantized, steps, training
from flax_modules import Decoder, DecoderConfig
from flax_modules.decoder.stack import Remat

_PLAIN = "plain JAX"
_LIGER, COMPILED = "transformers with Liger", "transformers, compiled"
TORCHAO = "torchao, row-wise"
_KEEP_ATTENTION = jax.checkpoint_policies.save_only_these_names("attention")


def cases(small: bool) -> list[Case]:
    return [*_llama_1b(small), *_other_models(small), *_adapters(small)]


def _llama_1b(small: bool) -> list[Case]:
    title, (llama, *tokens) = "Llama 3.2 1B", _sized(small, steps.LLAMA_1B, 4, 4096)
    dense = step_case("llama-1b", title, llama, *tokens)
    goals: dict[str, Any] = {"floor": _PLAIN, "target": 1 / 1.08, **_within(222, 15512)}
    others: dict[str, Jax | Torch] = {
        "ours, tiled MLP": Jax(steps.ours(llama, tiled_mlp=True)),
        _PLAIN: Jax(steps.plain_jax(llama)),
        _LIGER: Torch(functools.partial(peers.with_liger, llama), arrange=peers.in_torch_order),
    }
    packed = step_case("llama-1b-packed", f"{title}, packed", *_sized(small, steps.LLAMA_1B, 2, 8192), packed=True)

    def with_adamw(name: str, label: str, microbatches: int, **goals: Any) -> Case:
        """Alone, since a second set of float32 weights and moments would not fit beside ours."""
        case = step_case(name, f"{title}, {label}", llama, max(tokens[0], microbatches), tokens[1], **goals)
        ours = {OURS: training.with_adamw(llama, microbatches)}
        return dataclasses.replace(case, contenders=ours, reference=training.first_loss(llama), tolerance=1e-3)

    # Full remat takes 3226 MiB, and attention's residuals 1056.
    keeping: dict[str, Any] = {"remat": _KEEP_ATTENTION, **_within(265, 3226 + 1056)}
    remat = step_case("llama-1b-remat", f"{title}, remat that keeps attention", llama, *tokens, **keeping)
    return [
        dataclasses.replace(dense, contenders={**dense.contenders, **others}, reference=_in_float32(llama), **goals),
        dataclasses.replace(packed, reference=_in_float32(llama, packed=True), target_ms=220, target_scratch_mib=15600),
        _in_a_loop(dense, llama),
        dataclasses.replace(remat, reference=_in_float32(llama)),
        with_adamw("llama-1b-adamw", "AdamW", 1, **_within(238, 18355)),
        with_adamw("llama-1b-microbatches", "AdamW over four microbatches", 4, **_within(250, 11449)),
    ]


def _other_models(small: bool) -> list[Case]:
    def case(name: str, title: str, config: DecoderConfig, batch: int, length: int, **settings: Any) -> Case:
        return step_case(name, title, *_sized(small, config, batch, length), **settings)

    experts = case("qwen3-moe", "Eight layers of Qwen3 30B-A3B", steps.QWEN3_30B_EIGHT_LAYERS, 4, 4096)
    hybrid = case("qwen3.5-packed", "Qwen3.5 0.8B, packed", steps.QWEN35_08B, 2, 8192, packed=True)
    qwen35 = steps.shrunk(steps.QWEN35_08B) if small else steps.QWEN35_08B
    on_xla = {"ours, XLA path": Jax(steps.ours(qwen35, packed=True, implementation="xla"))}
    # Our step takes 40 GiB, and the peer's 29 beside its weights.
    gemma4 = case("gemma4-e2b", "Gemma 4 E2B", steps.GEMMA4_E2B, 1, 8192, borrows=True, target=1 / 1.8)
    glm = case("glm-flash", "Six layers of GLM-4.7-Flash", steps.GLM_FLASH_SIX_LAYERS, 2, 8192, target=1 / 1.2)
    below_the_peer: dict[str, Any] = {"floor": COMPILED, "target_scratch_over_floor": 1.0}
    return [
        case("smollm2-135m", "SmolLM2 135M", steps.SMOLLM2_135M, 16, 2048, **_within(81, 12522)),
        case("qwen3-0.6b", "Qwen3 0.6B", steps.QWEN3_06B, 8, 2048, **_within(128, 18022)),
        case("gemma2-2b", "Gemma 2 2B", steps.GEMMA2_2B, 1, 8192, target_ms=320, target_scratch_mib=15000),
        dataclasses.replace(hybrid, contenders={**hybrid.contenders, **on_xla}, floor=COMPILED, target=1 / 1.3),
        # Through 35 random layers, a sound bfloat16 step drifts about 0.09 from the exact one.
        dataclasses.replace(gemma4, tolerance=0.2, **below_the_peer),
        # In transformers, rounding sends some tokens to other experts.
        dataclasses.replace(glm, sample=loss_and_last_norm, **below_the_peer),
        dataclasses.replace(experts, sample=loss_and_last_norm, **_within(168, 6799)),
    ]


def _adapters(small: bool) -> list[Case]:
    (llama, *tokens), lora = _sized(small, steps.LLAMA_8B, 1, 8192), dict[str, Any](lora_rank=16, remat=True)
    plain = step_case("llama-8b-lora", "Llama 3 8B, LoRA and remat", llama, *tokens, **lora)
    step = steps.ours(llama, lora_rank=16, quantize="fp8", fp8=True, remat=_KEEP_ATTENTION)
    in_fp8 = dataclasses.replace(
        plain,
        name="llama-8b-lora-fp8",
        title="Llama 3 8B, LoRA on an FP8 base, `fp8=True`, attention kept",
        contenders={
            OURS: Jax(step, arrange=functools.partial(quantized.in_fp8, llama)),
            COMPILED: compiled_peer(llama, *tokens, borrows=True, **lora),
            TORCHAO: compiled_peer(llama, *tokens, borrows=True, fp8=True, **lora),
        },
        # Through 32 random layers, FP8's gradients have little in common with bfloat16's.
        sample=lambda leaves: leaves[:1],
        tolerance=1e-2,
        # Full remat takes 3413 MiB, and attention's residuals 2080.
        **_within(500, 3413 + 2080),
    )
    large = _sized(small, steps.LLAMA_70B, 1, 8192)
    in_nvfp4 = dataclasses.replace(
        step_case("llama-70b-lora-nvfp4", "Llama 3 70B, LoRA on an NVFP4 base, remat", *large, **lora),
        inputs=functools.partial(quantized.nvfp4_inputs, *large, **lora),
        contenders={OURS: Jax(quantized.adapters_step)},
        sample=None,
        fills_the_card=True,
    )
    # Through 32 random layers, two sound bfloat16 steps drift apart by about 0.2.
    return [dataclasses.replace(plain, tolerance=0.35), in_fp8, in_nvfp4]


def _sized(small: bool, config: DecoderConfig, batch: int, length: int) -> tuple[DecoderConfig, int, int]:
    return (steps.shrunk(config), 2, 16) if small else (config, batch, length)


def _within(ms: float, whole_mib: int) -> dict[str, Any]:
    """The scratch may be anything that rounds to `whole_mib`."""
    return {"target_ms": ms, "target_scratch_mib": whole_mib + 0.5}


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
        floor="ours, unrolled",
        target=1.04,
        # The loss and the gradients before and after the layers, which have one shape in both.
        sample=lambda leaves: [leaves[0], leaves[1][:256], leaves[-1]],
    )


def compiled_peer(config: DecoderConfig, batch: int, length: int, *, borrows: bool = False, **options: Any) -> Torch:
    return Torch(
        functools.partial(peers.compiled, config, **options),
        arrange=peers.in_torch_order,
        rehearse=functools.partial(peers.rehearse_compiled, config, batch, length, borrows=borrows, **options),
        borrows=borrows,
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
    remat: Remat = False,
    borrows: bool = False,
    **goals: Any,
) -> Case:
    options: dict[str, Any] = {"packed": packed, "lora_rank": lora_rank, "remat": remat}
    peer = compiled_peer(config, batch, length, borrows=borrows, **options)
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

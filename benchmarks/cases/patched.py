"""A whole step of transformers' Llama after `patch_model`, by the wall clock. The shorter batches wait for the host."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.case import OURS, Case, Jax, Torch
from benchmarks.cases import model
from benchmarks.model import peers, steps
from flax_modules import DecoderConfig


def cases(small: bool) -> list[Case]:
    config, length = (steps.TINY, 16) if small else (steps.LLAMA_1B, 4096)
    # The stock model's logits would not fit beside the others' weights.
    long = _case("llama-1b", config, 4, length, stock=False, parts=("mlp", "rms_norm", "rope"))
    return [
        dataclasses.replace(long, floor="Liger", target=1.0),
        _case("llama-1b-half", config, 2, length),
        _case("llama-1b-quarter", config, 1, length),
    ]


def _case(
    name: str, config: DecoderConfig, batch: int, length: int, stock: bool = True, parts: Sequence[str] = ()
) -> Case:
    """Each of `parts` is also patched alone beside the loss, to show what it gains."""
    case = model.step_case(name, "Llama 3.2 1B", config, batch, length)

    def in_torch(build: Callable[..., steps.Step], **options: Any) -> Torch:
        return Torch(functools.partial(build, config, **options), arrange=peers.in_torch_order, wall_clock=True)

    def decoder(*inputs: Any) -> Sequence[jax.Array]:
        return model.first_rows(jax.tree.leaves(steps.ours(config)(*inputs)))

    contenders = {
        OURS: in_torch(peers.with_ours),
        "ours, loss alone": in_torch(peers.with_ours, parts=["loss"]),
        **{f"ours, loss and {part}": in_torch(peers.with_ours, parts=["loss", part]) for part in parts},
        "Liger": in_torch(peers.with_liger),
        **({"transformers": in_torch(peers.stock)} if stock else {}),
    }
    return dataclasses.replace(case, contenders=contenders, reference=Jax(decoder))

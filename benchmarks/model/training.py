"""The example's whole step: float32 weights, clipping and AdamW."""

import argparse
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import Jax
from benchmarks.model import steps
from benchmarks.model.steps import EMBEDDING, Weights
from examples.train import make_optimizer, train_step
from flax_modules import DecoderConfig


def with_adamw(config: DecoderConfig, microbatches: int) -> Jax:
    def arrange(weights: Weights, padded: jax.Array, ids: jax.Array) -> tuple[Any, ...]:
        wide = {name: each.astype(jnp.float32) for name, each in (weights | {EMBEDDING: padded}).items()}
        model = steps.decoder(config, wide, dtype=jnp.bfloat16, param_dtype=jnp.float32)
        return model, make_optimizer(model, 2e-5, argparse.Namespace(steps=1000, lora_rank=None)), {"ids": ids}

    # Its own `jit` has compiler options, and so cannot lie inside another.
    step = inspect.unwrap(train_step)
    return Jax(lambda *arguments: step(*arguments, microbatches), arrange=arrange, updates=2)


def first_loss(config: DecoderConfig) -> Jax:
    return Jax(lambda weights, padded, ids: steps.decoder(config, weights | {EMBEDDING: padded}).loss(ids))

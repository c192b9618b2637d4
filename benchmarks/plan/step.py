"""Compiles the example's AdamW step for H100s that are not there, and predicts its run."""

import argparse
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh

from benchmarks import documents
from benchmarks.model import steps
from benchmarks.offline import USABLE_BYTES, absent_gpus, abstract_layer, shaped, wheel_toolkit
from benchmarks.plan.costs import Cluster
from benchmarks.plan.timeline import Timeline
from examples.train import make_optimizer, train_step
from flax_modules import Decoder, DecoderConfig, ExpertsSpec

GIB, PEAK_FLOPS = 2**30, 989e12
MODELS = {
    "llama-8b": steps.LLAMA_8B,
    "llama-70b": steps.LLAMA_70B,
    "qwen3-30b": dataclasses.replace(steps.QWEN3_30B_EIGHT_LAYERS, num_hidden_layers=48),
}
# These tune the generated code, after the schedule and the memory are fixed.
_QUICKLY = {
    "xla_gpu_autotune_level": 0,
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A step of so many `tokens` on so many `gpus`. The timeline and the memory are those of one."""

    executable: jax.stages.Compiled
    timeline: Timeline
    gpus: int
    tokens: int
    model_flops_per_token: float

    @property
    def memory_gib(self) -> float:
        """Arguments and temporaries; the results take the donated arguments' place."""
        sizes: Any = self.executable.memory_analysis()
        undonated = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return (sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + undonated) / GIB

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.gpus / self.timeline.seconds

    @property
    def mfu(self) -> float:
        return self.tokens_per_second * self.model_flops_per_token / PEAK_FLOPS


def plan_step(
    config: DecoderConfig,
    mesh: Mapping[str, int],
    batch: int,
    length: int,
    *,
    packed: bool = False,
    auto: bool = False,
    usable_gib: float = USABLE_BYTES / GIB,
    cluster: Cluster = Cluster(),  # noqa: B008
    compiler_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Plan:
    """The first axis of `mesh` is outermost, and its axes are Explicit unless `auto`. `options` are the decoder's."""
    devices = absent_gpus(math.prod(mesh.values()), usable_bytes=usable_gib * GIB, per_node=cluster.gpus_per_node)
    types = (AxisType.Auto if auto else AxisType.Explicit,) * len(mesh)
    gpus = Mesh(devices.reshape(*mesh.values()), tuple(mesh), axis_types=types)

    def build() -> tuple[Decoder, nnx.Optimizer]:
        model = Decoder(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **options)
        return model, make_optimizer(model, 1e-4, argparse.Namespace(steps=1000, lora_rank=options.get("lora_rank")))

    model, optimizer = abstract_layer(gpus, build)
    names = ("ids", "labels", "segment_ids") if packed else ("ids",)
    with mock.patch.dict(os.environ, wheel_toolkit()), jax.set_mesh(gpus):
        lowered = train_step.lower(model, optimizer, dict.fromkeys(names, shaped(gpus, (batch, length), jnp.int32)))
        executable = lowered.compile({**_QUICKLY, **(compiler_options or {})})
    positions = documents.position_ids(length) if packed else np.arange(length)
    flops = _model_flops_per_token(model, positions, is_frozen=bool(options.get("lora_rank")))
    return Plan(executable, Timeline(executable.as_text() or "", mesh, cluster), gpus.size, batch * length, flops)


def with_layers(config: DecoderConfig, count: int) -> DecoderConfig:
    return dataclasses.replace(
        config, num_hidden_layers=count, layer_types=config.layer_types and config.layer_types[:count]
    )


def _model_flops_per_token(model: Decoder, positions: np.ndarray, *, is_frozen: bool) -> float:
    """As Megatron counts them: nothing that is recomputed or masked."""
    config = model.config
    weights = sum(leaf.size for leaf in jax.tree.leaves(model))
    weights -= 0 if config.tie_word_embeddings else sum(leaf.size for leaf in jax.tree.leaves(model.embed_tokens))
    for block in config.spec.blocks:
        if isinstance(experts := block.mlp, ExpertsSpec):
            weights -= (experts.num_experts - experts.top_k) * 3 * config.hidden_size * experts.intermediate_size
    keys = sum(np.minimum(positions + 1, window or math.inf).mean() for window in config.windows)
    return float((4 if is_frozen else 6) * weights + 12 * config.num_attention_heads * config.head_size * keys)

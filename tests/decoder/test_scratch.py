"""The benchmark's model, compiled for an H100 that is not there."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest

from benchmarks.model import steps
from tests.support import offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering]


@jax.custom_vjp
def keeps_what_cudnn_keeps(q, k, v):
    """Compiling cuDNN's attention needs a card. This has its inputs, outputs and residuals, and means nothing."""
    return _forward(q, k, v)[0]


def _forward(*arrays):
    q, k, v = jax.lax.optimization_barrier(arrays)
    output = jax.lax.optimization_barrier(q[:, ::-1] + jnp.repeat(k * v, q.shape[2] // k.shape[2], axis=2))
    return output, (q, k, v, output)


def _backward(kept, cotangent):
    q, k, v, output, cotangent = jax.lax.optimization_barrier((*kept, cotangent))
    return jax.lax.optimization_barrier(tuple(array[:, ::-1] for array in (q * output * cotangent, k, v)))


keeps_what_cudnn_keeps.defvjp(_forward, _backward)


def compile_step(monkeypatch, config, batch, length, **options):
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, k, v, **_: keeps_what_cudnn_keeps(q, k, v))
    shapes = jax.eval_shape(lambda: steps.inputs(config, batch, length, jax.random.key(0)))
    step = steps.ours(config, implementation="mosaic", **options)
    return offline.compile_offline(step, *shapes, compiler_options=steps.CUBLAS_ONLY | {"xla_gpu_autotune_level": 0})


@pytest.mark.parametrize(
    ("tiled", "limit_mib"), [(False, 16500), pytest.param(True, 9000, marks=pytest.mark.exhaustive)]
)
def test_the_step_stays_within_its_scratch_and_its_blocks_copy_no_activation(tiled, limit_mib, monkeypatch):
    build = compile_step(monkeypatch, steps.LLAMA_1B, 4, 4096, tiled_mlp=tiled)
    assert build.scratch_mib <= limit_mib
    text = build.executable.as_text()
    assert "[16384,3072]" not in text
    # From jax 0.12 on, XLA copies the looked-up rows once.
    assert len(re.findall(r"\[16384,\d+\]\S* copy\(", text)) <= 1
    assert tiled or "gated_gradients_from_product" in text


@pytest.mark.exhaustive
def test_rematerialised_blocks_do_not_outlive_their_backward_pass(monkeypatch):
    """A ragged last tile makes XLA choose a schedule that leaves attention's weight gradients to the end."""
    config, length = dataclasses.replace(steps.LLAMA_1B, num_hidden_layers=8), 69632
    build = compile_step(monkeypatch, config, 1, length, tiled_mlp=True, remat=True)
    assert build.scratch_mib < 24 * length * config.hidden_size * 2 / 2**20

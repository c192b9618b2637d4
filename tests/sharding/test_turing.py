"""Training in bfloat16 compiles for a T4, which has no bfloat16 products and runs none of the kernels."""

import types

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.extend import backend

from flax_modules import Decoder, DecoderConfig
from tests.sharding.catalogue import CASES, ONE_CASE_AN_OP
from tests.sharding.meshes import is_float, with_gradients
from tests.support.offline import compile_offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering]


@pytest.fixture
def compile_for_t4(monkeypatch):
    t4 = types.SimpleNamespace(platform="gpu", compute_capability="7.5", core_count=40)

    def run(fn, *arrays):
        shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
        with monkeypatch.context() as patch, jax.default_matmul_precision(None):
            patch.setattr(backend, "get_default_device", lambda: t4)
            build = compile_offline(fn, *shapes, capability=(7, 5), compiler_options={"xla_gpu_autotune_level": 0})
        assert "mosaic_gpu" not in build.executable.as_text()

    return run


@pytest.mark.parametrize(
    "family",
    [
        {"model_type": "llama"},
        pytest.param({"model_type": "mistral", "sliding_window": 16}, marks=pytest.mark.exhaustive),
        pytest.param({"model_type": "gemma2", "attn_logit_softcapping": 30.0}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda family: family["model_type"],
)
def test_a_training_step(family, compile_for_t4):
    sizes = {"vocab_size": 72, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1}
    config, optimizer = DecoderConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, **family), optax.adamw(0.1)
    model = nnx.eval_shape(lambda: Decoder(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))

    def step(model, state, ids):
        loss, gradients = jax.value_and_grad(lambda model: model.loss(ids))(model)
        updates, state = optimizer.update(gradients, state, model)
        return loss, optax.apply_updates(model, updates), state

    compile_for_t4(step, model, jax.eval_shape(optimizer.init, model), jnp.zeros((2, 64), jnp.int32))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ONE_CASE_AN_OP)
def test_every_op(name, compile_for_t4):
    case = CASES[name]
    arrays = [array.astype(jnp.bfloat16) if is_float(array) else array for array in case.arrays]
    compile_for_t4(with_gradients(case.op, case.frozen), *arrays)

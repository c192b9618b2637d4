"""The norm's kernel as the source of the 8-bit input of a gated MLP, and of a mixer's projections."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_modules as fm
import pallas_kernels as pk
from pallas_kernels.ops.fp8 import normed, quantize
from pallas_kernels.ops.norm import NormOptions
from tests.fp8.support import errors
from tests.support.accuracy import normal
from tests.support.sweeps import slow


@pytest.mark.parametrize(
    ("shape", "dtype", "mode"),
    [
        ((7, 136), "bfloat16", "llama"),
        slow((2, 3, 2304), "float32", "gemma"),
        slow((5, 1160), "float16", "none"),
        pytest.param((3001, 2048), "bfloat16", "llama", marks=pytest.mark.gpu),
        pytest.param((1001, 576), "bfloat16", "llama", marks=pytest.mark.gpu),
        pytest.param((301, 8192), "bfloat16", "gemma", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_it_gives_the_bytes_of_the_two_passes(mosaic, shape, dtype, mode):
    x, weight = normal(0, shape, dtype), normal(1, shape[-1:], dtype)
    x = x.at[..., 0, :].set(0).at[..., 1, -1].set(jnp.inf)
    options = NormOptions(1e-5, float(mode == "gemma"), mode)

    @jax.jit
    def both(x, weight):
        apart = pk.rms_norm(x, weight, **vars(options), implementation=mosaic).reshape(-1, shape[-1])
        return normed.quantized(normed.NormInput(x, weight, options), x.dtype), quantize.by_rows("xla", apart)

    fused, apart = both(x, weight)
    np.testing.assert_array_equal(fused.rows, apart.rows)
    np.testing.assert_array_equal(fused.rows[:2], [0, np.nan])
    finite = np.isfinite(apart.rows)
    np.testing.assert_array_equal(*(np.asarray(side.values, np.float32)[finite] for side in (fused, apart)))


@pytest.mark.exhaustive
def test_the_mlp_s_values_and_gradients_are_those_of_the_two_layers(mosaic):
    options = {"dtype": jnp.bfloat16, "implementation": mosaic, "rngs": nnx.Rngs(0)}
    layers = fm.RMSNorm(128, **options), fm.GatedMLP(128, 136, fp8="always", **options)
    layers[0].scale[...] = normal(2, (128,))

    def step(fused):
        def fn(layers, x):
            norm, mlp = layers
            return mlp._in_block(norm(x), None, source=norm._input(x)) if fused else mlp(norm(x))

        def run(layers, x, dy):
            y, pullback = jax.vjp(fn, layers, x)
            return y, pullback(dy)

        return jax.jit(run)(layers, *(normal(seed, (2, 3, 128), jnp.bfloat16) for seed in (0, 1)))

    assert errors(step(True), step(False)).max() == 0


@pytest.mark.parametrize(("family", "is_fed"), [("llama", True), ("granite", True), ("gemma2", True), ("olmo2", False)])
def test_it_feeds_the_mixer_and_the_mlp_of_every_block_with_norms_before_them(mosaic, family, is_fed):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings = {"residual_multiplier": 0.5} if family == "granite" else {}
    config = fm.DecoderConfig(vocab_size=8, model_type=family, **sizes, **settings)
    options = {"fp8": "always", "dtype": jnp.bfloat16, "implementation": mosaic}
    model = nnx.eval_shape(lambda: fm.Decoder(config, rngs=nnx.Rngs(0), **options))
    traced_apart = jax.make_user_context(None)
    with mock.patch.object(normed, "quantized", wraps=normed.quantized) as quantized, traced_apart(family):
        jax.eval_shape(fm.Decoder.hidden_states, model, np.zeros((1, 8), np.int32))
    assert sum(call.args[0] is not None for call in quantized.call_args_list) == 2 * is_fed


def test_a_policy_that_keeps_everything_leaves_the_8_bit_input_as_it_is():
    """`jax.checkpoint` would round it with `reduce_precision`, which takes E4M3 to end at 240."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    options = {"fp8": "always", "remat": jax.checkpoint_policies.everything_saveable, "implementation": "mosaic"}
    config = fm.DecoderConfig(vocab_size=8, **sizes)
    model = nnx.eval_shape(lambda: fm.Decoder(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **options))
    text = str(jax.make_jaxpr(jax.grad(fm.Decoder.loss))(model, np.zeros((1, 8), np.int32)))
    assert "f8_e4m3fn" in text
    assert not re.search(r"f8_e4m3fn\S* = reduce_precision", text)


@pytest.mark.exhaustive
def test_gemmas_block_gives_what_its_layers_give_apart(mosaic):
    options = fm.LayerOptions(fp8="always", dtype=jnp.bfloat16, implementation=mosaic, rngs=nnx.Rngs(0))
    norm = fm.NormSpec(offset=1.0, casting_mode="gemma")
    block = fm.BlockSpec(fm.Sandwich, fm.AttentionSpec(1, 1, 8), fm.MLPSpec(136), norm).build(128, options)
    block.pre_feedforward_layernorm.scale[...] = normal(3, (128,))

    def apart(block, x, addend):
        normed, total = block.pre_feedforward_layernorm.with_residual(x, addend)
        return block.mlp(normed), total

    def fused(block, x, addend):
        return block.run_mlp(x, fm.Context(), block.pre_feedforward_layernorm, addend)[:2]

    def run(fn, block, x, addend, *cotangents):
        outputs, pullback = jax.vjp(fn, block, x, addend)
        d_block, *d_inputs = pullback(cotangents)
        return outputs, d_block.mlp, d_block.pre_feedforward_layernorm, d_inputs

    arrays = [normal(seed, (2, 3, 128), jnp.bfloat16) for seed in range(4)]
    assert errors(*(jax.jit(run, static_argnums=0)(fn, block, *arrays) for fn in (fused, apart))).max() == 0

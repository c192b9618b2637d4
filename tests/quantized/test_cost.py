"""Steps on a quantised base, compiled for H100s that are not there."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_modules as fm
from benchmarks.model import steps
from tests.decoder.test_scratch import OPTIONS
from tests.support import offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering, pytest.mark.exhaustive]

GIB = 2**30


def compile_step(config, targets=None, **options):
    def build():
        model = fm.Decoder(config, param_dtype=jnp.bfloat16, implementation="mosaic", rngs=nnx.Rngs(0), **options)
        fm.add_lora(model, 16, targets=targets, rngs=nnx.Rngs(1))
        return model, np.ones((1, 8192), np.int32)

    step = nnx.value_and_grad(fm.Decoder.loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
    compiled = offline.compile_offline(step, *jax.eval_shape(build), compiler_options=OPTIONS)
    compiled.assert_kernels_are_healthy()
    memory = compiled.executable.memory_analysis()
    print(f"{memory.argument_size_in_bytes / GIB:.2f} GiB of weights, {memory.temp_size_in_bytes / GIB:.2f} of scratch")
    return compiled.executable.as_text(), memory


def test_llama_70b_in_nvfp4_fits_into_what_jax_takes_of_one_card():
    _, memory = compile_step(steps.LLAMA_70B, quantize="nvfp4", remat=True, scan_layers=True)
    assert memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes < 59 * GIB


def test_an_fp8_base_needs_no_pass_for_scales():
    policy = jax.checkpoint_policies.save_only_these_names("attention")
    text, memory = compile_step(steps.LLAMA_8B, quantize="fp8", fp8=True, remat=policy, scan_layers=True)
    assert memory.argument_size_in_bytes < 9.5 * GIB
    kernels = set(re.findall(r'"mosaic_gpu_v2".*?/(\w+)/\w+" scheduling_name', text))
    assert "fp8_transpose" in kernels
    assert "fp8_largest" not in kernels


@pytest.mark.parametrize("remat", [False, True])
def test_one_layers_widened_kernels_exist_at_a_time(remat):
    config = dataclasses.replace(steps.LLAMA_8B, num_hidden_layers=4, vocab_size=4096)
    rounded, plain = (compile_step(config, quantize=each, remat=remat)[1] for each in ("nvfp4", None))
    assert rounded.temp_size_in_bytes - plain.temp_size_in_bytes < plain.argument_size_in_bytes / 4


def test_adapters_on_quantised_experts_need_no_loop_and_no_gradient_of_a_kernel(choices):
    config = dataclasses.replace(steps.QWEN3_30B_EIGHT_LAYERS, num_hidden_layers=1, vocab_size=4096)
    text, _ = compile_step(config, "experts", quantize="fp8")
    assert ("moe_mlp", "mosaic") in choices()
    assert "experts_weight_gradient" not in text
    assert not re.search(r" while\(.*moe_mlp", text)

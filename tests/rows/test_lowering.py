import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.mosaic import rows
from pallas_kernels.ops.activation import gradients_and_product
from tests.rows import programs
from tests.rows.programs import array
from tests.support.compile_all import compile_all
from tests.support.kernels import kernel_count, lower_for_h100
from tests.support.offline import compile_offline
from tests.support.sweeps import slow, sweep

pytestmark = [pytest.mark.cpu, pytest.mark.lowering]


def each_op():
    yield programs.norm(32768, 2304)
    yield programs.add_norm(32768, 4096)
    yield programs.gated_norm(2, 8192, 32, 128)
    yield programs.convolution(2, 8192, 8192)
    yield programs.gated(pk.geglu, 16384, 14336, approximate=False)
    yield programs.rope(8192, 128, 128, 1)
    yield programs.normed_rope(8, 2048, 16, 128, rotary_dim=128)
    yield programs.cross_entropy(8192, 128256)


@pytest.mark.exhaustive
@pytest.mark.parametrize("major", [8, 9, 10], ids=["sm_80", "sm_90", "sm_100"])
def test_compiles_from_ampere_to_blackwell(major):
    compile_all(each_op, (major, 0), kernels=2, scratch_mib=16)


@pytest.mark.parametrize("width", sweep([64, 128, 576, 896, 2880, 5376, 8192, 16384], default=[16384]))
def test_model_widths_fit_the_registers(width):
    build = compile_offline(*programs.norm(32771, width, weight_dtype=jnp.float32))
    # The widest rows fill all 255 registers; a few spilled ones were still faster than smaller pieces.
    build.assert_kernels_are_healthy(spill_bytes=128 if width >= 8192 else 0)
    assert build.scratch_mib <= 16


@pytest.mark.parametrize(
    "program",
    [
        slow(lambda: programs.norm(1, 1, jnp.float16, casting_mode="none")),
        lambda: programs.norm(5, 769, jnp.float32, casting_mode="gemma", offset=1.0),
        lambda: programs.norm(524289, 4096),
        slow(lambda: programs.add_norm(3, 10)),
        slow(lambda: programs.gated_norm(5, 769, dtype=jnp.float16, activation="sigmoid")),
        lambda: programs.convolution(3, 174763, 4100, biased=True),
        slow(lambda: programs.convolution(1, 1, width=1, dtype=jnp.float32, activation=None)),
        slow(lambda: programs.convolution(5, 7, 333, width=3, dtype=jnp.float16)),
        lambda: programs.gated(pk.swiglu, 524289, 4096),
        slow(lambda: programs.gated(pk.geglu, 7, 333)),
        slow(lambda: programs.step(pk.relu2, 1, array(dtype=jnp.float32))),
        slow(lambda: programs.rope(301, 64, 64, 2)),
        lambda: programs.rope(1, 80, 20, 1),
        slow(lambda: programs.rope(301, 96, 96, 2)),
        slow(lambda: programs.rope(301, 256, 64, 1, interleaved=True)),
        slow(lambda: programs.cross_entropy(3, 33, jnp.float32, reduction="none")),
        lambda: programs.cross_entropy(
            16745,
            50264,
            vocab_size=50257,
            softcap=30.0,
            label_smoothing=0.1,
            return_token_accuracy=True,
            ce_weight=np.ones(50257, np.float32),
        ),
    ],
)
def test_awkward_shapes_lower(program):
    assert kernel_count(lower_for_h100(*program())) == 2


@pytest.mark.parametrize("threads", [1, 2, 4, 8, 16, 32, 64, 128])
def test_layouts_give_each_thread_its_own_vector(threads):
    for vector in (1, 2, 4, 8):
        tile = rows.RowTile(rows.THREADS // threads, threads, vector)
        layout = tile.layout().to_mgpu()
        assert layout.base_tile_shape == (tile.rows, threads * vector)
        assert (layout.vector_length, layout.replication_factor) == (vector, 1)


def kernel_results(text):
    return re.findall(r"custom_call @mosaic_gpu.* -> (.*)", text)


def test_a_frozen_weight_gets_no_partial_sums():
    assert kernel_results(lower_for_h100(*programs.norm(64, 128, trained=1))) == ["tensor<64x128xbf16>"] * 2
    for program in programs.gated_norm(64, 128, trained=1), programs.convolution(64, 128, biased=True, trained=1):
        assert kernel_results(lower_for_h100(*program)) == ["tensor<64x128xbf16>"] * 2


def test_vmap_over_tokens_runs_the_kernel_of_the_whole_array():
    # A grid axis for the batch would hold at most 65535 tokens, each padded to a tile.
    def per_token(x, weight):
        return pk.relu2(pk.rms_norm(x, weight, implementation="mosaic"), implementation="mosaic")

    text = lower_for_h100(jax.vmap(per_token, in_axes=(0, None)), array(2**17, 64), array(64))
    assert kernel_results(text) == ["tensor<131072x64xbf16>", "tensor<8192x1024xbf16>"]


def test_the_overwriting_pass_needs_no_new_buffer():
    fn = functools.partial(gradients_and_product, "silu", "mosaic", overwrite=True)
    assert compile_offline(fn, *[array(4096, 14336)] * 3, donate_argnums=(0, 1, 2)).scratch_mib < 1

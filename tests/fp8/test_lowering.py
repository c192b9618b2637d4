"""What the compiler makes of FP8 for GPUs that are not there."""

import collections
import functools
import re

import jax
import pytest

import pallas_kernels as pk
from benchmarks.case import forward_backward
from benchmarks.model import steps
from benchmarks.offline import shaped
from pallas_kernels.ops.fp8 import normed
from pallas_kernels.ops.norm import NormOptions
from tests.fp8.support import MATRICES, step
from tests.rows.programs import array
from tests.sharding.meshes import make_mesh, on_both_axis_types
from tests.support.offline import absent_gpus, compile_offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering, pytest.mark.exhaustive]

_FP8_PRODUCT = 'custom_call_target="__cublas$lt$matmul$f8"'


def compiled(fn, *shapes, **options):
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh(absent_gpus(), ("device",)).abstract_mesh):
        return compile_offline(fn, *shapes, **options)


@pytest.mark.parametrize(("implementation", "in_cublas"), [(None, 0), ("portable", 9)])
def test_llama_3_8b_s_mlp_runs_nine_fp8_products_in_1600_mib(implementation, in_cublas):
    shapes = (16384, 4096), (4096, 14336), (4096, 14336), (14336, 4096), (16384, 4096)
    op = functools.partial(pk.gated_mlp, fp8=True, implementation=implementation)
    build = compiled(forward_backward(op, range(4)), *(array(*shape) for shape in shapes))
    build.assert_kernels_are_healthy()
    text = build.executable.as_text()
    assert text.count(_FP8_PRODUCT) == in_cublas
    assert len(re.findall(r'"mosaic_gpu_v2".*/matmul/\w+"', text)) == 9 - in_cublas
    assert len(re.findall('"ALG_DOT_ANY_F8_ANY_F8_F32"', text)) == in_cublas, "every sum is promoted"
    assert build.scratch_mib <= 1600
    assert not re.search(r"bf16\[(4096,14336|14336,4096)\]\S* fusion\(", text), "the matmul scales dW"


def test_llama_3_2_1b_s_step_fits_13500_mib_with_the_head_and_its_norms_quantise():
    shapes = jax.eval_shape(lambda: steps.inputs(steps.LLAMA_1B, 4, 4096, jax.random.key(0)))
    build = compiled(steps.ours(steps.LLAMA_1B, fp8=True, fp8_head=True), *shapes, compiler_options=steps.CUBLAS_ONLY)
    assert build.scratch_mib <= 13500
    norms = re.findall(r"= \(?(\w+)\[16384,2048\].*mosaic_gpu_v2.*/rms_norm/\w+\"", build.executable.as_text())
    # The one before attention runs in both passes. Only the last is in 16 bits.
    assert collections.Counter(norms) == {"f8e4m3fn": 3 * 16, "bf16": 1}


def test_llama_3_2_1b_s_loss_adds_to_the_table_s_gradient_inside_its_fp8_product():
    loss = forward_backward(functools.partial(pk.fused_linear_cross_entropy, fp8=True), (0, 1), cotangent=False)
    build = compiled(loss, array(16384, 2048), array(128256, 2048), array(16384, dtype="int32"))
    build.assert_kernels_are_healthy()
    products = [line for line in build.executable.as_text().splitlines() if _FP8_PRODUCT in line]
    # Two for the first chunk, and two in the loop over the others.
    assert sorted('"beta":1' in line for line in products) == [False, False, False, True]
    assert build.scratch_mib <= 2700


# A tile of one row has a single scale to write, which the interpreter does not treat apart.
@pytest.mark.parametrize(
    ("tokens", "width", "dtype"),
    [(1, 136, "bfloat16"), (1, 2048, "float16"), (6, 2304, "float32"), (301, 5120, "bfloat16"), (3, 16384, "bfloat16")],
)
def test_the_norm_quantises_tiles_of_any_height(tokens, width, dtype):
    def quantized(x, weight):
        return normed.quantized(normed.NormInput(x, weight, NormOptions(1e-5, 0.0, "llama")), x.dtype)

    compiled(quantized, array(tokens, width, dtype=dtype), array(width, dtype=dtype)).assert_kernels_are_healthy()


def test_a_frozen_kernel_costs_no_product_at_awkward_sizes():
    def frozen(x, kernel, dy):
        return step(lambda x: pk.fp8_dot_general(x, kernel, MATRICES))(x, dy)

    build = compiled(frozen, array(301, 136), array(136, 1000), array(301, 1000))
    build.assert_kernels_are_healthy()
    assert build.executable.as_text().count(_FP8_PRODUCT) == 2


@pytest.mark.parametrize("sizes", [(1, 7, 6), (5, 1, 6), (5, 7, 1)], ids=str)
def test_a_product_with_a_vector_keeps_every_rounding(sizes):
    assert_widened_after_rounding(compiled, *sizes)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)], ids=str)
def test_a_gpu_without_fp8_keeps_every_rounding(capability):
    assert_widened_after_rounding(functools.partial(compile_offline, capability=capability), 48, 64, 32)


def assert_widened_after_rounding(build, tokens, depth, width):
    """XLA drops a cast to FP8 that it sees undone. There are five: x, dy, the kernel twice, and one side of dW."""
    product = step(functools.partial(pk.fp8_dot_general, dimension_numbers=MATRICES, implementation="xla"))
    shapes = (tokens, depth), (depth, width), (tokens, width)
    text = build(product, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)).executable.as_text()
    assert _FP8_PRODUCT not in text
    assert len(re.findall(r"= f8e4m3fn\S* convert\(", text)) == 5


@on_both_axis_types
def test_a_split_mlp_keeps_the_main_loop_and_splits_its_gradients_as_its_arrays(kind):
    mesh = make_mesh(kind, (2, 2), devices=absent_gpus(4))
    x, kernel = shaped(mesh, (32768, 4096), "bfloat16", "data"), shaped(mesh, (4096, 16384), "bfloat16", None, "model")
    arrays = x, kernel, kernel, shaped(mesh, (16384, 4096), "bfloat16", "model")
    build = compile_offline(step(functools.partial(pk.gated_mlp, fp8=True, implementation="mosaic")), *arrays, x)
    build.assert_kernels_are_healthy()
    assert _FP8_PRODUCT not in build.executable.as_text()
    for found, wanted in zip(build.executable.output_shardings[1], arrays, strict=True):
        assert found.is_equivalent_to(wanted.sharding, 2)

"""What the compiler makes of FP8 for GPUs that are not there."""

import functools
import re

import jax
import pytest

import pallas_kernels as pk
from benchmarks.case import forward_backward
from tests.fp8.support import MATRICES, step
from tests.rows.programs import array
from tests.support.offline import absent_gpus, compile_offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering, pytest.mark.exhaustive]

_FP8_PRODUCT = 'custom_call_target="__cublas$lt$matmul$f8"'


def compiled(fn, *shapes):
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh(absent_gpus(), ("device",)).abstract_mesh):
        return compile_offline(fn, *shapes)


def test_llama_3_8b_s_mlp_runs_nine_fp8_products_in_1600_mib():
    shapes = (16384, 4096), (4096, 14336), (4096, 14336), (14336, 4096), (16384, 4096)
    build = compiled(
        forward_backward(functools.partial(pk.gated_mlp, fp8=True), range(4)), *(array(*shape) for shape in shapes)
    )
    build.assert_kernels_are_healthy()
    text = build.executable.as_text()
    assert text.count(_FP8_PRODUCT) == 9
    assert len(re.findall('"ALG_DOT_ANY_F8_ANY_F8_F32"', text)) == 9, "every sum is promoted"
    assert build.scratch_mib <= 1600


def test_a_frozen_kernel_costs_no_product_at_awkward_sizes():
    def frozen(x, kernel, dy):
        return step(lambda x: pk.fp8_dot_general(x, kernel, MATRICES))(x, dy)

    build = compiled(frozen, array(301, 136), array(136, 1000), array(301, 1000))
    build.assert_kernels_are_healthy()
    assert build.executable.as_text().count(_FP8_PRODUCT) == 2


@pytest.mark.parametrize("sizes", [(1, 7, 6), (5, 1, 6), (5, 7, 1)], ids=str)
def test_a_product_with_a_vector_compiles(sizes):
    tokens, depth, width = sizes
    product = step(functools.partial(pk.fp8_dot_general, dimension_numbers=MATRICES, implementation="xla"))
    build = compiled(product, array(tokens, depth), array(depth, width), array(tokens, width))
    assert _FP8_PRODUCT not in build.executable.as_text()

"""What the compiler makes of `moe_mlp` at Qwen3 30B-A3B's size, for an H100 that is not there."""

import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from benchmarks.case import forward_backward
from tests.rows.programs import array
from tests.support.kernels import kernel_count, lower_for_h100
from tests.support.offline import compile_offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering, pytest.mark.exhaustive]


def step(implementation, wrt=(0, 1, 2, 3, 5), experts=128, **options):
    kernels = array(experts, 2048, 768), array(experts, 2048, 768), array(experts, 768, 2048)
    routing = array(16384, 8, dtype=jnp.int32), array(16384, 8, dtype=jnp.float32)
    fn = forward_backward(lambda *arrays: pk.moe_mlp(*arrays, implementation=implementation, **options), wrt)
    return fn, array(16384, 2048), *kernels, *routing, array(16384, 2048)


def test_the_kernels_are_healthy_and_nothing_waits_for_the_host():
    build = compile_offline(*step("mosaic"))
    build.assert_kernels_are_healthy()
    assert build.scratch_mib <= 1600
    assert not any(f" {op}(" in build.executable.as_text() for op in ("while", "conditional"))


@pytest.mark.parametrize("wrt", [(0, 5), (0, 3, 5)], ids=["frozen", "trained"])
def test_gpt_oss_s_kernels_are_healthy(wrt):
    compile_offline(*step("mosaic", wrt, activation="gpt_oss")).assert_kernels_are_healthy()


def test_frozen_experts_cost_no_product_of_their_own():
    lines = lower_for_h100(*step("mosaic", wrt=(0, 5))).splitlines()
    kernels = [line for line in lines if kernel_count(line)]
    spreads, sums = (sum(name in kernel for kernel in kernels) for name in ("experts_spread", "experts_combine"))
    products = len(kernels) - spreads - sums
    assert (products, spreads, sums) == (4, 2, 2)


def test_the_xla_path_needs_memory_for_the_pairs_alone():
    few, many = (compile_offline(*step("xla", (0, 5), experts)).scratch_mib for experts in (16, 128))
    assert many < 1.5 * few

"""Compiles the losses' default path for the compute capability on the command line, and checks what comes of it."""

import sys
from unittest import mock

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels import device
from tests.support.offline import compile_offline

TOKENS, HIDDEN, VOCABULARY = 32768, 256, 50257
LOSSES = (
    pk.fused_linear_cross_entropy,
    lambda *arrays: sum(pk.token_statistics(*arrays, temperature=0.7)).sum(),
    lambda x, weight, _: pk.fused_linear_distillation_loss(x, weight, 2 * x, weight, beta=0.5),
)


def main(major, minor):
    arrays = ((TOKENS, HIDDEN), jnp.bfloat16), ((VOCABULARY, HIDDEN), jnp.bfloat16), ((TOKENS,), jnp.int32)
    shapes = [jax.ShapeDtypeStruct(*array) for array in arrays]
    options = {"capability": (major, minor), "compiler_options": {"xla_gpu_enable_triton_gemm": False}}
    for loss in LOSSES:
        with mock.patch.object(device, "current_gpu", return_value=device.Gpu((major, minor), sm_count=108)):
            build = compile_offline(jax.value_and_grad(loss, (0, 1)), *shapes, **options)
        build.assert_kernels_are_healthy()
        assert all(f"for 'sm_{major}{minor}" in report for report in build.ptxas_reports), build.ptxas_reports
        assert build.scratch_mib < TOKENS * VOCABULARY * 2 / 2**20 / 4, build.scratch_mib


if __name__ == "__main__":
    main(*map(int, sys.argv[1].split(".")))

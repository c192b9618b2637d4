"""Compiles programs for any generation of GPU, and checks what comes of them."""

import concurrent.futures
import multiprocessing
from unittest import mock

from pallas_kernels import device
from tests.support import jax_internals
from tests.support.offline import HOPPER, compile_offline


def compile_all(programs, capability, **limits):
    """`programs` is a module's function that lists `(function, *shapes)`. `limits` are those of `_compile_here`."""
    if capability == HOPPER:
        return _compile_here(programs, capability, **limits)
    # Mosaic GPU keeps the first target of a process for good.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_compile_here, programs, capability, **limits).result()


def _compile_here(programs, capability, *, scratch_mib, kernels=None, spill_bytes=0):
    """Each program has so many `kernels`, and less scratch than `scratch_mib`."""
    gpu = device.Gpu(capability, sm_count=108)
    with mock.patch.object(device, "current_gpu", return_value=gpu), jax_internals.shared_memory_of(gpu.shared_bytes):
        for program in programs():
            options = {"capability": capability, "compiler_options": {"xla_gpu_enable_triton_gemm": False}}
            build = compile_offline(*program, **options)
            reports = build.ptxas_reports
            build.assert_kernels_are_healthy(spill_bytes)
            assert all("for 'sm_{}{}".format(*capability) in report for report in reports), reports
            assert kernels in (None, len(reports)), reports
            assert build.scratch_mib < scratch_mib, build.scratch_mib

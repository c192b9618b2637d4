"""Runs kernels on whatever this machine has: compiled on a GPU, interpreted on a CPU."""

import contextlib

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.support import jax_internals


def on_gpu():
    return jax.default_backend() == "gpu"


@contextlib.contextmanager
def running_kernels():
    """Without a GPU, kernels traced in this context are interpreted, and a race or a leaked barrier fails the test."""
    if on_gpu():
        yield
        return
    params = plgpu.InterpretGPUParams(detect_races=True)
    with jax_internals.race_reports() as detectors, plgpu.force_gpu_interpret_mode(params):
        yield
        jax.effects_barrier()
    assert not any(detector.races_found for detector in detectors), "the interpreter found a race"


def lower_for_h100(fn, *shapes):
    """The StableHLO text of `fn` for an H100. This checks layouts, shared memory and TMA rules."""
    return jax.jit(fn).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()


def kernel_count(text):
    """How many Mosaic GPU kernels a lowered program holds."""
    return text.count("custom_call @mosaic_gpu")

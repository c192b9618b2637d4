"""Prints where the GPU's time goes in our decoder's step of the "model" benchmark."""

import collections
import functools
import pathlib
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import jax

from benchmarks.model import steps

# A kernel belongs to the first group whose pattern its name holds.
GROUPS = {
    "Attention": "cudnn|attention",
    "Matmuls in cuBLAS": "nvjet|gemm|cublas|cutlass",
    "MLP matmuls with the activation": "gated_|experts_inner",
    "Other matmuls on our main loop": "^(experts_)?(matmul|weight_gradient)",
    "Logits with the exponentials": "loss_",
    "Norms": "rms_norm",
    "RoPE": "rope",
    "All else": "",
}
_CALLS = 3


def compile_step() -> Callable[[], Callable[[], Any]]:
    """Compiles without allocating. The result makes the inputs, and returns a function that runs one step."""
    make = jax.jit(functools.partial(steps.inputs, steps.LLAMA_1B, 4, 4096)).lower(jax.random.key(0, impl="rbg"))
    step = jax.jit(steps.ours(steps.LLAMA_1B), compiler_options=steps.CUBLAS_ONLY).lower(*make.out_info).compile()
    make_inputs = make.compile()
    return lambda: functools.partial(step, *make_inputs(jax.random.key(0, impl="rbg")))


def kernel_milliseconds(call: Callable[[], Any]) -> dict[str, float]:
    for _ in range(_CALLS):
        jax.block_until_ready(call())
    times: dict[str, float] = collections.defaultdict(float)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(_CALLS):
                jax.block_until_ready(call())
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        streams = [line for plane in planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
        for stream in streams:
            for event in stream.events:
                times[event.name] += event.duration_ns / 1e6 / _CALLS
    return times


def table(times: Mapping[str, float]) -> str:
    grouped: dict[str, dict[str, float]] = {group: {} for group in GROUPS}
    for name, ms in sorted(times.items(), key=lambda item: -item[1]):
        grouped[next(group for group, pattern in GROUPS.items() if re.search(pattern, name))][name] = ms
    lines = []
    for group, kernels in grouped.items():
        lines.append(f"{sum(kernels.values()):8.2f} ms {sum(kernels.values()) / sum(times.values()):6.1%}  {group}")
        lines += [f"{ms:20.2f} ms  {name[:90]}" for name, ms in kernels.items() if ms >= 0.05]
    return "\n".join(lines)


if __name__ == "__main__":
    if jax.default_backend() != "gpu":
        raise SystemExit("The profile needs a GPU.")
    print(table(kernel_milliseconds(compile_step()())))

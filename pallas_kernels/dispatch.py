"""Picks "mosaic", "portable" or "xla" for one call, and says why."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import jax

from pallas_kernels import device

Implementation = Literal["mosaic", "portable", "xla"]

_logger = logging.getLogger("pallas_kernels")


class PathChoice(NamedTuple):
    op: str
    implementation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op} runs on {self.implementation}: {self.reason}"


_recordings: dict[object, list[PathChoice]] = {}


@contextlib.contextmanager
def recorded_choices() -> Iterator[list[PathChoice]]:
    """Gives a list that gets the choice of each op that any thread traces meanwhile. A cached trace makes none."""
    key = object()
    try:
        yield _recordings.setdefault(key, [])
    finally:
        del _recordings[key]


def choose(
    op: str,
    requested: Implementation | None,
    *operands: object,
    needs_hopper: bool = False,
    has_portable: bool = False,
    obstacle: str | None = None,
    xla_wins: str | None = None,
) -> Implementation:
    """Resolves an op's `implementation` argument.

    "portable" asks for what None gives on GPUs other than Hoppers. Only an op that `has_portable` gets it back.

    Args:
      op: The op's public name.
      requested: The caller's `implementation`.
      *operands: The op's main arrays; outside `jit` they tell which device runs it.
      needs_hopper: The kernel uses wgmma. Other kernels need Ampere or newer.
      has_portable: The op has a second kernel, for those GPUs.
      obstacle: Why the kernel cannot serve these arguments, if it cannot.
      xla_wins: Why XLA is the faster choice although the kernel could run, if it is.
    """
    if requested not in (None, *get_args(Implementation)):
        raise ValueError(f"{op}: implementation={requested!r} is unknown; pass 'mosaic', 'portable', 'xla' or None.")
    if requested == "xla":
        return report(op, "xla", "requested")
    # Before looking at the device, which starts JAX's back end: `DecoderConfig` checks its RoPE settings through here.
    if requested != "mosaic" and xla_wins:
        return report(op, "xla", xla_wins)
    gpu = device.current_gpu(*operands)
    kernel: Implementation = "portable" if has_portable and not takes_hopper(requested, *operands) else "mosaic"
    needs_hopper = needs_hopper and kernel == "mosaic"
    if needs_hopper and requested == "portable":
        return report(op, "xla", "the kernel needs a Hopper GPU, and 'portable' was requested")
    obstacle = _kernel_obstacle(gpu, needs_hopper, obstacle)
    if requested == "mosaic" and obstacle:
        raise ValueError(
            f"{op}: implementation='mosaic' cannot run, because {obstacle}. Pass implementation=None or 'xla'."
        )
    if requested is None and gpu is None:
        return report(op, "xla", "the device is not an NVIDIA GPU")
    if obstacle:
        _warn_once(op, obstacle)
        return report(op, "xla", obstacle)
    return report(op, kernel, "requested" if requested else "the kernel serves these arguments on this GPU")


def takes_hopper(requested: Implementation | None, *operands: object) -> bool:
    """Whether an op may use the instructions that only Hopper has."""
    return requested != "portable" and (device.current_gpu(*operands) or device.target_gpu()).capability[0] == 9


def kernel_serves(*operands: object, needs_hopper: bool = False, obstacle: str | None = None) -> bool:
    """Whether `choose` would pick the kernel by default. Nothing is logged."""
    gpu = device.current_gpu(*operands)
    return gpu is not None and not _kernel_obstacle(gpu, needs_hopper, obstacle)


def report[Path: str](op: str, path: Path, reason: str) -> Path:
    _logger.info("%s", choice := PathChoice(op, path, reason))
    for recording in list(_recordings.values()):
        recording.append(choice)
    return path


def _kernel_obstacle(gpu: device.Gpu | None, needs_hopper: bool, obstacle: str | None) -> str | None:
    return _hardware_obstacle(gpu, needs_hopper) or obstacle or _x64_obstacle()


def _hardware_obstacle(gpu: device.Gpu | None, needs_hopper: bool) -> str | None:
    if gpu is None:
        return None
    major, minor = gpu.capability
    if needs_hopper and major != 9:
        return f"the kernel needs a Hopper GPU (compute capability 9.0), and this one is {major}.{minor}"
    if major < 8:
        return f"the kernel needs compute capability 8.0 or higher, and this GPU is {major}.{minor}"
    return None


def _x64_obstacle() -> str | None:
    """Python integers would widen beside the kernels' int32 indices."""
    return "jax_enable_x64 is on, and the kernels need it off" if jax.enable_x64.value else None


@functools.cache
def _warn_once(op: str, obstacle: str) -> None:
    _logger.warning("%s falls back to XLA, because %s. Pass implementation='xla' to silence this.", op, obstacle)

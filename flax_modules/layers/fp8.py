"""The layers' `fp8` option, which leaves a matmul in 16 bits where FP8 would not be faster."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Literal

import jax

from pallas_kernels.internal import NormInput, report, require_choice

type Fp8 = bool | Literal["always"]

# What FP8 saves grows with all three sizes of a matmul, and each array's passes of rounding and scaling with two. At
# an H100's rates, those passes cost what is saved with this many features, or for the kernel, this many tokens.
_EVEN_AT_FEATURES = 1000
_EVEN_AT_TOKENS = 1300
# A narrower matmul, such as that of a gate for each head, gains nothing even from an input that is rounded already.
LEAST_SHARING_WIDTH = 128

_normed: contextvars.ContextVar[tuple[jax.Array, Callable[[], NormInput]] | None]
_normed = contextvars.ContextVar("normed", default=None)


def checked(fp8: Fp8, name: str = "fp8") -> Fp8:
    require_choice(name, fp8, (False, True, "always"))
    return fp8


def applies(fp8: Fp8, x: jax.Array, width: int) -> bool:
    """Whether one device's matmul to `width` features runs in FP8. Only shapes decide, so all GPUs do the same."""
    if not fp8 or fp8 == "always":
        return bool(fp8)
    tokens, depth = math.prod(x.shape[:-1]), x.shape[-1]
    if tokens * depth * width and _EVEN_AT_TOKENS / tokens + _EVEN_AT_FEATURES * (1 / depth + 1 / width) < 1:
        return True
    report(f"A matmul of {tokens} tokens from {depth} features to {width}", x.dtype.name, "FP8 would not be faster")
    return False


@contextlib.contextmanager
def made_by_norm(normed: jax.Array, source: Callable[[], NormInput]) -> Iterator[None]:
    """Tells the layers that get this very array where it came from, so that the norm's kernel can quantise it."""
    token = _normed.set((normed, source))
    try:
        yield
    finally:
        _normed.reset(token)


def source_of(x: jax.Array) -> NormInput | None:
    normed, source = _normed.get() or (None, None)
    return source() if source and x is normed else None

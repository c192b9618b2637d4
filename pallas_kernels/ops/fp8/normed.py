"""Rounds RMSNorm's output to E4M3 in the norm's own kernel, so that it is never written in 16 bits."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.fp8_scales import Scaled
from pallas_kernels.mosaic.rows import merging_vmap
from pallas_kernels.mosaic.rows import norm as kernels
from pallas_kernels.ops.norm import NormOptions


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NormInput:
    """The arguments of a call to `rms_norm`."""

    x: Any
    weight: Any
    options: NormOptions = dataclasses.field(metadata={"static": True})


def quantized(source: NormInput | None, dtype: jnp.dtype) -> Scaled | None:
    """The norm as a matrix of tokens that stands for `dtype`, without a gradient. None where the kernel cannot run.

    Call it inside the op's `jit`. Where `jax.checkpoint` keeps an array that the forward pass reads too, it rounds that
    to its dtype's bits in IEEE's manner, which makes NaN of E4M3's values above 240.
    """
    if source is None or kernels.obstacle(source.x.shape):
        return None
    run = merging_vmap(functools.partial(kernels.forward, quantize=True, **vars(source.options)))
    x, weight = lax.stop_gradient((source.x, source.weight))
    return Scaled(dtype, *run([x.reshape(-1, x.shape[-1])], weight))

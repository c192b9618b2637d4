"""Casts a model's kernels ahead of a loop, in which each call of a layer would cast them again."""

from collections.abc import Iterator

import jax.numpy as jnp
from flax import nnx

from flax_modules.layers.experts.layer import MixtureOfExperts
from flax_modules.layers.experts.projection import PROJECTIONS
from flax_modules.layers.linear import Linear
from flax_modules.layers.mixers.mixer import Mixer


def cast_kernels[Model: nnx.Module](model: Model) -> Model:
    """A copy of `model` in which the `Linear`s, MLPs and experts with `dtype=bfloat16` have bfloat16 kernels.

    Make it before a loop over microbatches, out of which XLA moves no cast. It gives the same results. Those kernels'
    gradients are bfloat16 too, so add them to totals that are like `model`. Tables, routers and adapters stay as they
    are, and so do layers with `fp8` or `quantize`. Mixers, tiled MLPs and decoders with `remat` keep no casts for their
    backward pass, so they get none here either, and the step needs no more memory.
    """
    copy = nnx.clone(model)
    for layer, kernel in _kernels(copy):
        # In float16, a gradient could overflow or underflow.
        if isinstance(kernel, nnx.Param) and layer.dtype is not None and jnp.dtype(layer.dtype) == jnp.bfloat16:
            kernel.set_value(kernel.get_value().astype(jnp.bfloat16))
    return copy


def _kernels(module: nnx.Module) -> Iterator[tuple[Linear | MixtureOfExperts, nnx.Variable]]:
    if isinstance(module, Mixer) or any(getattr(module, option, None) for option in ("remat", "tiled", "fp8")):
        return
    if isinstance(module, Linear):
        yield module, module.kernel
    if isinstance(module, MixtureOfExperts):
        yield from ((module, getattr(module, f"{name}_kernel")) for name in PROJECTIONS)
    for _, child in nnx.iter_children(module):
        if isinstance(child, nnx.Module):
            yield from _kernels(child)

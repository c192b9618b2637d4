"""Casts a model's kernels ahead of a loop, in which each call of a layer would cast them again."""

import jax.numpy as jnp
from flax import nnx

from flax_modules.layers.experts.layer import MixtureOfExperts
from flax_modules.layers.experts.projection import PROJECTIONS
from flax_modules.layers.linear import Linear


def cast_kernels[Model: nnx.Module](model: Model) -> Model:
    """A copy of `model` in which the kernels of `Linear`s, MLPs and experts have the `dtype` that they compute in.

    Make it before a loop over microbatches, out of which XLA moves no cast. It gives the same results. Its kernels'
    gradients have that dtype too, so add them to totals that are like `model`. All other parameters are shared.
    """
    copy = nnx.clone(model)
    for _, layer in nnx.iter_graph(copy):
        if not isinstance(layer, Linear | MixtureOfExperts) or layer.dtype is None:
            continue
        for name in ["kernel"] if isinstance(layer, Linear) else [f"{name}_kernel" for name in PROJECTIONS]:
            kernel = getattr(layer, name)
            if isinstance(kernel, nnx.Param) and jnp.dtype(layer.dtype).itemsize < kernel.dtype.itemsize:
                kernel.set_value(kernel.get_value().astype(layer.dtype))
    return copy

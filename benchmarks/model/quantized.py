"""Steps of adapters on a quantised base."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.case import normal
from benchmarks.model import steps
from benchmarks.model.steps import Weights
from flax_modules import Decoder, DecoderConfig
from pallas_kernels.internal import Quantized

# The root of the mean square of NVFP4's 16 values.
_CODES_DEVIATION = 2.9


def in_fp8(config: DecoderConfig, weights: Weights, *others: jax.Array) -> tuple[Any, ...]:
    """`steps.inputs`, for `steps.ours` with `quantize="fp8"`."""
    rounded = dict(weights)
    for name, stored in steps.abstract(config, quantize="fp8")._params().items():
        if stored.storage.quantize:
            parts = jax.tree.leaves(Quantized.of("fp8", weights[name].mT))
            rounded |= {name + suffix: part for suffix, part in zip(stored.parts, parts, strict=True)}
    return rounded, *others


def nvfp4_inputs(config: DecoderConfig, batch: int, length: int, key: jax.Array, **options: Any) -> tuple[Any, ...]:
    """A decoder and ids. Its matrices are drawn as codes, so no wider form of them ever exists."""
    model = steps.abstract(config, quantize="nvfp4", scan_layers=True, **options)
    leaves, structure = jax.tree.flatten_with_path(model)
    *keys, ids_key = jax.random.split(key, len(leaves) + 1)

    def draw(key: jax.Array, path: str, like: Any) -> jax.Array:
        if like.dtype == jnp.uint8:
            return _codes(key, like.shape)
        if "scale" in path:
            value = config.initializer_range / _CODES_DEVIATION if "scale_2" in path else 1
            return jnp.full(like.shape, value, like.dtype)
        return _normal(key, like.shape, like.dtype, config.initializer_range)

    drawn = (draw(key, jax.tree_util.keystr(path), like) for key, (path, like) in zip(keys, leaves, strict=True))
    return jax.tree.unflatten(structure, drawn), jax.random.randint(ids_key, (batch, length), 0, config.vocab_size)


def adapters_step(model: Decoder, ids: jax.Array) -> Any:
    return nnx.value_and_grad(Decoder.loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, ids)


_normal = jax.jit(normal, static_argnums=(1, 2, 3))


@jax.jit(static_argnums=1)
def _codes(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Layer by layer, since the generator's scratch is several times its result."""
    draw = functools.partial(jax.random.bits, shape=shape[1:], dtype=jnp.uint8)
    return jax.lax.map(draw, jax.random.split(key, shape[0]))

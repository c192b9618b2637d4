"""The checks that these losses share, and the form of their results."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.ops.checks import float_array, require_shape
from pallas_kernels.ops.loss.options import finite_number

Metrics = dict[str, jax.Array]


def number_in(name: str, value: Any, least: float, most: float = math.inf) -> float:
    if not least <= (number := finite_number(name, value)) <= most:
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name}={value} is out of range; pass a value {span}.")
    return number


def positive_number(name: str, value: Any) -> float:
    if (number := finite_number(name, value)) <= 0:
        raise ValueError(f"{name}={value} is not positive; pass a value above 0.")
    return number


def log_probabilities(**named: ArrayLike) -> list[jax.Array]:
    """The arrays in float32. They must have one shape: broadcasting `[n]` against `[n, 1]` would pair all with all."""
    arrays = [float_array(name, value).astype(jnp.float32) for name, value in named.items()]
    for name, array in zip(named, arrays, strict=True):
        require_shape(name, array, arrays[0].shape, f"like {next(iter(named))}")
    return arrays


def broadcast_float32(name: str, value: ArrayLike, shapes: dict[tuple[int, ...], str]) -> jax.Array:
    """`value` in float32, with trailing axes added up to the rank of the first of its allowed `shapes`.

    `shapes` maps each to what it holds one value for. A scalar is allowed too.
    """
    array = jnp.asarray(value).astype(jnp.float32)
    if array.ndim and array.shape not in shapes:
        allowed = ", ".join(f"{shape} for each {unit}" for shape, unit in shapes.items())
        raise ValueError(f"{name} has shape {array.shape}; pass {allowed}, or a scalar.")
    return jnp.expand_dims(array, tuple(range(array.ndim, len(next(iter(shapes))))))


def with_metrics(loss: jax.Array, metrics: Metrics, wanted: bool) -> Any:
    """What `return_metrics` gives: a pair that suits `has_aux=True`."""
    return (loss, lax.stop_gradient(metrics)) if wanted else loss

"""FP8's scales, as formulas that run in XLA and inside a kernel alike.

Every scale is a power of two, so applying one rounds nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
LARGEST = 448.0  # 1.75 * 2**8

# From float32 matrices to others of their shape, element by element.
type Formula = Callable[..., Sequence[jax.Array]]

_ONE_EXPONENT = 1 << 23


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled:
    """Stands for `values * rows[:, None] * columns + bias` in `dtype`. Whatever reads it applies the vectors."""

    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    values: Any
    rows: Any = None
    columns: Any = None
    bias: Any = None
    exact: Any = None  # what was quantised, while that is still at hand

    def widened(self) -> jax.Array:
        rows = None if self.rows is None else self.rows[:, None]
        columns, bias = (None if vector is None else vector[None] for vector in (self.columns, self.bias))
        return apply_scales(self.values, rows, columns, bias)


def dense(matrix: Scaled | jax.Array) -> jax.Array:
    if not isinstance(matrix, Scaled):
        return matrix
    return matrix.widened().astype(matrix.dtype) if matrix.exact is None else matrix.exact


def apply_scales(values: jax.Array, rows: Any, columns: Any, bias: Any) -> jax.Array:
    """In float32. The vectors are None, or already broadcast."""
    values = values.astype(jnp.float32)
    for scale in (columns, rows):
        values = values if scale is None else values * scale
    return values if bias is None else values + bias.astype(jnp.float32)


def scale_and_inverse(largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least power of two that brings a row's largest magnitude within range, and its reciprocal.

    A row of zeros gets the scale 0, so that it has no say where rows' scales are compared. One with a NaN or an
    infinity gets NaN, since the cast would hide an infinity.
    """
    largest = largest.astype(jnp.float32)
    bits = lax.bitcast_convert_type(largest, jnp.int32)
    # A mantissa above 1.75 carries into the exponent.
    power = jnp.maximum((bits + (_ONE_EXPONENT // 4 - 1 - 8 * _ONE_EXPONENT)) & -_ONE_EXPONENT, _ONE_EXPONENT)
    scale, inverse = (lax.bitcast_convert_type(word, jnp.float32) for word in (power, 254 * _ONE_EXPONENT - power))
    return jnp.where(largest < jnp.inf, jnp.where(largest > 0, scale, 0.0), jnp.nan), inverse

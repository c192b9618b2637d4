"""What adapters add to a gated MLP's three layers, and their gradients.

Adding an adapter's term to gate, up or dh would write and read that `[tokens, intermediate]` array once more, and
part the activation from its product. So the rank features join a fused product as further depth instead.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.matmul.operands import DEPTH, Operands


class Terms(NamedTuple):
    """Gate gains `features @ gate_b`, up `features @ up_b`, and the output `(h @ down_a) @ down_b`."""

    features: Any = None
    gate_b: Any = None
    up_b: Any = None
    down_a: Any = None
    down_b: Any = None
    selection: Any = None  # the arguments of `select` for the down adapter's columns

    def columns(self, h: jax.Array) -> jax.Array:
        return select(times(h, self.down_a), *self.selection)

    def column_gradient(self, dy: jax.Array) -> jax.Array:
        return select(times(dy, self.down_b.T), *self.selection)


NO_TERMS = Terms()


def select(columns: jax.Array, keep: jax.Array | None, stray: jax.Array | None = None) -> jax.Array:
    """Zeros the columns of other tokens' adapters. A stray token gets NaN, which the second product spreads."""
    if keep is None:
        return columns
    return jnp.where(keep, columns, 0 if stray is None else jnp.where(stray, jnp.nan, 0).astype(columns.dtype))


def as_depth(lhs: jax.Array, rhs: list[jax.Array], transposed: bool) -> Operands:
    """`lhs @ rhs` as whole steps of the main loop."""
    missing = (0, -lhs.shape[1] % DEPTH if lhs.shape[1] else DEPTH)
    padded = [jnp.pad(matrix.astype(lhs.dtype), (missing, (0, 0))) for matrix in rhs]
    return Operands(jnp.pad(lhs, ((0, 0), missing)), [matrix.T if transposed else matrix for matrix in padded])


def times(activations: jax.Array, matrix: jax.Array) -> jax.Array:
    return activations @ matrix.astype(activations.dtype)

"""One call's sizes, and the forms in which the kernels take its arrays."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.tile import as_rows
from pallas_kernels.scores import Scores

# No tile reaches further than this past the end of a vector.
_OVERHANG = 256
# The head sizes of keys and values for which there are tilings. Others are padded to the first pair that holds them.
WIDTHS = {64: 64, 128: 128, 192: 128, 256: 256}


@dataclasses.dataclass(frozen=True)
class AttentionProblem:
    scores: Scores
    batch: int
    queries: int
    keys: int
    query_heads: int
    key_heads: int
    # The head size of queries and keys as the kernels see it.
    width: int

    @classmethod
    def of(cls, query: jax.Array, value: jax.Array, scores: Scores) -> Self:
        (batch, queries, query_heads, size), (_, keys, key_heads, value_size) = query.shape, value.shape
        width = next(width for width in WIDTHS if size <= width and value_size <= WIDTHS[width])
        return cls(scores, batch, queries, keys, query_heads, key_heads, width)

    @property
    def value_width(self) -> int:
        return WIDTHS[self.width]

    @property
    def widths(self) -> tuple[int, int]:
        return self.width, self.value_width

    @property
    def heads_per_key(self) -> int:
        return self.query_heads // self.key_heads

    @property
    def vector_length(self) -> int:
        return self.queries + -self.queries % 64 + _OVERHANG

    def output_types(self, query: jax.Array) -> list[jax.ShapeDtypeStruct]:
        """The forward kernel's results, from the queries' matrix."""
        output = jax.ShapeDtypeStruct((*query.shape[:2], self.query_heads * self.value_width), query.dtype)
        return [output, jax.ShapeDtypeStruct((self.batch, self.query_heads, self.vector_length), jnp.float32)]

    def to_vector(self, per_query: jax.Array, fill: float) -> jax.Array:
        padding = [(0, 0)] * (per_query.ndim - 1) + [(0, self.vector_length - self.queries)]
        return jnp.pad(per_query, padding, constant_values=fill)


def to_matrix(array: jax.Array, width: int) -> jax.Array:
    """`[batch, length, heads * width]`."""
    return as_rows(jnp.pad(array, ((0, 0), (0, 0), (0, 0), (0, width - array.shape[-1]))))


def from_matrix(matrix: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return matrix.reshape(*matrix.shape[:2], shape[2], -1)[:, : shape[1], :, : shape[3]]

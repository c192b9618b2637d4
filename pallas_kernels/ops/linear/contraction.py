"""Runs a bare matmul wherever it is best: in FP8, on the main loop, a tile at a time, or in XLA."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import device
from pallas_kernels.dispatch import Implementation
from pallas_kernels.fp8_scales import Scaled, dense
from pallas_kernels.mosaic.epilogues import linear as kernels
from pallas_kernels.mosaic.epilogues.linear import Layers
from pallas_kernels.mosaic.matmul.operands import DEPTH, Operands
from pallas_kernels.mosaic.matmul.order import Groups
from pallas_kernels.ops.bias import add_bias
from pallas_kernels.ops.fp8 import matmuls as fp8
from pallas_kernels.ops.linear import grouped
from pallas_kernels.varying import vary_together

type Matrix = jax.Array | Scaled


class Term(NamedTuple):
    """`lhs @ rhs`, or with `transposed`, `lhs @ rhs.T`. A `Scaled` matrix meets an `Fp8Kernel`."""

    lhs: Any
    rhs: Any
    transposed: bool = False


class Contraction(NamedTuple):
    """Where matmuls may run. With `groups`, each group of rows has a matrix of its own."""

    implementation: Implementation = "xla"
    groups: Groups | None = None

    def sum_of_terms(
        self, terms: Sequence[Term], bias: Any = None, addend: Any = None, dtype: DTypeLike | None = None
    ) -> Matrix:
        """Plus `bias` and `addend`; by default in the dtype of the first `lhs`. One FP8 term keeps its scales apart."""
        (lhs, rhs, transposed), dtype = terms[0], jnp.dtype(dtype or terms[0].lhs.dtype)
        if not isinstance(lhs, Scaled) and lhs.ndim == 2:
            width, depth = rhs.shape[-2 if transposed else -1], sum(term.lhs.shape[1] for term in terms)
            if self._takes_main_loop(lhs, width, (len(lhs), width, depth)):
                layer, is_streamed = self.layers([terms], [bias]), addend is not None and addend.dtype == lhs.dtype
                y = kernels.project(layer, dtype, addend if is_streamed else None)
                return y if is_streamed or addend is None else addend + y
        if self.groups:
            return grouped.over_tiles(functools.partial(_tile_sum, terms), self.groups, *(term.lhs for term in terms))
        parts = [_one_term(term, None if index else bias, dtype) for index, term in enumerate(terms)]
        parts += [] if addend is None else [addend]
        return parts[0] if len(parts) == 1 else functools.reduce(operator.add, map(dense, parts))

    def over_tokens(self, left: Any, right: Any, dtype: DTypeLike, total: jax.Array | None = None) -> jax.Array:
        """`left.T @ right`, rounded once from its float32 sum to `dtype`, and then added to any `total`."""
        if isinstance(left, Scaled):
            result = fp8.contract_tokens(self.implementation, left, right, dtype)
        elif self._takes_main_loop(left, right.shape[1], (left.shape[1], right.shape[1], len(left))):
            return kernels.contract_tokens(left, right, dtype, total, self.groups, self._is_portable)
        elif self.groups:
            result = grouped.contract_tokens(self.groups, left, right).astype(dtype)
        else:
            result = _dot(left, 0, right, 0, dtype if dtype == left.dtype else jnp.float32).astype(dtype)
        return result if total is None else total + result

    def sum_rows(self, rows: jax.Array) -> jax.Array:
        return grouped.sum_rows(self.groups, rows) if self.groups else rows.sum(axis=0, dtype=jnp.float32)

    def layers(self, sums: Sequence[Sequence[Term]], biases: Sequence[Any]) -> Layers:
        """Sums whose terms have the same `lhs`s, for the main loop. All but the first term join it as further depth."""
        first, *others = zip(*sums, strict=True)
        x, transposed = first[0].lhs, first[0].transposed

        def as_depth(terms: Sequence[Term]) -> Operands:
            depth = terms[0].lhs.shape[1]
            missing = max(DEPTH, depth + -depth % DEPTH) - depth

            def padded(matrix: jax.Array, axis: int) -> jax.Array:
                widths = [(0, missing * (each == axis % matrix.ndim)) for each in range(matrix.ndim)]
                return (jnp.pad(matrix, widths) if missing else matrix).astype(x.dtype)

            rhs = (term.rhs if term.transposed == transposed else term.rhs.mT for term in terms)
            return Operands(padded(terms[0].lhs, 1), [padded(matrix, -1 if transposed else -2) for matrix in rhs])

        matrices = [term.rhs.astype(x.dtype) for term in first]
        return Layers(x, matrices, biases, transposed, list(map(as_depth, others)), self.groups, self._is_portable)

    @property
    def _is_portable(self) -> bool:
        return self.implementation == "portable"

    def _takes_main_loop(self, tokens: jax.Array, width: int, sizes: tuple[int, int, int]) -> bool:
        if self._is_portable:
            return self.groups is not None
        if self.implementation != "mosaic" or device.target_gpu().capability[0] != 9:
            return False
        if len(tokens) % kernels.TOKEN_MULTIPLE or kernels.obstacle(
            tokens.dtype, len(tokens), (tokens.shape[1], width)
        ):
            return False
        return self.groups is not None or kernels.is_as_fast_as_cublas(*sizes)


def _one_term(term: Term, bias: jax.Array | None, dtype: jnp.dtype) -> Matrix:
    lhs, rhs, transposed = term
    if isinstance(lhs, Scaled):
        return fp8.multiply(lhs, rhs.by_rows if transposed else rhs.by_columns, bias)
    # On a CPU, XLA adds up in bfloat16 where a bfloat16 result is then transposed, as autodiff does.
    wide = jnp.float32 if dtype == jnp.bfloat16 and device.is_cpu(lhs, rhs) else dtype
    y = _dot(lhs, lhs.ndim - 1, rhs, int(transposed), wide).astype(dtype)
    return y if bias is None else add_bias(y, bias)


def _tile_sum(terms: Sequence[Term], group: jax.Array, *tiles: jax.Array) -> jax.Array:
    parts = (grouped.times(tile, term.rhs[group], term.transposed) for tile, term in zip(tiles, terms, strict=True))
    return functools.reduce(operator.add, parts).astype(tiles[0].dtype)


def _dot(left: jax.Array, left_axis: int, right: jax.Array, right_axis: int, dtype: DTypeLike) -> jax.Array:
    axes = ((left_axis,), (right_axis,)), ((), ())
    return lax.dot_general(*vary_together((left, right.astype(left.dtype))), axes, preferred_element_type=dtype)

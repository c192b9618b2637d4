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
from pallas_kernels.mosaic.matmul import thin
from pallas_kernels.mosaic.matmul.operands import DEPTH, Operands, SumScales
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

    @property
    def fp8_kernel(self) -> Scaled:
        """The rounding of `rhs` that has the summed axis last."""
        return self.rhs.by_rows if self.transposed else self.rhs.by_columns


class Contraction(NamedTuple):
    """Where matmuls may run. With `groups`, each group of rows has a matrix of its own."""

    implementation: Implementation = "xla"
    groups: Groups | None = None

    def sum_of_terms(
        self, terms: Sequence[Term], bias: Any = None, addend: Any = None, dtype: DTypeLike | None = None
    ) -> Matrix:
        """Plus `bias` and `addend`; by default in the dtype of the first `lhs`. cuBLASLt leaves FP8's scales apart."""
        (lhs, rhs, transposed), dtype = terms[0], jnp.dtype(dtype or terms[0].lhs.dtype)
        if isinstance(lhs, Scaled):
            in_fp8 = [term for term in terms if isinstance(term.lhs, Scaled)]
            adapters = [term for term in terms if not isinstance(term.lhs, Scaled)]
            depths, width = [term.lhs.values.shape[1] for term in in_fp8], len(in_fp8[0].fp8_kernel.values)
            if dtype == lhs.dtype and self._fp8_takes_main_loop(dtype, len(lhs.values), width, depths):
                return _scaled_sum(in_fp8, adapters, bias, addend)
        elif lhs.ndim == 2:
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
            return self._fp8_over_tokens(left, right, dtype, total)
        if self._takes_main_loop(left, right.shape[1], (left.shape[1], right.shape[1], len(left))):
            return kernels.contract_tokens(left, right, dtype, total, self.groups, self._is_portable)
        if self.groups:
            result = grouped.contract_tokens(self.groups, left, right).astype(dtype)
        else:
            result = _dot(left, 0, right, 0, dtype if dtype == left.dtype else jnp.float32).astype(dtype)
        return result if total is None else total + result

    def times_thin(self, x: Matrix, factor: jax.Array) -> jax.Array:
        """`x @ factor`, for an adapter's few columns."""
        if isinstance(x, Scaled) and self._reads_fp8(x, factor):
            return (thin.multiply(x.values, factor, transposed=False) * x.rows[:, None]).astype(x.dtype)
        return grouped.times_narrow(self.groups, dense(x), factor) if self.groups else dense(x) @ factor

    def thin_over_tokens(self, left: Matrix, right: Matrix, dtype: DTypeLike) -> jax.Array:
        """`over_tokens`, where one side holds an adapter's features."""
        for wide, features in (left, right), (right, left):
            if isinstance(wide, Scaled) and self._reads_fp8(wide, features := dense(features)):
                scaled = (features * wide.rows[:, None]).astype(features.dtype)
                result = thin.multiply(wide.values, scaled, transposed=True).astype(dtype)
                return result if wide is left else result.T
        if self.groups:
            return grouped.contract_narrow(self.groups, dense(left), dense(right), dtype)
        return Contraction().over_tokens(dense(left), dense(right), dtype)

    def sum_rows(self, rows: jax.Array) -> jax.Array:
        return grouped.sum_rows(self.groups, rows) if self.groups else rows.sum(axis=0, dtype=jnp.float32)

    def layers(self, sums: Sequence[Sequence[Term]], biases: Sequence[Any]) -> Layers:
        """Sums whose terms have the same `lhs`s, for the main loop. All but the first term join it as further depth."""
        first, *others = zip(*sums, strict=True)
        x, transposed = first[0].lhs, first[0].transposed
        matrices = [term.rhs.astype(x.dtype) for term in first]
        extra = [_as_depth(terms, transposed, x.dtype) for terms in others]
        return Layers(x, matrices, biases, transposed, extra, self.groups, self._is_portable)

    def _fp8_over_tokens(self, left: Scaled, right: Scaled, dtype: DTypeLike, total: jax.Array | None) -> jax.Array:
        lhs, rhs, scale = fp8.tokens_last(self.implementation, left, right)
        # In FP8 nothing hides an epilogue, and one that adds to a total would lose 8% to cuBLASLt.
        if total is None and self._fp8_takes_main_loop(left.dtype, len(lhs), len(rhs), [lhs.shape[1]]):
            scales = SumScales(left.dtype, jnp.broadcast_to(scale, len(lhs)), jnp.ones(len(rhs), scale.dtype))
            return kernels.project(Layers(lhs, [rhs], [None], transposed=True, scales=scales), dtype)
        result = fp8.unscaled(lhs, rhs, dtype)
        result = (result * scale.astype(result.dtype)).astype(dtype)
        return result if total is None else total + result

    def _reads_fp8(self, wide: Scaled, factor: jax.Array) -> bool:
        """Whether a kernel spares the pass that would widen it."""
        return (
            self._has_wgmma and wide.exact is None and wide.dtype == factor.dtype and thin.serves(wide.values, factor)
        )

    def _fp8_takes_main_loop(self, dtype: jnp.dtype, rows: int, width: int, depths: Sequence[int]) -> bool:
        if not self._has_wgmma or rows % kernels.TOKEN_MULTIPLE or any(depth % (2 * DEPTH) for depth in depths):
            return False
        is_served = not kernels.obstacle(dtype, rows, (width, *depths))
        return is_served and kernels.is_as_fast_as_cublas(rows, width, max(depths))

    @property
    def _has_wgmma(self) -> bool:
        return self.implementation == "mosaic" and device.target_gpu().capability[0] == 9

    @property
    def _is_portable(self) -> bool:
        return self.implementation == "portable"

    def _takes_main_loop(self, tokens: jax.Array, width: int, sizes: tuple[int, int, int]) -> bool:
        if self._is_portable:
            return self.groups is not None
        if not self._has_wgmma:
            return False
        if len(tokens) % kernels.TOKEN_MULTIPLE or kernels.obstacle(
            tokens.dtype, len(tokens), (tokens.shape[1], width)
        ):
            return False
        return self.groups is not None or kernels.is_as_fast_as_cublas(*sizes)


def _scaled_sum(in_fp8: Sequence[Term], adapters: Sequence[Term], bias: Any, addend: Any) -> jax.Array:
    """Each FP8 term has scales of its own, and so a kernel, which adds the one before. The last takes the rest."""
    dtype, extra = in_fp8[0].lhs.dtype, []
    if adapters:
        features = jnp.concatenate([term.lhs for term in adapters], axis=1)
        factors = jnp.concatenate([term.rhs if term.transposed else term.rhs.T for term in adapters], axis=1)
        extra = [_as_depth([Term(features, factors, transposed=True)], True, dtype)]
    is_streamed = addend is not None and addend.dtype == dtype
    y: Any = addend if is_streamed else None
    for index, term in enumerate(in_fp8, 1):
        scales = SumScales(dtype, term.lhs.rows, term.fp8_kernel.rows)
        layer = Layers(term.lhs.values, [term.fp8_kernel.values], [None], transposed=True, scales=scales)
        y = kernels.project(layer._replace(biases=[bias], extra=extra) if index == len(in_fp8) else layer, dtype, y)
    return y if is_streamed or addend is None else addend + y


def _as_depth(terms: Sequence[Term], transposed: bool, dtype: jnp.dtype) -> Operands:
    depth = terms[0].lhs.shape[1]
    missing = max(DEPTH, depth + -depth % DEPTH) - depth

    def padded(matrix: jax.Array, axis: int) -> jax.Array:
        widths = [(0, missing * (each == axis % matrix.ndim)) for each in range(matrix.ndim)]
        return (jnp.pad(matrix, widths) if missing else matrix).astype(dtype)

    rhs = (term.rhs if term.transposed == transposed else term.rhs.mT for term in terms)
    return Operands(padded(terms[0].lhs, 1), [padded(matrix, -1 if transposed else -2) for matrix in rhs])


def _one_term(term: Term, bias: jax.Array | None, dtype: jnp.dtype) -> Matrix:
    lhs, rhs, transposed = term
    if isinstance(lhs, Scaled):
        return fp8.multiply(lhs, term.fp8_kernel, bias)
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

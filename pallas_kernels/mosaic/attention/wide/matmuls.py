"""One chunk's matmuls, and their epilogues. Of a matrix of scores, only the chunk's own columns are ever touched."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.attention.softmax import exponent_factor, unscaled_scores, weights_and_slopes
from pallas_kernels.mosaic.attention.wide.chunks import QueryChunk
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.matmul.operands import TILE_COLUMNS
from pallas_kernels.mosaic.matmul.order import Window
from pallas_kernels.mosaic.tile import STRIP, Index, Ref, Tile, across_strip, strip_columns

# Each strip's first column, and its unscaled scores.
type _ScoreStrips = Iterator[tuple[Index, jax.Array]]


def peaks(chunk: QueryChunk, query: jax.Array, keys: jax.Array) -> jax.Array:
    """Each row's largest exponent."""

    def epilogue(tile: Tile, strips: _ScoreStrips, _: None, output: Ref) -> None:
        largest = functools.reduce(jnp.maximum, (scores.max(axis=1) for _, scores in strips))
        output[tile.column_tile, tile.rows] = largest * exponent_factor(chunk.scores)

    found = _over_scores(epilogue, chunk, query, keys, None, "attention_peaks", _per_tile(query, keys))
    return found.max(0, where=_is_written(chunk, found), initial=-jnp.inf)


def exponentials(chunk: QueryChunk, query: jax.Array, keys: jax.Array, peak: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The softmax's numerators under `peak`, and their row sums."""

    def epilogue(tile: Tile, strips: _ScoreStrips, peak: jax.Array, outputs: tuple[Ref, Ref]) -> None:
        total: Any = 0.0
        for left, scores in strips:
            weights, _ = weights_and_slopes(chunk.scores, scores, across_strip(peak))
            tile.store(outputs[0], left, weights)
            total += weights.sum(axis=1)
        outputs[1][tile.column_tile, tile.rows] = total

    out_type = _per_score(query, keys), _per_tile(query, keys)
    weights, sums = _over_scores(epilogue, chunk, query, keys, peak, "attention_exponentials", out_type)
    return weights, sums.sum(0, where=_is_written(chunk, sums))


def softmax(chunk: QueryChunk, query: jax.Array, keys: jax.Array, log2_sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`weights_and_slopes`, which without a cap are one array."""

    def epilogue(tile: Tile, strips: _ScoreStrips, log2_sums: jax.Array, outputs: list[Ref]) -> None:
        for left, scores in strips:
            both = weights_and_slopes(chunk.scores, scores, across_strip(log2_sums))
            for output, values in zip(outputs, both, strict=False):
                tile.store(output, left, values)

    out_type = [_per_score(query, keys)] * (2 if chunk.scores.softcap else 1)
    outputs = _over_scores(epilogue, chunk, query, keys, log2_sums, "attention_softmax", out_type)
    return outputs[0], outputs[-1]


def score_gradients(
    chunk: QueryChunk, cotangent: jax.Array, values: jax.Array, slopes: jax.Array, delta: jax.Array
) -> jax.Array:
    """The gradient of the scores before their scale, in the place of `slopes`."""

    def epilogue(tile: Tile, _: Any, target: Ref, __: Any) -> None:
        for left, (d_weights, slopes) in tile.strips():
            tile.store(target, left, slopes.astype(jnp.float32) * (d_weights - across_strip(tile.per_row)))

    options: dict[str, Any] = {"per_row": delta, "overwrite": slopes, "streamed": lambda _, slopes: [slopes]}
    return _with_each_key(epilogue, chunk, cotangent, values, name="attention_score_gradients", **options)[0]


def sum_over_keys(chunk: QueryChunk, weights: jax.Array, stack: jax.Array, factor: jax.Array) -> jax.Array:
    """`weights @ stack`, times a factor for each row."""

    def epilogue(tile: Tile, _: Any, __: Any, output: Ref) -> None:
        for left, (sums,) in tile.strips():
            tile.store(output, left, sums * across_strip(tile.per_row))

    return matmul(
        epilogue,
        weights,
        [stack],
        name="attention_sum_over_keys",
        per_row=factor,
        out_type=jax.ShapeDtypeStruct((len(weights), stack.shape[2]), stack.dtype),
        window=Window(depth=chunk.columns, depth_offset=chunk.start),
        groups=chunk.groups,
    )[1]


def add_over_queries(chunk: QueryChunk, weights: jax.Array, rows: jax.Array, totals: jax.Array) -> jax.Array:
    """Adds each part's `weights.T @ rows` to its matrix in `totals`, in place."""

    def epilogue(tile: Tile, bounds: Ref, totals: Ref, _: Any) -> None:
        start = bounds[0]
        for left, (sums,) in tile.strips():
            tile.store(totals.at[tile.group], left, sums, row_offset=start, add=True)

    return matmul(
        epilogue,
        weights,
        [rows],
        name="attention_sum_over_queries",
        inputs=chunk.bounds,
        overwrite=totals,
        stores=jnp.float32,
        lhs_transposed=True,
        window=Window(rows=chunk.columns),
        groups=chunk.parts,
    )[0]


def _over_scores(
    epilogue: Callable[..., None],
    chunk: QueryChunk,
    query: jax.Array,
    keys: jax.Array,
    per_row: jax.Array | None,
    name: str,
    out_type: Any,
) -> Any:
    """Calls `epilogue(tile, strips, the tile's entries of per_row, outputs)`. Invisible pairs score -inf."""

    def with_scores(tile: Tile, inputs: tuple[Ref, Ref], _: Any, outputs: Any) -> None:
        (bounds, key_ids), (positions, row_ids, entries) = inputs, tile.per_row
        start, full_start, full_stop = (bounds[i] for i in range(3))

        def masked(scores: jax.Array, first: Index) -> jax.Array:
            rows, columns = across_strip(positions - first), strip_columns()
            conditions = [columns < chunk.keys - first]
            conditions += chunk.scores.within_window(rows, columns, max(chunk.queries, chunk.keys))
            if row_ids is not None:
                conditions.append(across_strip(row_ids) == tile.per_column(key_ids, first))
            return jnp.where(functools.reduce(jnp.logical_and, conditions), scores, -jnp.inf)

        def scores_of(left: Index, dots: jax.Array) -> jax.Array:
            first, scores = start + left, unscaled_scores(chunk.scores, dots)
            is_full = (first >= full_start) & (first + STRIP <= full_stop)
            return lax.cond(is_full, lambda: scores, lambda: masked(scores, first))

        epilogue(tile, ((left, scores_of(left, dots)) for left, (dots,) in tile.strips()), entries, outputs)

    options = {"inputs": (chunk.bounds, chunk.key_ids), "per_row": (chunk.positions, chunk.row_ids, per_row)}
    return _with_each_key(with_scores, chunk, query, keys, name=name, out_type=out_type, **options)[1]


def _with_each_key(
    epilogue: Callable[..., None], chunk: QueryChunk, rows: jax.Array, stack: jax.Array, **options: Any
) -> tuple[Any, Any]:
    window = Window(columns=chunk.columns, column_offset=chunk.start)
    # With both the rows and the columns traced, the order of the tiles would spill.
    groups = chunk.groups._replace(starts=None)
    return matmul(epilogue, rows, [stack], rhs_transposed=True, window=window, groups=groups, **options)


def _per_score(query: jax.Array, keys: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(query), keys.shape[1]), query.dtype)


def _per_tile(query: jax.Array, keys: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((keys.shape[1] // TILE_COLUMNS, len(query)), jnp.float32)


def _is_written(chunk: QueryChunk, per_tile: jax.Array) -> jax.Array:
    return (jnp.arange(len(per_tile), dtype=jnp.int32) * TILE_COLUMNS < chunk.columns)[:, None]

"""Attention for heads so wide that a block cannot keep their rows, as matmuls on the main loop.

A chunk of queries at a time, the softmax goes through global memory. At such widths its bytes cost less than the
matmuls that would make it again. Memory stays linear in the length, and the results are the same on every run.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.attention.softmax import LOG2_E, LOWEST, log2_sums_and_inverses
from pallas_kernels.mosaic.attention.wide import matmuls
from pallas_kernels.mosaic.attention.wide.chunks import QueryChunks
from pallas_kernels.mosaic.launch import run_once
from pallas_kernels.scores import Scores, output_sums
from pallas_kernels.varying import vary, varying_axes


def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
    scores: Scores,
) -> tuple[jax.Array, jax.Array]:
    """The output, and the logsumexp as `[batch, heads, length]`. That is +inf where a query sees nothing."""
    chunks = QueryChunks(query, value, segment_ids, scores)
    queries, keys, values = chunks.queries.pad(query), chunks.stacked(key), chunks.stacked(value)
    sink = -jnp.inf if sinks is None else chunks.to_rows(jnp.broadcast_to(sinks * LOG2_E, chunks.shape))

    def one_chunk(index: jax.Array, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        chunk, q = chunks.at(index), chunks.read(queries, index)
        peak = jnp.maximum(matmuls.peaks(chunk, q, keys), jnp.maximum(sink, LOWEST))
        weights, total = matmuls.exponentials(chunk, q, keys, peak)
        log2_sums, inverse = log2_sums_and_inverses(peak, total + jnp.exp2(sink - peak))
        output = matmuls.sum_over_keys(chunk, weights, values, inverse)
        return chunks.write(results[0], output, index), chunks.write(results[1], log2_sums / LOG2_E, index)

    shape = queries.shape[:3]
    blank = lax.empty((*shape, value.shape[3]), query.dtype), lax.empty(shape, jnp.float32)
    output, logsumexp = lax.fori_loop(0, chunks.queries.count, one_chunk, vary(blank, varying_axes(query)))
    return run_once((output[:, : query.shape[1]], logsumexp[:, : query.shape[1]].swapaxes(1, 2)))


def backward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array | None,
    output: jax.Array,
    logsumexp: jax.Array,
    cotangent: jax.Array,
    scores: Scores,
    *,
    query_is_frozen: bool = False,
    keys_are_frozen: bool = False,
) -> tuple[jax.Array | None, jax.Array | None, jax.Array | None, jax.Array]:
    """The gradients of query, key and value, None if frozen, and the row sums of `output * cotangent`."""
    delta = output_sums(output, cotangent)
    if query_is_frozen and keys_are_frozen:
        return None, None, None, delta
    chunks = QueryChunks(query, value, segment_ids, scores)
    queries, cotangents, deltas = map(chunks.queries.pad, (query, cotangent, delta.swapaxes(1, 2)))
    log2_sums = chunks.queries.pad(logsumexp.swapaxes(1, 2) * LOG2_E, fill=jnp.inf)
    keys, values = chunks.stacked(key), chunks.stacked(value)

    def one_chunk(index: jax.Array, gradients: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        chunk, (queries, d_keys, d_values) = chunks.at(index), gradients
        q, d_output = chunks.read(queries, index), chunks.read(cotangents, index)
        weights, slopes = matmuls.softmax(chunk, q, keys, chunks.read(log2_sums, index))
        if not keys_are_frozen:
            d_values = matmuls.add_over_queries(chunk, weights, d_output, d_values)
            # The weights have their last use before the next matmul may overwrite them.
            d_values, slopes = lax.optimization_barrier((d_values, slopes))
        d_scores = matmuls.score_gradients(chunk, d_output, values, slopes, chunks.read(deltas, index))
        if not keys_are_frozen:
            d_keys = matmuls.add_over_queries(chunk, d_scores, q, d_keys)
        if not query_is_frozen:
            d_q = matmuls.sum_over_keys(chunk, d_scores, keys, jnp.full(len(q), scores.scale, jnp.float32))
            queries = chunks.write(queries, d_q, index)  # they are not read again
        return queries, d_keys, d_values

    # Zeros that waited for nothing would be made for all of a model's layers at once, before the first is needed.
    zero, deltas = lax.optimization_barrier((jnp.float32(0), deltas))
    sums = (None if keys_are_frozen else jnp.full(chunks.sums_shape(stack), zero) for stack in (keys, values))
    blank = queries, *sums
    d_queries, d_keys, d_values = lax.fori_loop(0, chunks.queries.count, one_chunk, vary(blank, varying_axes(query)))
    d_query = None if query_is_frozen else d_queries[:, : query.shape[1]]
    if keys_are_frozen:
        return d_query, None, None, delta
    return d_query, chunks.summed(d_keys * scores.scale, key), chunks.summed(d_values, value), delta

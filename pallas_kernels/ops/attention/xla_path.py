"""Attention in plain JAX, one block of scores at a time, so that memory is linear in the length.

It has the interface of the kernels. Inside, queries are `[batch, length, key heads, group, head size]`, and a block
of scores is `[batch, key heads, group, queries, keys]`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from pallas_kernels.scores import Blocks, Scores, block_ranges, output_sums
from pallas_kernels.varying import vary, varying_axes

# A GPU waits for the host at each step of a loop whose end is not known in advance, so blocks are large.
_BLOCKS = (512, 256, 128)
_SCORES_IN_A_BLOCK = 2**24

_matmul = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
    scores: Scores,
) -> tuple[jax.Array, jax.Array]:
    """The output, and the logsumexp as `[batch, heads, length]`. That is +inf for a row with no key and no sink."""
    grid = _ScoreGrid(query, key, segment_ids, scores)
    queries, keys, values = grid.grouped(query), grid.keys.pad(key), grid.keys.pad(value)
    start, stop = grid.ranges(own_is_key=False)
    rows = (len(query), *queries.shape[2:4], grid.queries.block)
    # A sink is a first key, which has no value.
    sinks = jnp.full(query.shape[2], -jnp.inf, jnp.float32) if sinks is None else sinks
    first_peak = jnp.broadcast_to(sinks.reshape(1, *rows[1:3], 1), rows)

    def query_block(i: jax.Array, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q = grid.queries.read(queries, i)

        def key_block(j: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            old_peak, total, weighted = state
            logits = grid.masked(_logits(scores, q, grid.keys.read(keys, j)), i, j)
            peak = jnp.maximum(old_peak, logits.max(-1))
            shift = jnp.where(peak == -jnp.inf, 0, peak)
            weights, decay = jnp.exp(logits - shift[..., None]), jnp.exp(old_peak - shift)
            more = _matmul("bhgqk,bkhd->bhgqd", weights.astype(value.dtype), grid.keys.read(values, j))
            return peak, total * decay + weights.sum(-1), weighted * decay[..., None] + more

        state = first_peak, jnp.ones(rows, jnp.float32), jnp.zeros((*rows, value.shape[-1]), jnp.float32)
        peak, total, weighted = lax.fori_loop(start[i], stop[i], key_block, vary(state, varying_axes(query)))
        output = weighted / jnp.where(total == 0, 1, total)[..., None]
        logsumexp = jnp.where(peak == -jnp.inf, jnp.inf, peak + jnp.log(total))
        output = jnp.moveaxis(output.astype(query.dtype), 3, 1)
        return grid.queries.write(results[0], output, i), grid.queries.write(results[1], logsumexp, i, axis=3)

    outputs = jnp.zeros((*queries.shape[:-1], value.shape[-1]), query.dtype)
    blank = outputs, jnp.zeros((*rows[:3], queries.shape[1]), jnp.float32)
    output, logsumexp = lax.fori_loop(0, len(start), query_block, vary(blank, varying_axes(query)))
    batch, length, heads, _ = query.shape
    return output[:, :length].reshape(batch, length, heads, -1), logsumexp[..., :length].reshape(batch, heads, length)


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
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The three gradients, 0 if frozen, and the row sums of `output * cotangent`, shaped like `logsumexp`."""
    grid = _ScoreGrid(query, key, segment_ids, scores)
    delta = output_sums(output, cotangent)
    queries, cotangents = grid.grouped(query), grid.grouped(cotangent)
    keys, values = grid.keys.pad(key), grid.keys.pad(value)
    statistics = [grid.queries.pad(x.reshape(len(x), *queries.shape[2:4], -1, 1), axis=3) for x in (logsumexp, delta)]
    start, stop = grid.ranges(own_is_key=True)

    def key_block(j: jax.Array, gradients: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        k, v = grid.keys.read(keys, j), grid.keys.read(values, j)

        def query_block(i: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            d_queries, d_k, d_v = sums
            q, d_output = grid.queries.read(queries, i), grid.queries.read(cotangents, i)
            row_logsumexp, row_delta = (grid.queries.read(x, i, axis=3) for x in statistics)
            logits = _logits(scores, q, k)
            weights = jnp.exp(grid.masked(logits, i, j) - row_logsumexp)
            d_logits = weights * (_matmul("bqhgd,bkhd->bhgqk", d_output, v) - row_delta)
            if scores.softcap is not None:
                d_logits *= 1 - jnp.square(logits / scores.softcap)
            weights, d_logits = weights.astype(q.dtype), d_logits.astype(q.dtype)
            if not query_is_frozen:
                d_q = jnp.moveaxis(_matmul("bhgqk,bkhd->bhgqd", d_logits, k), 3, 1)
                d_queries = grid.queries.write(d_queries, grid.queries.read(d_queries, i) + d_q, i)
            if not keys_are_frozen:
                d_k += _matmul("bhgqk,bqhgd->bhkd", d_logits, q)
                d_v += _matmul("bhgqk,bqhgd->bhkd", weights, d_output)
            return d_queries, d_k, d_v

        zeros = vary([jnp.zeros(x.swapaxes(1, 2).shape, jnp.float32) for x in (k, v)], varying_axes(query))
        d_queries, d_k, d_v = lax.fori_loop(start[j], stop[j], query_block, (gradients[0], *zeros))
        d_k, d_v = (d.astype(key.dtype).swapaxes(1, 2) for d in (d_k * scores.scale, d_v))
        return d_queries, grid.keys.write(gradients[1], d_k, j), grid.keys.write(gradients[2], d_v, j)

    blank = jnp.zeros(queries.shape, jnp.float32), *(jnp.zeros(x.shape, x.dtype) for x in (keys, values))
    d_queries, d_keys, d_values = lax.fori_loop(0, len(start), key_block, vary(blank, varying_axes(query)))
    d_query = (d_queries[:, : query.shape[1]] * scores.scale).astype(query.dtype).reshape(query.shape)
    return d_query, d_keys[:, : key.shape[1]], d_values[:, : key.shape[1]], delta


def _logits(scores: Scores, q: jax.Array, k: jax.Array) -> jax.Array:
    dots = _matmul("bqhgd,bkhd->bhgqk", q, k)
    if scores.softcap is None:
        return dots * scores.scale
    return scores.softcap * jnp.tanh(dots * (scores.scale / scores.softcap))


class _ScoreGrid:
    """The blocks of the score matrices, and what is visible in each."""

    def __init__(self, query: jax.Array, key: jax.Array, segment_ids: jax.Array | None, scores: Scores) -> None:
        batch, length, heads, _ = query.shape
        block = next((size for size in _BLOCKS if batch * heads * size**2 <= _SCORES_IN_A_BLOCK), _BLOCKS[-1])
        self.queries, self.keys = (Blocks(size, min(block, size)) for size in (length, key.shape[1]))
        self.key_heads, self.scores, self.segment_ids = key.shape[2], scores, segment_ids
        self.padded_ids = None if segment_ids is None else self.queries.pad(segment_ids)

    def grouped(self, array: jax.Array) -> jax.Array:
        return self.queries.pad(array.reshape(*array.shape[:2], self.key_heads, -1, array.shape[-1]))

    def ranges(self, *, own_is_key: bool) -> tuple[jax.Array, jax.Array]:
        """The partners that each block visits. All sequences go together, so these are the ones that any needs."""
        own, partner = (self.keys, self.queries) if own_is_key else (self.queries, self.keys)
        sizes = own.length, partner.length, own.block, partner.block
        ranges = jnp.asarray(block_ranges(self.scores, self.segment_ids, *sizes, own_is_key=own_is_key))
        start, stop = ranges[..., 0], ranges[..., 3]
        return _hull(jnp.where(start < stop, start, partner.length), stop)

    def masked(self, logits: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        """The logits of query block `i` and key block `j`, with -inf for the pairs that are not visible."""
        row, column = self.queries.positions(i)[None, :, None], self.keys.positions(j)[None, None, :]
        visible = (row < self.queries.length) & (column < self.keys.length)
        for condition in self.scores.within_window(row, column, max(self.queries.length, self.keys.length)):
            visible &= condition
        if self.padded_ids is not None:
            row_ids = self.queries.read(self.padded_ids, i)[:, :, None]
            visible &= (row_ids == self.keys.read(self.padded_ids, j)[:, None, :]) & (row_ids >= 0)
        return jnp.where(visible[:, None, None], logits, -jnp.inf)


@custom_vmap
def _hull(start: jax.Array, stop: jax.Array) -> tuple[jax.Array, jax.Array]:
    return start.min(0), stop.max(0)


# A loop whose bounds are mapped would copy all that it carries at every step.
@_hull.def_vmap
def _hull_of_all_examples(_: int, mapped: Sequence[bool], *ends: jax.Array) -> tuple[Any, Any]:
    merged = (end.reshape(-1, end.shape[-1]) for end in ends)
    return _hull(*merged), (False, False)

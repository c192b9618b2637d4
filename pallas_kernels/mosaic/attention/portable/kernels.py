"""The kernels' inner loops. Their arguments and results are those of the Hopper kernels of the same names."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.attention import softmax
from pallas_kernels.mosaic.attention.portable import tilings
from pallas_kernels.mosaic.attention.portable.work import PortableStep, PortableWork, run
from pallas_kernels.mosaic.attention.problem import AttentionProblem
from pallas_kernels.mosaic.attention.schedule import Schedule, over_queries
from pallas_kernels.mosaic.attention.softmax import along_rows
from pallas_kernels.mosaic.portable.fragments import as_left
from pallas_kernels.mosaic.portable.products import add_products, zeros
from pallas_kernels.mosaic.tile import GROUP_ROWS, Ref

type PerPart = list[jax.Array]


def outputs(
    problem: AttentionProblem,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    tiling, width = tilings.choose(tilings.OUTPUTS, problem, own=1), problem.value_width

    def compute(work: PortableWork, sinks: Ref | None, outputs: Any) -> None:
        def one_step(step: PortableStep, carry: tuple[PerPart, list[Any]]) -> tuple[PerPart, list[Any]]:
            lefts, shrunk, states = [], [], []
            for scores, summed, state in zip(work.scores(step), *carry, strict=True):
                weights, shrink, *state = softmax.updated(problem.scores, scores, *state)
                lefts.append(as_left(weights, value.dtype))
                shrunk.append(summed * along_rows(shrink, width))
                states.append(tuple(state))
            return add_products(shrunk, lefts, step.partners[1]), states

        starts = [softmax.sink_and_peak(-jnp.inf if sinks is None else sinks[head]) for head in work.heads]
        states = [(peak, jnp.exp2(sink - peak)) for sink, peak in starts]
        results = []
        for log2_sums, summed, state in zip(
            work.per_row(outputs[1]), *work.over_steps(one_step, (zeros(work.parts, width), states)), strict=True
        ):
            log2_sums[...], inverse = softmax.log2_sums_and_inverses(*state)
            results.append(summed * along_rows(inverse, width))
        work.finish(outputs[0], results)

    return run(
        compute,
        over_queries(problem, tiling.all_parts, tiling.block),
        tiling,
        name="attention",
        matmuls=(1, 1),
        own=[query],
        partners=(key, value),
        vectors={},
        segment_ids=segment_ids,
        inputs=None if sinks is None else sinks * softmax.LOG2_E,
        out_type=problem.output_types(query),
    )


def query_gradients(
    problem: AttentionProblem,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cotangent: jax.Array,
    log2_sums: jax.Array,
    delta: jax.Array,
    segment_ids: jax.Array | None,
) -> jax.Array:
    """Unlike Hopper's, it is given `delta`: the output has no room in shared memory."""
    tiling = tilings.choose(tilings.QUERY_GRADIENTS, problem, own=2)
    across = functools.partial(along_rows, columns=tiling.block)

    def compute(work: PortableWork, vectors: Sequence[Ref], output: Ref) -> None:
        log2_sums, deltas = map(work.read_per_row, vectors)

        def one_step(step: PortableStep, d_query: PerPart) -> PerPart:
            slopes = [
                softmax.weights_and_slopes(problem.scores, scores, across(sums))[1]
                for scores, sums in zip(work.scores(step), log2_sums, strict=True)
            ]
            d_scores = [
                as_left(slope * (d_weights - across(delta)), key.dtype)
                for slope, d_weights, delta in zip(slopes, work.dots(1, step), deltas, strict=True)
            ]
            return add_products(d_query, d_scores, step.partners[0])

        d_query = work.over_steps(one_step, zeros(work.parts, problem.width))
        work.finish(output, [part * problem.scores.scale for part in d_query])

    return run(
        compute,
        over_queries(problem, tiling.all_parts, tiling.block),
        tiling,
        name="attention_query_gradients",
        matmuls=(2, 1),
        own=[query, cotangent],
        partners=(key, value),
        vectors={},
        segment_ids=segment_ids,
        inputs=(log2_sums, delta),
        out_type=jax.ShapeDtypeStruct(query.shape, query.dtype),
    )


def key_gradients(problem: AttentionProblem, *operands: Any) -> Sequence[jax.Array]:
    # One warpgroup's registers cannot hold both gradients of wider heads.
    if problem.width <= 128:
        return _key_gradients(problem, tilings.BOTH_GRADIENTS, *operands, of_keys=True, of_values=True)
    d_key, _ = _key_gradients(problem, tilings.KEY_GRADIENTS, *operands, of_keys=True, of_values=False)
    _, d_value = _key_gradients(problem, tilings.VALUE_GRADIENTS, *operands, of_keys=False, of_values=True)
    return d_key, d_value


def _key_gradients(
    problem: AttentionProblem,
    choices: tilings.Choices,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cotangent: jax.Array,
    log2_sums: jax.Array,
    delta: jax.Array,
    segment_ids: jax.Array | None,
    *,
    of_keys: bool,
    of_values: bool,
) -> list[Any]:
    own = [key, value] if of_keys else [key]
    tiling, wanted = tilings.choose(choices, problem, len(own)), (of_keys, of_values)

    def compute(work: PortableWork, _: Any, outputs: Sequence[Ref]) -> None:
        def one_step(step: PortableStep, gradients: list[PerPart]) -> list[PerPart]:
            (d_key, d_value), (queries, cotangents) = gradients, step.partners
            scores, log2_sums = work.scores(step), step.per_partner("log2_sums")
            pairs = [softmax.weights_and_slopes(problem.scores, part, log2_sums) for part in scores]
            if of_values:
                d_value = add_products(d_value, [as_left(weights, key.dtype) for weights, _ in pairs], cotangents)
            if of_keys:
                d_scores = [
                    as_left(slopes * (d_weights - step.per_partner("delta")), key.dtype)
                    for (_, slopes), d_weights in zip(pairs, work.dots(1, step), strict=True)
                ]
                d_key = add_products(d_key, d_scores, queries)
            return [d_key, d_value]

        sums = [zeros(work.parts, width) if want else [] for want, width in zip(wanted, problem.widths, strict=True)]
        d_key, d_value = work.over_steps(one_step, sums)
        if of_keys:
            work.finish(outputs[0], [part * problem.scores.scale for part in d_key])
        if of_values:
            work.finish(outputs[1], d_value)

    return run(
        compute,
        Schedule(problem, own_is_key=True, heads=1, rows=tiling.all_parts * GROUP_ROWS, block=tiling.block),
        tiling,
        name="attention_key_gradients" if of_keys else "attention_value_gradients",
        matmuls=(1 + of_keys, of_keys + of_values),
        own=own,
        partners=(query, cotangent),
        vectors={"log2_sums": log2_sums} | ({"delta": delta} if of_keys else {}),
        segment_ids=segment_ids,
        out_type=[
            jax.ShapeDtypeStruct(like.shape, like.dtype) if want else None
            for want, like in zip(wanted, (key, value), strict=True)
        ],
    )

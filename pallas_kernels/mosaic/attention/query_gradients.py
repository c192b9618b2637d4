"""The backward kernel for the queries. Like the forward one, it keeps queries and lets keys and values pass by."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.attention import pipeline
from pallas_kernels.mosaic.attention.block import Stream, Tiling
from pallas_kernels.mosaic.attention.problem import AttentionProblem
from pallas_kernels.mosaic.attention.schedule import over_queries
from pallas_kernels.mosaic.attention.softmax import along_rows, unscaled_scores, weights_and_slopes
from pallas_kernels.mosaic.attention.work import Work
from pallas_kernels.mosaic.tile import Index, Ref

TILINGS = {
    64: Tiling(groups=2, block=128, stages=(4, 4), own_stages=2, take_turns=True),
    128: Tiling(groups=2, block=128, stages=(2, 2), own_stages=1),
    192: Tiling(groups=2, block=64, stages=(3, 3), own_stages=1),
    256: Tiling(groups=2, block=64, stages=(2, 1), own_stages=1),
}
# The rings, and the own operands that multiply them: the queries and the cotangent.
_KEYS, _VALUES = 0, 1


def run(
    problem: AttentionProblem,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cotangent: jax.Array,
    log2_sums: jax.Array,
    output: jax.Array,
    segment_ids: jax.Array | None,
) -> Sequence[jax.Array]:
    """The gradient, and the row sums of `output * cotangent`."""
    tiling = TILINGS[problem.width].fitted_to_backward(problem)
    return pipeline.run(
        functools.partial(_compute, problem, tiling),
        over_queries(problem, tiling.groups, tiling.block),
        tiling,
        name="attention_query_gradients",
        matmuls=(2, 1),
        own=[query, cotangent],
        streams=(Stream(key, {}), Stream(value, {})),
        segment_ids=segment_ids,
        read_once=output,
        inputs=log2_sums,
        out_type=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like in (query, log2_sums)],
    )


def _compute(problem: AttentionProblem, tiling: Tiling, work: Work, inputs: Any, outputs: Any) -> None:
    block = tiling.block
    log2_sums, output = work.read_per_row(inputs), work.read_once()
    work.wait_for_own()
    cotangent = plgpu.load(work.own(0)[_VALUES], layout=plgpu.Layout.WGMMA)
    delta = (output.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=1)
    work.per_row(outputs[1])[...] = delta

    def slopes_from(dots: jax.Array, step: Index) -> jax.Array:
        scores = work.masked(unscaled_scores(problem.scores, dots), step)
        return weights_and_slopes(problem.scores, scores, along_rows(log2_sums, block))[1]

    def centred_from(d_weights: jax.Array, step: Index) -> jax.Array:
        work.release(_VALUES, step)
        return d_weights - along_rows(delta, block)

    factors = {_KEYS: slopes_from, _VALUES: centred_from}
    # The exponentials hide behind the second matmul, unless the values have one slot, which must be refilled soon.
    first, second = (_VALUES, _KEYS) if tiling.stages[_VALUES] == 1 else (_KEYS, _VALUES)

    def one_step(step: Index, d_query: Ref, *dots: Ref) -> None:
        own, partner = work.own(step), work.partner(first, step)
        with work.turn():
            plgpu.wgmma(dots[first], own[first], partner.transpose((1, 0)))
            plgpu.wgmma(dots[second], own[second], work.partner(second, step).transpose((1, 0)))
        early = lax.optimization_barrier(factors[first](plgpu.wgmma_accumulator_load(dots[first], wait_n=1), step))
        d_scores = early * factors[second](dots[second][...], step)
        plgpu.wgmma(d_query, d_scores.astype(output.dtype), work.arrived(_KEYS, step))
        plgpu.wgmma_wait(0)
        work.release(_KEYS, step)

    (d_query,) = work.sum_over_steps(one_step, sums=[problem.width], dots=2)
    work.finish((outputs[0], d_query * problem.scores.scale))

"""The forward kernel: a softmax that is kept up to date while blocks of keys pass by."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.attention import pipeline
from pallas_kernels.mosaic.attention.block import Stream, Tiling
from pallas_kernels.mosaic.attention.problem import AttentionProblem
from pallas_kernels.mosaic.attention.schedule import over_queries
from pallas_kernels.mosaic.attention.softmax import (
    LOG2_E,
    along_rows,
    log2_sums_and_inverses,
    sink_and_peak,
    unscaled_scores,
    updated,
)
from pallas_kernels.mosaic.attention.work import Work
from pallas_kernels.mosaic.tile import GROUP_ROWS, Index, Ref

TILINGS = {
    64: Tiling(groups=4, block=64, stages=(4, 4), own_stages=2),
    128: Tiling(groups=2, block=128, stages=(2, 2), own_stages=2, take_turns=True),
    192: Tiling(groups=2, block=128, stages=(2, 2), own_stages=1),
    256: Tiling(groups=2, block=64, stages=(2, 2), own_stages=1, take_turns=True),
}
_KEYS, _VALUES = 0, 1


def run(
    problem: AttentionProblem,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The output, and the base-2 logarithm of each row's sum of exponentials."""
    tiling = TILINGS[problem.width]
    output, log2_sums = pipeline.run(
        functools.partial(_compute, problem, tiling.block),
        over_queries(problem, tiling.groups, tiling.block),
        tiling,
        name="attention",
        matmuls=(1, 1),
        own=[query],
        streams=(Stream(key, {}), Stream(value, {})),
        segment_ids=segment_ids,
        inputs=None if sinks is None else sinks * LOG2_E,
        out_type=problem.output_types(query),
    )
    return output, log2_sums


def _compute(problem: AttentionProblem, block: int, work: Work, sinks: Ref | None, outputs: Any) -> None:
    work.wait_for_own()
    dtype = outputs[0].dtype

    def with_dots(body: Any) -> Any:
        return pl.run_scoped(body, plgpu.ACC((GROUP_ROWS, block), jnp.float32))

    def weigh(dots: jax.Array, step: Index, peak: jax.Array, total: jax.Array) -> tuple[jax.Array, ...]:
        scores = work.masked(unscaled_scores(problem.scores, dots), step)
        work.release(_KEYS, step)
        state = lax.optimization_barrier(updated(problem.scores, scores, peak, total))
        # This wait is a branch, which keeps ptxas from moving the wait for the last matmul ahead of the softmax.
        work.partner(_VALUES, step)
        return state

    def first_step(dots: Ref) -> tuple[jax.Array, ...]:
        (query,), keys = work.own(0), work.partner(_KEYS, 0)
        with work.turn():
            plgpu.wgmma(dots, query, keys.transpose((1, 0)))
        sink, peak = sink_and_peak(-jnp.inf if sinks is None else sinks[work.head])
        weights, *state = weigh(dots[...], 0, peak, jnp.exp2(sink - peak))
        return weights.astype(dtype), *state

    def accumulate(output: Ref) -> tuple[jax.Array, ...]:
        def add_values(step: Index, weights: jax.Array, shrink: jax.Array) -> None:
            output[...] = plgpu.wgmma_accumulator_load(output, wait_n=None) * along_rows(shrink, problem.value_width)
            plgpu.wgmma(output, weights, work.arrived(_VALUES, step))

        # This block's softmax runs while the tensor cores multiply the last one's weights by its values.
        def next_step(step: Index, carry: tuple[jax.Array, ...], dots: Ref) -> tuple[jax.Array, ...]:
            weights, shrink, peak, total = carry
            (query,), keys = work.own(step), work.partner(_KEYS, step)
            with work.turn():
                plgpu.wgmma(dots, query, keys.transpose((1, 0)))
                add_values(step - 1, weights, shrink)
            weights, *state = weigh(plgpu.wgmma_accumulator_load(dots, wait_n=1), step, peak, total)
            plgpu.wgmma_wait(0)
            work.release(_VALUES, step - 1)
            return weights.astype(dtype), *state

        def body(step: Index, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            return with_dots(functools.partial(next_step, step, carry))

        weights, shrink, peak, total = lax.fori_loop(1, work.steps, body, with_dots(first_step))
        add_values(work.steps - 1, weights, shrink)
        work.per_row(outputs[1])[...], inverse = log2_sums_and_inverses(peak, total)
        summed = output[...]
        work.release(_VALUES, work.steps - 1)
        return summed * along_rows(inverse, problem.value_width)

    work.finish((outputs[0], pl.run_scoped(accumulate, plgpu.ACC((GROUP_ROWS, problem.value_width), jnp.float32))))

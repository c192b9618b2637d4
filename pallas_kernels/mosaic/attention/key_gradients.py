"""The backward kernel for keys and values. It keeps those, and lets the queries of all their heads pass by.

Its scores are transposed, a row for each key, so that they enter the next matmul straight from registers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.attention import pipeline
from pallas_kernels.mosaic.attention.block import Stream, Tiling
from pallas_kernels.mosaic.attention.problem import AttentionProblem
from pallas_kernels.mosaic.attention.schedule import Schedule
from pallas_kernels.mosaic.attention.softmax import unscaled_scores, weights_and_slopes
from pallas_kernels.mosaic.attention.work import Work
from pallas_kernels.mosaic.tile import GROUP_ROWS, Index, Ref, swizzled

TILINGS = {
    64: Tiling(groups=2, block=128, stages=(4, 4), own_stages=2, take_turns=True),
    128: Tiling(groups=2, block=64, stages=(4, 4), own_stages=1, take_turns=True),
    192: Tiling(groups=2, block=64, stages=(3, 3), own_stages=1, take_turns=True),
    256: Tiling(groups=2, block=64, stages=(2, 2), own_stages=1),
}
_QUERIES, _COTANGENTS = 0, 1


def run(
    problem: AttentionProblem,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cotangent: jax.Array,
    log2_sums: jax.Array,
    delta: jax.Array,
    segment_ids: jax.Array | None,
) -> Sequence[jax.Array]:
    tiling = TILINGS[problem.width].fitted_to_backward(problem)
    # The wider the sums, the fewer registers are left for the rest.
    frugal: dict[int, Callable[..., None]] = {192: _one_matmul_at_a_time, 256: _one_gradient_each}
    compute = frugal.get(problem.width, _both_gradients)
    shared = compute is _one_gradient_each
    slopes = swizzled((GROUP_ROWS, tiling.block), jnp.float32)
    return pipeline.run(
        functools.partial(compute, problem),
        Schedule(problem, own_is_key=True, heads=1, rows=GROUP_ROWS * (1 if shared else 2), block=tiling.block),
        tiling,
        name="attention_key_gradients",
        matmuls=(2, 2),
        own=[key, value],
        streams=(Stream(query, {"log2_sums": log2_sums}), Stream(cotangent, {"delta": delta})),
        segment_ids=segment_ids,
        out_type=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like in (key, value)],
        one_own_each=shared,
        scratch=(slopes, plgpu.Barrier(), plgpu.Barrier()) if shared else (),
    )


def _both_gradients(problem: AttentionProblem, work: Work, _: Any, outputs: Any) -> None:
    work.wait_for_own()

    def one_step(step: Index, d_key: Ref, d_value: Ref, dots: Ref, d_weights: Ref) -> None:
        (key, value), queries = work.own(step), work.partner(_QUERIES, step)
        with work.turn():
            plgpu.wgmma(dots, key, queries.transpose((1, 0)))
            cotangents = work.partner(_COTANGENTS, step)
            plgpu.wgmma(d_weights, value, cotangents.transpose((1, 0)))
        weights, slopes = _softmax(problem, work, step, plgpu.wgmma_accumulator_load(dots, wait_n=1))
        plgpu.wgmma(d_value, weights.astype(key.dtype), cotangents)
        centred = plgpu.wgmma_accumulator_load(d_weights, wait_n=1) - work.per_partner(_COTANGENTS, step, "delta")
        plgpu.wgmma(d_key, (slopes * centred).astype(key.dtype), queries)
        plgpu.wgmma_wait(1)
        work.release(_COTANGENTS, step)
        plgpu.wgmma_wait(0)
        work.release(_QUERIES, step)

    d_key, d_value = work.sum_over_steps(one_step, sums=problem.widths, dots=2)
    work.finish((outputs[0], d_key * problem.scores.scale), (outputs[1], d_value))


def _one_matmul_at_a_time(problem: AttentionProblem, work: Work, _: Any, outputs: Any) -> None:
    """The softmax is rounded before its gradient is begun, so the two never take float32 registers together."""
    work.wait_for_own()
    dtype = outputs[0].dtype

    def one_step(step: Index, d_key: Ref, d_value: Ref, dots: Ref) -> None:
        (key, value), queries = work.own(step), work.partner(_QUERIES, step)
        with work.turn():
            plgpu.wgmma(dots, key, queries.transpose((1, 0)))
        softmax = _softmax(problem, work, step, dots[...])[: 2 if problem.scores.softcap else 1]
        rounded = lax.optimization_barrier([each.astype(dtype) for each in softmax])

        def with_gradient(d_weights: Ref) -> None:
            cotangents = work.partner(_COTANGENTS, step)
            plgpu.wgmma(d_weights, value, cotangents.transpose((1, 0)))
            plgpu.wgmma(d_value, rounded[0], cotangents)
            centred = d_weights[...] - work.per_partner(_COTANGENTS, step, "delta")
            work.release(_COTANGENTS, step)
            plgpu.wgmma(d_key, (rounded[-1].astype(jnp.float32) * centred).astype(dtype), queries)
            plgpu.wgmma_wait(0)
            work.release(_QUERIES, step)

        pl.run_scoped(with_gradient, plgpu.ACC(dots.shape, jnp.float32))

    d_key, d_value = work.sum_over_steps(one_step, sums=problem.widths, dots=1)
    work.finish((outputs[0], d_key * problem.scores.scale), (outputs[1], d_value))


def _one_gradient_each(
    problem: AttentionProblem, work: Work, _: Any, outputs: Any, handed: Ref, written: Ref, taken: Ref
) -> None:
    """One warpgroup has the keys, and makes the softmax and the values' gradient. The other has the values."""
    work.wait_for_own()

    def for_values(step: Index, d_value: Ref, dots: Ref) -> None:
        plgpu.wgmma(dots, work.own(step)[0], work.partner(_QUERIES, step).transpose((1, 0)))
        weights, slopes = _softmax(problem, work, step, dots[...])
        work.release(_QUERIES, step)
        plgpu.wgmma(d_value, weights.astype(outputs[0].dtype), work.partner(_COTANGENTS, step))
        handed[...] = slopes
        plgpu.barrier_arrive(written)
        plgpu.wgmma_wait(0)
        work.release(_COTANGENTS, step)
        plgpu.barrier_wait(taken)

    def for_keys(step: Index, d_key: Ref, d_weights: Ref) -> None:
        plgpu.wgmma(d_weights, work.own(step)[0], work.partner(_COTANGENTS, step).transpose((1, 0)))
        centred = lax.optimization_barrier(d_weights[...] - work.per_partner(_COTANGENTS, step, "delta"))
        work.release(_COTANGENTS, step)
        plgpu.barrier_wait(written)
        slopes = plgpu.load(handed, layout=plgpu.Layout.WGMMA)
        plgpu.barrier_arrive(taken)
        plgpu.wgmma(d_key, (slopes * centred).astype(outputs[0].dtype), work.partner(_QUERIES, step))
        plgpu.wgmma_wait(0)
        work.release(_QUERIES, step)

    def run_role(one_step: Callable[..., None], output: Ref, scale: float) -> None:
        (gradient,) = work.sum_over_steps(one_step, sums=[problem.width], dots=1)
        work.finish((output, gradient * scale))

    lax.cond(
        work.group == 0,
        lambda: run_role(for_values, outputs[1], 1),
        lambda: run_role(for_keys, outputs[0], problem.scores.scale),
    )


def _softmax(problem: AttentionProblem, work: Work, step: Index, dots: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores = work.masked(unscaled_scores(problem.scores, dots), step)
    return weights_and_slopes(problem.scores, scores, work.per_partner(_QUERIES, step, "log2_sums"))

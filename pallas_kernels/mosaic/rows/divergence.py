"""Distillation's pass over a student's and a teacher's logits, which sums their divergence and writes its gradient."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.logits import Transform, divergence_terms
from pallas_kernels.mosaic import rows
from pallas_kernels.mosaic.rows import over_pieces
from pallas_kernels.mosaic.rows.logits import Problem, Segments, run_over_logits, widened, without_padding


def compare(
    problem: Problem,
    teacher_logits: jax.Array,
    transforms: Sequence[Transform],
    normalisers: Sequence[tuple[jax.Array, jax.Array]],
    beta: float,
    slopes: tuple[jax.Array, jax.Array] | None,
    dtype: jnp.dtype,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Each row's sums of the terms and the pulls of `divergence_terms`, and with `slopes`, the gradient.

    Args:
      problem: Holds the student's logits.
      transforms: The student's and the teacher's, as for `normalisers`.
      normalisers: Two values for each row, which add up to its logsumexp.
      slopes: Each row's cotangent, and its sum of the pulls over the whole vocabulary.
    """
    columns = problem.logits.shape[1]
    problem = widened(problem)
    teacher_logits = rows.padded(teacher_logits, rows.THREADS, -1)
    segments = Segments(max(problem.logits, teacher_logits, key=lambda array: array.dtype.itemsize), per_thread=32)

    def kernel(block: jax.Array, refs: Problem, others: Any, out_refs: Sequence[Any]) -> None:
        teacher_ref, normaliser_refs, slope_refs = others
        row, segment, start = segments.locate(block)

        def write_sums(*sums: jax.Array) -> None:
            for ref, value in zip(out_refs[-2:], sums, strict=True):
                ref[row, pl.ds(segment, 1)] = lax.broadcast(value, (1,))

        def visit(pieces: Sequence[rows.Piece]) -> None:
            loaded = [[piece.load(ref, row, start) for ref in (refs.logits, teacher_ref)] for piece in pieces]
            terms, pulls = [], []
            for piece, raw in zip(pieces, loaded, strict=True):
                z = [transform(side.astype(jnp.float32)) for transform, side in zip(transforms, raw, strict=True)]
                logs = [side - shift[row] - rest[row] for side, (shift, rest) in zip(z, normaliser_refs, strict=True)]
                term, pull, probability = divergence_terms(logs[0], logs[1], beta)
                terms.append(piece.without_overlap(without_padding(piece, refs, start, term, 0.0)))
                pulls.append(piece.without_overlap(without_padding(piece, refs, start, pull, 0.0)))
                if slope_refs is not None:
                    scale, total = (ref[row] for ref in slope_refs)
                    gradient = transforms[0].times_cap_slope(scale * (pull - probability * total), z[0])
                    piece.store(out_refs[0], row, without_padding(piece, refs, start, gradient, 0.0), start)
            write_sums(*(over_pieces(jnp.sum, jnp.add, values) for values in (terms, pulls)))

        def clear(pieces: Sequence[rows.Piece]) -> None:
            write_sums(*[jnp.float32(0)] * 2)
            for piece in pieces if slope_refs is not None else ():
                piece.store(out_refs[0], row, piece.placed(jnp.zeros(piece.shape, dtype)), start)

        lax.cond(refs.active[row] != 0, lambda: segments.visit(segment, visit), lambda: segments.visit(segment, clear))

    sums = [jax.ShapeDtypeStruct((len(problem.logits), segments.count), jnp.float32)] * 2
    gradients = [] if slopes is None else [jax.ShapeDtypeStruct(problem.logits.shape, dtype)]
    others = teacher_logits, list(normalisers), slopes
    *gradient, terms, pulls = run_over_logits(
        "divergence", kernel, segments, transforms, problem, others, gradients + sums, in_place=slopes is not None
    )
    return terms.sum(axis=1), pulls.sum(axis=1), gradient[0][:, :columns] if gradient else None

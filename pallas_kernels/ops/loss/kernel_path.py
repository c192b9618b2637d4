"""The fused loss on Hopper, in bfloat16, with no pass over the logits beyond its matmuls.

The first matmul's epilogue stores `exp(z - shift)`. The softmax's normaliser is then one scale a row, which goes on
the small operands of the two gradient matmuls, and the target's term is one element a row.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.fp8_scales import E5M2
from pallas_kernels.mosaic.epilogues import loss as kernels
from pallas_kernels.ops.fp8 import quantize
from pallas_kernels.ops.loss import formulas, fp8_head
from pallas_kernels.ops.loss.block_path import BlockPath
from pallas_kernels.ops.loss.formulas import RowSums, Slopes
from pallas_kernels.ops.loss.head import Gradients, LocalHead, LogitGradient, padded_to
from pallas_kernels.ops.loss.options import Chunking, LossOptions
from pallas_kernels.ops.loss.packing import TokenPacking
from pallas_kernels.ops.loss.row_passes import LogitRows
from pallas_kernels.ops.loss.targets import Tokens, at_columns
from pallas_kernels.ops.tiling.loop import round_up
from pallas_kernels.varying import vary, varying_axes

ROW_MULTIPLE = kernels.TILE_ROWS
# How far a logit may pass the shift. Beyond it, dividing x by the sum of exponentials could underflow bfloat16.
_HEADROOM = 40.0
# Caps for which a logit can be read back from its unshifted bfloat16 exponential: small ones need more digits, and
# large ones more range.
_RECOVERABLE_CAPS = (5.0, 60.0)
_BLOCK_LOGITS = 3 * 2**28  # 1.5 GiB
_LOW_MEMORY_LOGITS = 2**27


def aligned(x: jax.Array, head: LocalHead, fp8: bool) -> tuple[jax.Array, LocalHead]:
    return padded_to(fp8_head.ALIGNMENT if fp8 else kernels.ALIGNMENT, x, head)


def default_chunk(head: LocalHead, low_memory: bool) -> int:
    # Each chunk reads and writes the weight's float32 gradient; past 4096 tokens that no longer shows.
    chunk = 4096
    while chunk > ROW_MULTIPLE and chunk * head.columns > _BLOCK_LOGITS:
        chunk //= 2
    return chunk


def can_keep_logits(options: LossOptions) -> bool:
    least, most = _RECOVERABLE_CAPS
    softcap = options.transform.softcap
    return not (softcap and options.label_smoothing) or (least <= softcap <= most and not options.fp8)


def leaves_out_smoothing(options: LossOptions) -> bool:
    return options.transform.softcap is None


def scan_logits(
    x: jax.Array, head: LocalHead, tokens: Tokens, target_logit: jax.Array, options: LossOptions, keep: bool
) -> tuple[RowSums, Callable[[Slopes, bool], LogitGradient]]:
    column, transform = tokens.column, options.transform
    # Smoothing under a cap is no multiple of the exponentials, so that pair alone takes a second pass.
    second_pass = keep and bool(options.transform.softcap and options.label_smoothing)
    shift = jnp.zeros_like(target_logit) if second_pass else jnp.maximum(target_logit, formulas.LOWEST_SHIFT)
    logits = _logits(x, head, options)
    store: kernels.Store = "nothing"
    if keep:
        store = "exponentials" if second_pass else "exponentials times cap slope"
    can_overflow = not second_pass
    smoothing, argmax = bool(options.label_smoothing), options.needs_argmax
    found = kernels.exponentials(
        logits,
        column,
        shift,
        store=store,
        largest=can_overflow,
        weighted=smoothing,
        argmax=argmax,
        moment=options.needs_entropy,
    )
    if can_overflow:
        # A launch with no rows to do is cheaper than an XLA conditional, which waits for the host.
        overflowed = jnp.any(found.largest - shift > _HEADROOM)
        shift = jnp.where(overflowed, jnp.maximum(found.largest, shift), shift)
        found = kernels.redo_exponentials(found, overflowed, logits, column, shift, store=store)
    sums = RowSums(shift, found.tile_sums.sum(axis=0), found.weighted, found.largest if argmax else None, found.argmax)
    moment = None if found.tile_moments is None else found.tile_moments.sum(axis=0)
    sums = sums._replace(moment=moment, target=found.target)

    def gradient(slopes: Slopes, _: bool) -> LogitGradient:
        row_scale = slopes.softmax * jnp.exp(shift - slopes.logsumexp)
        cap_slope = transform.times_cap_slope(jnp.ones_like(target_logit), target_logit)
        if not second_pass:
            block = _with_target(found.stored, column, row_scale, cap_slope * slopes.target, shift - slopes.logsumexp)
            if slopes.row_scale is None:
                return block
            assert block.row_scale is not None
            return LogitGradient(quantize.rounded(block.matrix, block.row_scale[:, None], E5M2), slopes.row_scale)
        assert slopes.smoothing is not None
        exponentials, weights = found.stored.astype(jnp.float32), head.classes.dense_weights(head.columns)
        matrix = row_scale[:, None] * exponentials - slopes.smoothing[:, None] * weights[None]
        # The target and the padding hold 0, whose logarithm gives a slope of 0.
        matrix = transform.times_cap_slope(matrix, jnp.log(exponentials))
        target = cap_slope * (slopes.target - slopes.smoothing * at_columns(weights, column))
        return LogitGradient(_set_targets(matrix.astype(x.dtype), column, target))

    return sums, gradient


def rows_and_sums(x: jax.Array, head: LocalHead, active: jax.Array, options: LossOptions) -> tuple[LogitRows, RowSums]:
    # The epilogue's tanh is not the row kernels', and a bias is added in float32 there.
    if x.dtype != jnp.bfloat16 or options.transform.softcap or head.bias is not None:
        return BlockPath("mosaic").rows_and_sums(x, head, active, options)
    logits, shifts, sums = kernels.stored_logits(_logits(x, head, options))
    shift = shifts.max(axis=0)
    rows = LogitRows("mosaic", logits, jnp.full_like(active, -1, jnp.int32), active, head.classes, options)
    return rows, RowSums(shift, (sums * jnp.exp(shifts - shift[None])).sum(axis=0))


def recomputed_gradients(
    x: jax.Array,
    head: LocalHead,
    kept: jax.Array,
    column: jax.Array,
    slopes: Slopes,
    options: LossOptions,
    dtypes: Gradients[jnp.dtype | None],
    chunking: Chunking,
) -> Gradients[jax.Array | None]:
    if options.fp8:
        path = _RecomputingInFp8("mosaic", fp8=True)
        return path.recomputed_gradients(x, head, kept, column, slopes, options, dtypes, chunking)
    # Each part of the vocabulary meets all tokens at once, so there is no running sum for `accum_dtype` to round.
    packing = TokenPacking.of(kept, round_up(kept.size, ROW_MULTIPLE))
    x, kept, column, slopes = packing.pack((x, kept, column, slopes))
    slopes = _finite_in_padding(slopes, kept)
    rows, chunk_size = jnp.maximum(packing.count, 1), chunking.chunk_size
    width = chunk_size * head.columns // packing.rows if chunk_size else _LOW_MEMORY_LOGITS // packing.rows
    if not chunk_size:
        width = max(width, head.hidden)  # narrower, adding to `dx` would cost more than its matmul
    width = round_up(min(max(width, 1), head.columns), kernels.TILE_COLUMNS)
    logits = _logits(x, head, options)
    trained = logits._replace(x=x[:, head.first_trained :])

    def one_part(index: jax.Array, totals: Gradients) -> Gradients:
        part = kernels.Part(rows, index * width, jnp.minimum(width, head.columns - index * width))
        block = kernels.logit_gradient(logits, part, width, column, slopes.for_kernels)
        dx, dweight, dbias = totals
        if dx is not None:
            dx = kernels.add_x_gradient(dx, block, logits, part)
        if dweight is not None:
            dweight = kernels.write_weight_gradient(dweight, block, trained, part)
        if dbias is not None:
            sums = jnp.where(kept[:, None], block, 0).sum(axis=0, dtype=jnp.float32)
            dbias = lax.dynamic_update_slice_in_dim(dbias, sums, part.start, 0)
        return Gradients(dx, dweight, dbias)

    totals = Gradients(
        None if dtypes.x is None else jnp.zeros(x.shape, jnp.float32),
        None if dtypes.weight is None else lax.empty(head.gradient_shape, dtypes.weight),
        None if dtypes.bias is None else jnp.zeros(round_up(head.columns, width), jnp.float32),
    )
    totals = lax.fori_loop(0, -(-head.columns // width), one_part, vary(totals, varying_axes(x)))
    return totals._replace(x=packing.unpack(totals.x))


class _RecomputingInFp8(BlockPath):
    """The gradients' FP8 matmuls are cuBLASLt's, which has no windows, so they go block by block."""

    ROW_MULTIPLE = kernels.TILE_ROWS

    def gradient_of_part(
        self, x: jax.Array, part: LocalHead, column: jax.Array, kept: jax.Array, slopes: Slopes, options: LossOptions
    ) -> LogitGradient:
        logits = _logits(x, part, options)._replace(class_columns=part.classes.class_count)
        whole = kernels.Part(len(x), 0, part.columns)
        matrix = kernels.logit_gradient(
            logits, whole, part.columns, column, _finite_in_padding(slopes, kept).for_kernels
        )
        return LogitGradient(matrix, slopes.row_scale)


def _finite_in_padding(slopes: Slopes, kept: jax.Array) -> Slopes:
    return slopes._replace(logsumexp=jnp.where(kept, slopes.logsumexp, -formulas.LOWEST_SHIFT))


def _logits(x: jax.Array, head: LocalHead, options: LossOptions) -> kernels.Logits:
    whole_tiles = not options.vocab_axis and options.vocab_size == round_up(head.columns, kernels.TILE_COLUMNS)
    weights = head.classes.dense_weights(head.columns) if options.label_smoothing else None
    count = None if whole_tiles else head.classes.class_count
    logits = kernels.Logits(x, head.weight, head.class_axis, head.bias, options.transform, count, weights)
    if isinstance(head, fp8_head.Fp8Head):
        tokens = head.operand(x)
        return logits._replace(x=tokens.values, weight=head.by_class, class_axis=0, row_scale=tokens.rows)
    return logits


def _with_target(
    stored: jax.Array, column: jax.Array, row_scale: jax.Array, target: jax.Array, log_normaliser: jax.Array
) -> LogitGradient:
    """Writes each target's entry so that `row_scale` times it is `target`."""
    # A scale of zero cannot carry the target; one this small changes the other entries by less than float32 can show.
    least = jnp.abs(target) * jnp.exp(log_normaliser) * 2.0**-24
    row_scale = jnp.where(jnp.abs(row_scale) < least, least, row_scale)
    entry = lax.reduce_precision(jnp.where(target == 0, 0, target / row_scale), exponent_bits=8, mantissa_bits=7)
    # The target is the row's largest term, so the scale takes up its rounding.
    row_scale = jnp.where(entry == 0, row_scale, target / entry)
    return LogitGradient(_set_targets(stored, column, entry), row_scale)


def _set_targets(matrix: jax.Array, column: jax.Array, values: jax.Array) -> jax.Array:
    entries = matrix.at[jnp.arange(column.size), column]
    return entries.set(values.astype(matrix.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False)

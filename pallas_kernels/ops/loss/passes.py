"""Passes over the logits of a head, in chunks of tokens, on whichever path was chosen."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops.loss import divergence, formulas, fp8_head, kernel_path
from pallas_kernels.ops.loss.block_path import BlockPath, within_range
from pallas_kernels.ops.loss.formulas import Shares, Statistics
from pallas_kernels.ops.loss.head import Gradients, LocalHead, LogitGradient
from pallas_kernels.ops.loss.options import Chunking, LossOptions
from pallas_kernels.ops.loss.packing import TokenPacking, even_chunk
from pallas_kernels.ops.loss.targets import Classes, Tokens
from pallas_kernels.varying import vary, varying_axes

# Kept logits are cut into so many chunks at most: enough to skip ignored tokens, and few enough to be separate arrays.
_KEPT_CHUNKS = 4


@dataclasses.dataclass(frozen=True)
class LossSchedule:
    options: LossOptions
    implementation: Implementation
    fuses: bool  # the exponentials into the logits' matmul
    class_axis: int
    chunking: Chunking
    portable: bool = False  # keeps 16-bit matmuls off the main loop

    @property
    def path(self) -> Any:
        return kernel_path if self.fuses else BlockPath(self.implementation, self.options.fp8)


class LossInputs(NamedTuple):
    x: jax.Array
    weight: jax.Array
    bias: jax.Array | None
    lora_b: jax.Array | None
    classes: Classes
    tokens: Tokens
    teacher: divergence.Teacher | None


class Passes:
    """`first_trained` is the hidden feature at which the weight's gradient starts."""

    def __init__(self, schedule: LossSchedule, inputs: LossInputs, first_trained: int = 0) -> None:
        self.options, self.chunking, self.path = schedule.options, schedule.chunking, schedule.path
        self.tokens = inputs.tokens
        weight = inputs.weight.astype(inputs.x.dtype)
        if inputs.lora_b is not None:
            weight = jnp.concatenate([weight, inputs.lora_b.astype(weight.dtype)], axis=1 - schedule.class_axis)

        def head_of(x: jax.Array, weight: jax.Array, bias: jax.Array | None, *axes: int) -> tuple[jax.Array, LocalHead]:
            if bias is not None:
                bias = jnp.where(inputs.classes.is_class(bias.size), bias.astype(jnp.float32), 0)
            matmuls = "portable" if schedule.portable else schedule.implementation
            head = LocalHead(weight.astype(x.dtype), bias, inputs.classes, matmuls, *axes)
            x, head = self.path.aligned(x, head, self.options.fp8)
            return x, fp8_head.Fp8Head.of(head, x, inputs.tokens.kept) if self.options.fp8 else head

        self.x, self.head = head_of(inputs.x, weight, inputs.bias, schedule.class_axis, first_trained)
        self.teacher = None
        if inputs.teacher is not None and self.options.divergence is not None:
            self.teacher = head_of(*inputs.teacher, self.options.divergence.class_axis)

    def scan(self, selected: jax.Array, wanted: Gradients[bool]) -> tuple[Statistics, Gradients[Any]]:
        """The `selected` tokens' statistics, zeros for the others, and the wanted gradients of their losses' sum."""
        packing = self._packing(selected)
        factor, undo = self._common_range()
        chunk_of = jax.jit(self._chunks(packing, any(wanted), None if undo is None else factor))

        def visit(index: jax.Array, sums: Any) -> tuple[Any, Any]:
            rows, stats, block = chunk_of(index)
            totals = sums and Gradients(None, *sums)
            dx, *sums = (None, None, None) if block is None else block.pull_back(rows, self.head, wanted, totals)
            return (stats, dx), jax.tree.map(lambda total: total.astype(self.chunking.accum_dtype), sums)

        per_token, summed = packing.over_chunks(visit)
        stats, dx = packing.unpack(per_token)
        gradients = jax.tree.map(lambda total: total if undo is None else total * undo, Gradients(dx, *summed))
        return stats, self._with_smoothing(gradients, stats, 1.0)

    def keep_logits(self) -> tuple[Statistics, list[LogitGradient]]:
        """The statistics, and for each chunk, the gradient of its tokens' losses in their logits."""
        packing = self._packing(self.tokens.kept, _KEPT_CHUNKS)
        chunk_of = self._chunks(packing, keep=True)
        visit = jax.jit(lambda index: chunk_of(index)[1:])
        first = visit(packing.index(0))
        blank = functools.partial(
            jax.tree.map, lambda like: vary(lax.empty(like.shape, like.dtype), varying_axes(like))
        )
        later = [
            packing.unless_empty(index, lambda index, _: visit(index), blank(first))
            for index in range(1, packing.chunks)
        ]
        stats, blocks = zip(first, *later, strict=True)
        return packing.unpack(jax.tree.map(lambda *parts: jnp.concatenate(parts), *stats)), list(blocks)

    def from_kept_logits(
        self, stats: Statistics, blocks: list[LogitGradient], cotangent: jax.Array, wanted: Gradients[bool]
    ) -> Gradients[Any]:
        packing = self._packing(self.tokens.kept, _KEPT_CHUNKS)

        def pull_back(block: LogitGradient, index: jax.Array, totals: Gradients[Any] | None) -> Gradients[Any]:
            rows, row_cotangent = packing.pack((self.x, cotangent), index)
            return block.times(row_cotangent).pull_back(rows, self.head, wanted, totals)

        def add(block: LogitGradient, index: jax.Array, totals: Gradients[Any]) -> Gradients[Any]:
            dx, *sums = pull_back(block, index, totals)
            return Gradients(packing.put_chunk(totals.x, dx, index), *sums)

        totals = pull_back(blocks[0], packing.index(0), None)
        totals = totals._replace(x=packing.starting_with(totals.x))
        for index in range(1, packing.chunks):
            totals = packing.unless_empty(index, functools.partial(add, blocks[index]), totals)
        return self._with_smoothing(totals._replace(x=packing.unpack(totals.x)), stats, cotangent)

    def recompute(self, stats: Statistics, cotangents: Shares[Any], dtypes: Gradients[Any]) -> Gradients[Any]:
        """The gradients, in these dtypes or wider ones, from logits that are computed again."""
        tokens = self.tokens
        if self.teacher is not None:
            self.tokens = tokens._replace(ce_scale=tokens.ce_scale * cotangents.loss)
            return self.scan(tokens.kept, Gradients(*(dtype is not None for dtype in dtypes)))[1]
        slopes, settings = self._slopes(stats, tokens, cotangents), (self.options, dtypes, self.chunking)
        found = self.path.recomputed_gradients(self.x, self.head, tokens.kept, tokens.column, slopes, *settings)
        return self._with_smoothing(found, stats, cotangents.loss) if slopes.smoothing is None else found

    def _slopes(self, stats: Statistics, tokens: Tokens, cotangents: Shares[Any]) -> formulas.Slopes:
        arguments = stats, tokens, self.head.classes, self.options
        slopes = formulas.slopes(*arguments, cotangents)
        return fp8_head.within_e5m2(slopes, *arguments) if self.options.fp8 else slopes

    def _common_range(self) -> tuple[jax.Array | float, jax.Array | None]:
        """`within_range` for all chunks at once, where the gradient's size is known beforehand.

        The matmuls can then add to the running sums directly.
        """
        options, classes = self.options, self.head.classes
        if options.token_factor or options.lse_square_scale or self.teacher or self.chunking.accum_dtype == jnp.float16:
            return 1.0, None
        if options.fp8:
            return 1.0, None  # each row has a scale of its own
        zeros = jnp.zeros_like(self.tokens.ce_scale)
        worst = Statistics(zeros, zeros, zeros + jnp.inf, None, None, None)
        return within_range(formulas.slopes(worst, self.tokens, classes, options).bounds(classes), self.x.dtype)

    def _packing(self, selected: jax.Array, most_chunks: int | None = None) -> TokenPacking:
        # Distillation has a second block of logits.
        default = self.path.default_chunk(self.head, self.chunking.low_memory) // (2 if self.teacher else 1)
        most = self.chunking.chunk_size or max(default, 1)
        most = max(most, -(-selected.size // most_chunks)) if most_chunks else most
        return TokenPacking.of(selected, even_chunk(selected.size, most, self.path.ROW_MULTIPLE))

    def _chunks(
        self, packing: TokenPacking, keep: bool, factor: jax.Array | float | None = None
    ) -> Callable[[jax.Array], tuple[jax.Array, Statistics, LogitGradient | None]]:
        """A function from a chunk's index to its rows of `x`, its statistics and, with `keep`, its logits' gradient."""
        head, options = self.head, self.options
        if self.teacher is not None:
            teacher_x, teacher_head = self.teacher

            def against_teacher(index: jax.Array) -> Any:
                rows, teacher_rows, tokens = packing.pack((self.x, teacher_x, self.tokens), index)
                return rows, *divergence.scan_chunk(
                    self.path, rows, head, teacher_rows, teacher_head, tokens, options, keep
                )

            return against_teacher
        target_logits = head.target_logits(self.x, self.tokens.column, options)

        def against_labels(index: jax.Array) -> Any:
            rows, tokens, target_logit = packing.pack((self.x, self.tokens, target_logits), index)
            sums, gradient = self.path.scan_logits(rows, head, tokens, target_logit, options, keep)
            if sums.target is not None:
                target_logit = vary(lax.psum(sums.target, options.vocab_axis), varying_axes(sums.target))
            stats = formulas.statistics(sums, target_logit, head.classes, options)
            slopes = self._slopes(stats, tokens, Shares(1.0 if factor is None else factor))
            return rows, stats, gradient(slopes, factor is not None) if keep else None

        return against_labels

    def _with_smoothing(self, gradients: Gradients[Any], stats: Statistics, cotangent: Any) -> Gradients[Any]:
        """Adds the smoothing term where the path leaves it out, as the outer product of two vectors."""
        x, head, options = self.x, self.head, self.options
        if not options.label_smoothing or not self.path.leaves_out_smoothing(options):
            return gradients
        smoothing = formulas.slopes(stats, self.tokens, head.classes, options, Shares(cotangent)).smoothing
        assert smoothing is not None
        weights = head.classes.dense_weights(head.columns)
        along_classes = jnp.expand_dims(weights, 1 - head.class_axis)
        dx, dweight, dbias = gradients
        if dx is not None:
            dx -= smoothing[:, None] * (along_classes * head.weight.astype(jnp.float32)).sum(axis=head.class_axis)[None]
        if dweight is not None:
            total_x = jnp.where(smoothing[:, None] == 0, 0, smoothing[:, None] * x.astype(jnp.float32)).sum(axis=0)
            outer = along_classes * jnp.expand_dims(total_x[head.first_trained :], head.class_axis)
            dweight = dweight.astype(jnp.float32) - outer
        if dbias is not None:
            dbias = dbias.astype(jnp.float32) - weights * smoothing.sum()
        return Gradients(dx, dweight, dbias)

"""The fused loss on any device: XLA's matmuls, a block of logits at a time, with passes over its rows between them.

Those passes are plain JAX on the XLA path, and kernels that any GPU from Ampere on can run on the other.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dispatch import Implementation
from pallas_kernels.fp8_scales import E5M2
from pallas_kernels.ops.loss import fp8_head
from pallas_kernels.ops.loss.formulas import RowSums, Slopes
from pallas_kernels.ops.loss.head import Gradients, LocalHead, LogitGradient, padded_to
from pallas_kernels.ops.loss.options import Chunking, LossOptions
from pallas_kernels.ops.loss.packing import TokenPacking, even_chunk
from pallas_kernels.ops.loss.row_passes import LogitRows
from pallas_kernels.ops.loss.targets import Tokens
from pallas_kernels.ops.tiling.loop import round_up
from pallas_kernels.varying import vary, varying_axes

_BLOCK_LOGITS = 2**27  # 512 MiB in float32
_KERNEL_BLOCK_BYTES = 3 * 2**29
_LOW_MEMORY_LOGITS = 2**24
_LOW_MEMORY_ROWS = 4096


@dataclasses.dataclass(frozen=True)
class BlockPath:
    """It has the functions of `kernel_path`."""

    implementation: Implementation
    fp8: bool = False

    @property
    def ROW_MULTIPLE(self) -> int:
        return self._alignment

    def aligned(self, x: jax.Array, head: LocalHead, fp8: bool) -> tuple[jax.Array, LocalHead]:
        if fp8 and self.implementation == "mosaic":
            return padded_to(fp8_head.ALIGNMENT, x, head)
        return x, head.padded(round_up(head.columns, self._alignment), head.hidden)

    def default_chunk(self, head: LocalHead, low_memory: bool) -> int:
        logits = _BLOCK_LOGITS
        if self.implementation == "mosaic":
            logits = _KERNEL_BLOCK_BYTES // (head.weight.dtype.itemsize if head.bias is None else 4)
        fitting = max((self._small_block if low_memory else logits) // head.columns, 1)
        return min(1 << (fitting.bit_length() - 1), 4096)

    def can_keep_logits(self, options: LossOptions) -> bool:
        return True

    def leaves_out_smoothing(self, options: LossOptions) -> bool:
        return self.fp8 and options.transform.softcap is None

    def _rows(
        self, x: jax.Array, head: LocalHead, column: jax.Array, active: jax.Array, options: LossOptions
    ) -> LogitRows:
        logits = head.logits(x, rounded=self.implementation == "mosaic")
        return LogitRows(self.implementation, logits, column, active, head.classes, options)

    def rows_and_sums(
        self, x: jax.Array, head: LocalHead, active: jax.Array, options: LossOptions
    ) -> tuple[LogitRows, RowSums]:
        """Stored logits without a target, and their sums."""
        rows = self._rows(x, head, jnp.full_like(active, -1, jnp.int32), active, options)
        return rows, rows.sums()

    def scan_logits(
        self, x: jax.Array, head: LocalHead, tokens: Tokens, target_logit: jax.Array, options: LossOptions, keep: bool
    ) -> tuple[RowSums, Callable[[Slopes, bool], LogitGradient]]:
        """The sums, and a function that makes the gradient from slopes, and from whether `within_range` scaled them."""
        rows = self._rows(x, head, tokens.column, tokens.kept | options.return_logsumexp, options)
        return rows.sums(), lambda slopes, in_range: _gradient_block(rows, slopes, x.dtype, in_range)

    def gradient_of_part(
        self, x: jax.Array, part: LocalHead, column: jax.Array, kept: jax.Array, slopes: Slopes, options: LossOptions
    ) -> LogitGradient:
        return _gradient_block(self._rows(x, part, column, kept, options), slopes, x.dtype)

    def recomputed_gradients(
        self,
        x: jax.Array,
        head: LocalHead,
        kept: jax.Array,
        column: jax.Array,
        slopes: Slopes,
        options: LossOptions,
        dtypes: Gradients[jnp.dtype | None],
        chunking: Chunking,
    ) -> Gradients[jax.Array | None]:
        accum_dtype, wanted = chunking.accum_dtype, Gradients(*(dtype is not None for dtype in dtypes))
        most, multiple = chunking.chunk_size or _LOW_MEMORY_ROWS, self.ROW_MULTIPLE if self.fp8 else 1
        packing = TokenPacking.of(kept, even_chunk(kept.size, most, multiple))
        width = even_chunk(head.columns, max(self._small_block // packing.chunk, 1), self._alignment)
        width = min(width, head.columns)
        parts, overlaps = -(-head.columns // width), head.columns % width != 0

        def zeros(shape: tuple[int, ...], dtype: jnp.dtype | None, wanted: bool) -> jax.Array | None:
            return vary(jnp.zeros(shape, dtype), varying_axes(x)) if wanted else None

        def one_part(countdown: jax.Array, totals: Gradients) -> Gradients:
            # The last part overlaps the one before, so it goes first: its repeated columns are zero, then overwritten.
            first_new = vary((parts - 1 - jnp.int32(countdown)) * width, varying_axes(x))
            start = jnp.minimum(first_new, head.columns - width)
            part, is_new = head.part(start, width), start + jnp.arange(width, dtype=jnp.int32) >= first_new
            if overlaps and isinstance(part, fp8_head.Fp8Head):
                part = part.with_x_gradient_from(is_new)

            def one_chunk(index: jax.Array, sums: Gradients) -> Gradients:
                rows, row_kept, row_column, row_slopes = packing.pack((x, kept, column, slopes), index)
                block = self.gradient_of_part(rows, part, row_column - start, row_kept, row_slopes, options)
                matrix = jnp.where(is_new, block.matrix, 0) if overlaps and not self.fp8 else block.matrix
                new = block._replace(matrix=matrix).pull_back(rows, part, wanted, sums)
                dx = packing.put_chunk(sums.x, jax.tree.map(jnp.add, packing.take_chunk(sums.x, index), new.x), index)
                return new._replace(x=dx)

            blank = zeros(part.gradient_shape, accum_dtype, wanted.weight), zeros((width,), accum_dtype, wanted.bias)
            sums = packing.loop(one_chunk, Gradients(totals.x, *blank))

            def write(total: jax.Array | None, values: jax.Array | None, axis: int) -> jax.Array | None:
                if total is None or values is None:
                    return None
                return lax.dynamic_update_slice_in_dim(total, values.astype(total.dtype), start, axis)

            return Gradients(
                sums.x, write(totals.weight, sums.weight, head.class_axis), write(totals.bias, sums.bias, 0)
            )

        totals = Gradients(
            zeros((packing.rows, head.hidden), jnp.dtype(jnp.float32), wanted.x),
            zeros(head.gradient_shape, dtypes.weight, wanted.weight),
            zeros((head.columns,), dtypes.bias, wanted.bias),
        )
        totals = lax.fori_loop(0, parts, one_part, totals)
        return totals._replace(x=packing.unpack(totals.x))

    @property
    def _alignment(self) -> int:
        """cuBLAS has no fast matmul for other sizes."""
        return (fp8_head.ALIGNMENT if self.fp8 else 8) if self.implementation == "mosaic" else 1

    @property
    def _small_block(self) -> int:
        return _LOW_MEMORY_LOGITS * (4 if self.implementation == "mosaic" else 1)


def _gradient_block(rows: LogitRows, slopes: Slopes, dtype: jnp.dtype, in_range: bool = False) -> LogitGradient:
    if slopes.row_scale is not None:
        # On a GPU, XLA would skip the rounding for a reader that widens the values again.
        return LogitGradient(lax.optimization_barrier(rows.gradient(slopes, jnp.dtype(E5M2))), slopes.row_scale)
    factor, undo = (1.0, None) if in_range else within_range(slopes.bounds(rows.classes), dtype)
    return LogitGradient(rows.gradient(slopes.times(factor), dtype, in_place=True), scale=undo)


def within_range(bounds: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array | float, jax.Array | None]:
    """A power of two that moves values within `bounds` to the top of float16's range, and its inverse.

    Small probabilities would underflow there. Other dtypes need none.
    """
    if dtype != jnp.float16:
        return 1.0, None
    largest = jnp.where(jnp.isfinite(bounds), jnp.abs(bounds), 0).max()
    exponent, one = jnp.clip(jnp.frexp(largest)[1] - 15, -120, 120), jnp.float32(1)
    return jnp.ldexp(one, -exponent), jnp.ldexp(one, exponent)

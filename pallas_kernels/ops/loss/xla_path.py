"""The fused loss in plain JAX, one block of logits at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.ops.loss import formulas
from pallas_kernels.ops.loss.formulas import RowSums, Slopes
from pallas_kernels.ops.loss.head import Gradients, Head, LogitGradient
from pallas_kernels.ops.loss.options import LossOptions
from pallas_kernels.ops.loss.packing import Packing, even_chunk
from pallas_kernels.varying import vary, varying_axes

ROW_MULTIPLE = 1
_BLOCK_LOGITS = 2**27  # 512 MiB in float32
_LOW_MEMORY_LOGITS = 2**24
_LOW_MEMORY_ROWS = 4096


def aligned(x: jax.Array, head: Head) -> tuple[jax.Array, Head]:
    return x, head


def default_chunk(head: Head, low_memory: bool) -> int:
    fitting = max((_LOW_MEMORY_LOGITS if low_memory else _BLOCK_LOGITS) // head.columns, 1)
    return min(1 << (fitting.bit_length() - 1), 4096)


def can_keep_logits(options: LossOptions) -> bool:
    return True


def leaves_out_smoothing(options: LossOptions) -> bool:
    return False


def scan_logits(
    x: jax.Array, head: Head, column: jax.Array, target_logit: jax.Array, options: LossOptions, keep: bool
) -> tuple[RowSums, Callable[[Slopes], LogitGradient]]:
    z = head.logits(x, options)
    sums = formulas.row_sums(z, column, head.classes, options)
    return sums, lambda slopes: _gradient_block(z, column, slopes, head, options)


def recomputed_gradients(
    x: jax.Array,
    head: Head,
    kept: jax.Array,
    column: jax.Array,
    slopes: Slopes,
    options: LossOptions,
    dtypes: Gradients[jnp.dtype | None],
    accum_dtype: jnp.dtype,
    chunk_size: int | None,
) -> Gradients[jax.Array | None]:
    wanted = Gradients(*(dtype is not None for dtype in dtypes))
    packing = Packing.of(kept, even_chunk(kept.size, chunk_size or _LOW_MEMORY_ROWS))
    width = even_chunk(head.columns, max(_LOW_MEMORY_LOGITS // packing.chunk, 1))
    parts = -(-head.columns // width)

    def zeros(shape: tuple[int, ...], dtype: jnp.dtype | None, wanted: bool) -> jax.Array | None:
        return vary(jnp.zeros(shape, dtype), varying_axes(x)) if wanted else None

    def one_part(countdown: jax.Array, totals: Gradients) -> Gradients:
        # The last part overlaps the one before it, so it goes first: its repeated columns are zero, then overwritten.
        first_new = vary((parts - 1 - jnp.int32(countdown)) * width, varying_axes(x))
        start = jnp.minimum(first_new, head.columns - width)
        part, is_new = head.part(start, width), start + jnp.arange(width, dtype=jnp.int32) >= first_new

        def one_chunk(index: jax.Array, sums: Gradients) -> Gradients:
            rows, row_kept, row_column, row_slopes = packing.pack((x, kept, column, slopes), index)
            z = jnp.where(row_kept[:, None], part.logits(rows, options), 0)
            block = _gradient_block(z, row_column - start, row_slopes, part, options)
            new = block._replace(matrix=jnp.where(is_new, block.matrix, 0)).products(rows, part, wanted)
            dx = packing.put_chunk(sums.x, jax.tree.map(jnp.add, packing.take_chunk(sums.x, index), new.x), index)
            return Gradients(dx, *jax.tree.map(lambda a, b: a + b.astype(a.dtype), sums[1:], new[1:]))

        blank = zeros(part.gradient_shape, accum_dtype, wanted.weight), zeros((width,), accum_dtype, wanted.bias)
        sums = packing.loop(one_chunk, Gradients(totals.x, *blank))

        def write(total: jax.Array | None, values: jax.Array | None, axis: int) -> jax.Array | None:
            if total is None or values is None:
                return None
            return lax.dynamic_update_slice_in_dim(total, values.astype(total.dtype), start, axis)

        return Gradients(sums.x, write(totals.weight, sums.weight, head.class_axis), write(totals.bias, sums.bias, 0))

    totals = Gradients(
        zeros((packing.rows, head.hidden), jnp.dtype(jnp.float32), wanted.x),
        zeros(head.gradient_shape, dtypes.weight, wanted.weight),
        zeros((head.columns,), dtypes.bias, wanted.bias),
    )
    totals = lax.fori_loop(0, parts, one_part, totals)
    return totals._replace(x=packing.unpack(totals.x))


def _gradient_block(z: jax.Array, column: jax.Array, slopes: Slopes, head: Head, options: LossOptions) -> LogitGradient:
    dtype = head.weight.dtype
    gradient = formulas.logit_gradient(z, column, slopes, head.classes, options)
    if dtype != jnp.float16:
        return LogitGradient(gradient.astype(dtype))
    # Small probabilities underflow in float16, so move the block to the top of its range, by a power of two.
    largest = jnp.where(jnp.isfinite(gradient), jnp.abs(gradient), 0).max()
    exponent = jnp.clip(jnp.frexp(largest)[1] - 15, -120, 120)
    one = jnp.float32(1)
    return LogitGradient((gradient * jnp.ldexp(one, -exponent)).astype(dtype), scale=jnp.ldexp(one, exponent))

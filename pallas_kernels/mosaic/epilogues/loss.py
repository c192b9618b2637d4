"""The fused loss's epilogues on the wgmma main loop."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.fp8_scales import E5M2
from pallas_kernels.logits import LEAST_LOG, Transform
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.matmul.operands import TILE_COLUMNS
from pallas_kernels.mosaic.matmul.order import TILE_ROWS, Window
from pallas_kernels.mosaic.tile import STRIP, Index, Ref, Tile, across_strip, strip_columns

__all__ = ["TILE_COLUMNS", "TILE_ROWS"]

ALIGNMENT = STRIP  # of the hidden size and the stored vocabulary
Store = Literal["nothing", "exponentials", "exponentials times cap slope"]

_LOG2_E = math.log2(math.e)
_LOWEST = -1e38
_STORED = jnp.bfloat16


class Logits(NamedTuple):
    """The recipe for capped logits. Tokens come in whole tiles."""

    x: jax.Array
    weight: jax.Array
    class_axis: int
    bias: jax.Array | None
    transform: Transform
    class_columns: jax.Array | None  # None if they fill whole tiles
    class_weights: jax.Array | None  # only for smoothing; 0 in the padding
    row_scale: jax.Array | None = None  # of the product of FP8 operands


class Part(NamedTuple):
    """The first `rows` tokens, by `columns` classes from `start` on."""

    rows: Index
    start: Index
    columns: Index


class Exponentials(NamedTuple):
    """What one pass over the logits z finds. Padding counts nowhere, and what was not asked for is None."""

    stored: Any  # exp(z - shift), 0 at the target
    tile_sums: Any  # its row sums, [column tiles, tokens]
    largest: Any  # each row's largest z; the target counts only with argmax
    weighted: Any  # each row's sum of class weight times z
    argmax: Any
    tile_moments: Any  # like `tile_sums`, of (z - shift) * exp(z - shift)
    target: Any = None  # in FP8, each row's z at its target, or 0


class _Strip(NamedTuple):
    left: Index
    z: jax.Array
    cap_slope: jax.Array | None
    is_other: jax.Array  # than the target; Mosaic GPU cannot negate a mask
    class_columns: Index  # from this strip's first on; None if no strip holds padding
    class_weights: Any

    def times_cap_slope(self, values: jax.Array) -> jax.Array:
        return values if self.cap_slope is None else values * self.cap_slope

    def where_in_vocabulary(self, values: jax.Array, otherwise: float) -> jax.Array:
        if self.class_columns is None:
            return values
        # Few strips hold padding, and a branch is cheaper than masking every element.
        return lax.cond(
            self.class_columns < STRIP,
            lambda: jnp.where(strip_columns() < self.class_columns, values, otherwise),
            lambda: values,
        )


def exponentials(
    logits: Logits,
    column: jax.Array,
    shift: jax.Array,
    *,
    store: Store,
    largest: bool,
    weighted: bool,
    argmax: bool,
    moment: bool,
) -> Exponentials:
    """One pass over the logits. `column` is each row's target, or -1."""
    rows, columns = logits.x.shape[0], logits.weight.shape[logits.class_axis]
    per_tile = jax.ShapeDtypeStruct((-(-columns // TILE_COLUMNS), rows), jnp.float32)
    stored = None if store == "nothing" else jax.ShapeDtypeStruct((rows, columns), _STORED)
    wanted = True, largest or argmax, weighted, argmax, moment, logits.row_scale is not None
    out_type = Exponentials(stored, *(per_tile if on else None for on in wanted))
    epilogue = functools.partial(_exponentials_epilogue, store)
    _, found = _over_logits(epilogue, logits, column, [shift], name="loss_exponentials", out_type=out_type)
    if argmax:
        tile = found.largest.argmax(axis=0).astype(jnp.int32)
        within = jnp.take_along_axis(found.argmax, tile[None], axis=0)[0]
        found = found._replace(argmax=tile * TILE_COLUMNS + within.astype(jnp.int32))
    return found._replace(
        largest=None if found.largest is None else found.largest.max(axis=0),
        weighted=None if found.weighted is None else found.weighted.sum(axis=0),
        target=None if found.target is None else found.target.sum(axis=0),
    )


def redo_exponentials(
    found: Exponentials, needed: jax.Array, logits: Logits, column: jax.Array, shift: jax.Array, *, store: Store
) -> Exponentials:
    """If `needed`, replaces the exponentials and their sums with those under a new shift."""
    redone, _ = _over_logits(
        functools.partial(_exponentials_epilogue, store),
        logits._replace(class_weights=None),
        column,
        [shift],
        name="loss_exponentials_again",
        overwrite=Exponentials(found.stored, found.tile_sums, None, None, None, found.tile_moments),
        window=Window(rows=jnp.where(needed, logits.x.shape[0], 0)),
        seldom=True,
    )
    return found._replace(stored=redone.stored, tile_sums=redone.tile_sums, tile_moments=redone.tile_moments)


def stored_logits(logits: Logits) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rounded logits before their scale, and for each column tile and token, a shift and the sum under it.

    The sums are those of the rounded values, so that the probabilities made from these add up to 1.
    """
    rows, columns = logits.x.shape[0], logits.weight.shape[logits.class_axis]
    per_tile = jax.ShapeDtypeStruct((-(-columns // TILE_COLUMNS), rows), jnp.float32)

    def epilogue(tile: Tile, strips: Iterator[_Strip], _: list[Any], out: Sequence[Ref]) -> None:
        shift: Any = _LOWEST
        total: Any = 0.0
        for strip in strips:
            rounded = strip.z.astype(out[0].dtype)
            tile.store(out[0], strip.left, rounded)
            z = strip.where_in_vocabulary(logits.transform(rounded.astype(jnp.float32)), -jnp.inf)
            before, shift = shift, jnp.maximum(z.max(axis=1), shift)
            total = total * jnp.exp2((before - shift) * _LOG2_E) + jnp.exp2(_log2_over(z, shift)).sum(axis=1)
        out[1][tile.column_tile, tile.rows], out[2][tile.column_tile, tile.rows] = shift, total

    out_type = jax.ShapeDtypeStruct((rows, columns), logits.x.dtype), per_tile, per_tile
    unscaled, no_target = logits._replace(transform=Transform()), jnp.full_like(logits.x[:, 0], -1, jnp.int32)
    return _over_logits(epilogue, unscaled, no_target, [], name="loss_stored_logits", out_type=out_type)[1]


def logit_gradient(logits: Logits, part: Part, width: int, column: jax.Array, slopes: list[Any]) -> jax.Array:
    """`[tokens, width]` of the logits' gradient, from the fields of `Slopes`. Of FP8 operands, it is E5M2.

    Tiles outside `part` hold anything.
    """

    def epilogue(tile: Tile, strips: Iterator[_Strip], per_row: list[Any], out: Ref) -> None:
        logsumexp, softmax, target, smoothing, tilt = per_row
        for strip in strips:
            exponent, factor = _log2_over(strip.z, logsumexp), across_strip(softmax)
            if tilt is not None:
                factor += across_strip(tilt / _LOG2_E) * jnp.maximum(exponent, LEAST_LOG)
            gradient = factor * jnp.exp2(exponent)
            gradient = jnp.where(strip.is_other, gradient, across_strip(target))
            if smoothing is not None:
                gradient -= across_strip(smoothing) * strip.class_weights
            tile.store(out, strip.left, strip.where_in_vocabulary(strip.times_cap_slope(gradient), 0.0))

    dtype = _STORED if logits.row_scale is None else E5M2
    options: dict[str, Any] = {"out_type": jax.ShapeDtypeStruct((logits.x.shape[0], width), dtype), "stores": dtype}
    window = Window(rows=part.rows, columns=part.columns, column_offset=part.start)
    return _over_logits(epilogue, logits, column, slopes, name="loss_logit_gradient", window=window, **options)[1]


def add_x_gradient(total: jax.Array, gradient: jax.Array, logits: Logits, part: Part) -> jax.Array:
    """Adds `gradient` times its part of the weight to the float32 `total`."""

    def epilogue(tile: Tile, _: Any, total: Ref, __: Any) -> None:
        for left, (values,) in tile.strips():
            tile.store(total, left, values, add=True)

    return matmul(
        epilogue,
        gradient,
        [logits.weight],
        name="loss_x_gradient",
        overwrite=total,
        stores=total.dtype,
        rhs_transposed=logits.class_axis == 1,
        window=Window(rows=part.rows, depth=part.columns, depth_offset=part.start),
    )[0]


def write_weight_gradient(total: jax.Array, gradient: jax.Array, logits: Logits, part: Part) -> jax.Array:
    """Writes the part's classes of the weight's gradient into `total`."""
    classes_first = logits.class_axis == 0

    def epilogue(tile: Tile, start: Ref, total: Ref, _: Any) -> None:
        top, side = (start[0], 0) if classes_first else (0, start[0])
        for left, (values,) in tile.strips():
            tile.store(total, left + side, values, row_offset=top)

    lhs, rhs = (gradient, logits.x) if classes_first else (logits.x, gradient)
    extent = Window(rows=part.columns) if classes_first else Window(columns=part.columns)
    return matmul(
        epilogue,
        lhs,
        [rhs],
        name="loss_weight_gradient",
        inputs=jnp.reshape(part.start, 1).astype(jnp.int32),
        overwrite=total,
        stores=total.dtype,
        lhs_transposed=True,
        window=extent._replace(depth=part.rows),
    )[0]


def _exponentials_epilogue(
    store: Store, tile: Tile, strips: Iterator[_Strip], per_row: list[Any], out: Exponentials
) -> None:
    (shift,) = per_row
    total: Any = 0.0
    weighted: Any = 0.0
    moment: Any = 0.0
    target: Any = 0.0
    largest: Any = None
    argmax: Any = None
    for index, strip in enumerate(strips):
        in_vocabulary = strip.where_in_vocabulary(strip.z, -jnp.inf)
        others = jnp.where(strip.is_other, in_vocabulary, -jnp.inf)
        if out.largest is not None:
            candidates = others if out.argmax is None else in_vocabulary
            best = candidates.max(axis=1)
            if out.argmax is not None:
                columns = (strip_columns() + index * STRIP).astype(jnp.float32)
                first = jnp.where(candidates == across_strip(best), columns, TILE_COLUMNS - 1.0).min(axis=1)
                argmax = first if index == 0 else jnp.where(best > largest, first, argmax)
            largest = best if index == 0 else jnp.maximum(largest, best)
        if out.weighted is not None:
            weighted += (strip.z * strip.class_weights).sum(axis=1)
        if out.target is not None:
            target += jnp.where(strip.is_other, 0.0, strip.z).sum(axis=1)
        exponent = _log2_over(others, shift)
        values = jnp.exp2(exponent)
        total += values.sum(axis=1)
        if out.tile_moments is not None:
            moment += (values * jnp.maximum(exponent, LEAST_LOG)).sum(axis=1)
        if store != "nothing":
            tile.store(out.stored, strip.left, values if store == "exponentials" else strip.times_cap_slope(values))
    for ref, values in zip(out[1:], (total, largest, weighted, argmax, moment / _LOG2_E, target), strict=True):
        if ref is not None:
            ref[tile.column_tile, tile.rows] = values


def _log2_over(z: jax.Array, shift: jax.Array) -> jax.Array:
    return z * _LOG2_E - across_strip(shift * _LOG2_E)


def _over_logits(
    epilogue: Callable[[Tile, Iterator[_Strip], list[Any], Any], None],
    logits: Logits,
    column: jax.Array,
    per_row: list[jax.Array | None],
    *,
    window: Window = Window(),  # noqa: B008
    stores: DTypeLike = _STORED,
    **options: Any,
) -> tuple[Any, Any]:
    """Runs `epilogue(tile, strips of logits, per-row values, what it writes)` over the logits in `window`."""
    transform, in_place = logits.transform, "overwrite" in options
    per_column = jax.tree.map(
        lambda vector: jnp.pad(vector, (0, -vector.size % TILE_COLUMNS)), (logits.bias, logits.class_weights)
    )
    scalars = [
        None if isinstance(window.column_offset, int) else window.column_offset,
        logits.class_columns,
    ]

    def with_logits(tile: Tile, inputs: Any, overwritten: Any, outputs: Any) -> None:
        (bias, class_weights), scalar_refs = inputs
        offset, class_columns = (None if ref is None else ref[0] for ref in scalar_refs)
        target, values, row_scale = tile.per_row

        def strips() -> Iterator[_Strip]:
            for left, (z,) in tile.strips():
                first = left if offset is None else left + offset
                if row_scale is not None:
                    z *= across_strip(row_scale)
                if bias is not None:
                    z += tile.per_column(bias, first)
                cap_slope = None
                if transform.softcap is None:
                    z = transform(z)
                else:
                    ratio = lax.tanh(z * (transform.scale / transform.softcap))
                    z, cap_slope = transform.softcap * ratio, 1 - ratio * ratio
                is_other = strip_columns() != across_strip(target - first)
                in_vocabulary = None if class_columns is None else class_columns - first
                weights = None if class_weights is None else tile.per_column(class_weights, first)
                yield _Strip(left, z, cap_slope, is_other, in_vocabulary, weights)

        epilogue(tile, strips(), values, overwritten if in_place else outputs)

    return matmul(
        with_logits,
        logits.x,
        [logits.weight],
        per_row=(column, per_row, logits.row_scale),
        stores=stores,
        inputs=(per_column, jax.tree.map(lambda s: jnp.reshape(s, 1).astype(jnp.int32), scalars)),
        rhs_transposed=logits.class_axis == 0,
        window=window,
        **options,
    )

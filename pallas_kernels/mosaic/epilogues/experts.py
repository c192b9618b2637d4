"""The experts' products on rows that are sorted into groups. Gate and up come from the gated MLP's own kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import activations
from pallas_kernels.activations import Gating
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.matmul.operands import TILE_COLUMNS, Operands
from pallas_kernels.mosaic.matmul.order import Groups
from pallas_kernels.mosaic.tile import Ref, Tile, across_strip


def sum_of_products(groups: Groups, pairs: Sequence[tuple[jax.Array, jax.Array]], transposed: bool) -> jax.Array:
    """`rows @ kernel`, summed over one or two pairs. Kernels are `[experts, in, out]`, or `transposed`."""
    (rows, kernel), *others = pairs

    def epilogue(tile: Tile, _: Any, __: Any, output: Ref) -> None:
        for left, (product,) in tile.strips():
            tile.store(output, left, product)

    return matmul(
        epilogue,
        rows,
        [kernel],
        name="experts_product",
        extra=next((Operands(rows, [kernel]) for rows, kernel in others), None),
        out_type=jax.ShapeDtypeStruct((len(rows), kernel.shape[1 if transposed else 2]), rows.dtype),
        rhs_transposed=transposed,
        groups=groups,
    )[1]


def sums_over_rows(groups: Groups, left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`left.T @ right` for each group."""

    def epilogue(tile: Tile, _: Any, __: Any, output: Ref) -> None:
        for column, (product,) in tile.strips():
            tile.store(output.at[tile.group], column, product)

    return matmul(
        epilogue,
        left,
        [right],
        name="experts_kernel_gradient",
        out_type=jax.ShapeDtypeStruct((len(groups.sizes), left.shape[1], right.shape[1]), dtype),
        lhs_transposed=True,
        groups=groups,
    )[1]


def inner_gradients(
    activation: Gating,
    groups: Groups,
    dy: jax.Array,
    down_kernel: jax.Array,
    saved: Sequence[jax.Array],
    weight: jax.Array,
    *,
    transposed: bool,
    with_product: bool,
) -> tuple[jax.Array, jax.Array, Any, jax.Array]:
    """dgate and dup, over the saved gate and up; `weight * h`; and the gradient of each row's router weight."""
    count, width = saved[0].shape

    def epilogue(tile: Tile, _: Any, saved: Sequence[Ref], outputs: tuple[Ref | None, Ref]) -> None:
        weighted, sums = outputs
        total: Any = 0.0
        weight = across_strip(tile.per_row)
        for left, (dh, gate, up) in tile.strips():
            gate, up = gate.astype(jnp.float32), up.astype(jnp.float32)
            dgate, dup, h = activations.gated_gradients(activation, gate, up, dh * weight)
            total += (dh * h).sum(axis=1) * jnp.where(left < width, 1.0, 0.0)
            for target, strip in zip((*saved, weighted), (dgate, dup, h * weight), strict=True):
                if target is not None:
                    tile.store(target, left, strip)
        sums[tile.column_tile, tile.rows] = total

    (dgate, dup), (weighted, sums) = matmul(
        epilogue,
        dy,
        [down_kernel],
        name="experts_inner_gradients",
        per_row=weight,
        overwrite=tuple(saved),
        streamed=lambda _, saved: saved,
        out_type=(
            jax.ShapeDtypeStruct((count, width), dy.dtype) if with_product else None,
            jax.ShapeDtypeStruct((-(-width // TILE_COLUMNS), count), jnp.float32),
        ),
        rhs_transposed=not transposed,
        groups=groups,
    )
    return dgate, dup, weighted, sums.sum(axis=0)

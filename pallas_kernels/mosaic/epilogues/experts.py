"""The experts' backward epilogue, on rows that are sorted into groups. The forward one is the gated MLP's own."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import activations
from pallas_kernels.activations import Gating
from pallas_kernels.mosaic.epilogues.linear import Layers, Strips
from pallas_kernels.mosaic.tile import Ref, Tile, across_strip


def inner_gradients(
    activation: Gating, dh: Layers, saved: Sequence[jax.Array], weight: jax.Array, *, with_product: bool
) -> tuple[jax.Array, jax.Array, Any, jax.Array]:
    """dgate and dup, over the saved gate and up; `weight * h`; and the gradient of each row's router weight."""
    count, width = saved[0].shape

    def epilogue(tile: Tile, strips: Strips, saved: Sequence[Ref], outputs: tuple[Ref | None, Ref]) -> None:
        weighted, sums = outputs
        total: Any = 0.0
        weight = across_strip(tile.per_row)
        for left, (dh, gate, up) in strips:
            gate, up = gate.astype(jnp.float32), up.astype(jnp.float32)
            dgate, dup, h = activations.gated_gradients(activation, gate, up, dh * weight)
            total += (dh * h).sum(axis=1) * jnp.where(left < width, 1.0, 0.0)
            for target, strip in zip((*saved, weighted), (dgate, dup, h * weight), strict=True):
                if target is not None:
                    tile.store(target, left, strip)
        sums[tile.column_tile, tile.rows] = total

    (dgate, dup), (weighted, sums) = dh.run(
        epilogue,
        name="experts_inner_gradients",
        per_row=weight,
        overwrite=tuple(saved),
        streamed=lambda _, saved: saved,
        out_type=(
            dh.output if with_product else None,
            jax.ShapeDtypeStruct((-(-width // dh.tile_columns), count), jnp.float32),
        ),
    )
    return dgate, dup, weighted, sums.sum(axis=0)

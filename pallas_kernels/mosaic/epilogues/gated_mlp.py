"""The gated MLP's activation and its derivative, as epilogues of the products that feed them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import activations
from pallas_kernels.activations import Activation
from pallas_kernels.mosaic.matmul import TILE_COLUMNS, Operands, matmul
from pallas_kernels.mosaic.tile import STRIP, Index, Ref, Tile

# Token counts are multiples of this.
TOKEN_MULTIPLE = 8

Kept = Literal["nothing", "gate", "gate and up"]


class GateAndUp(NamedTuple):
    """The two input layers. Their kernels are `[hidden, intermediate]`, or the reverse if `transposed`."""

    kernels: Sequence[jax.Array]
    biases: Sequence[jax.Array | None]
    transposed: bool

    @property
    def width(self) -> int:
        return self.kernels[0].shape[0 if self.transposed else 1]

    def padded_biases(self) -> list[jax.Array | None]:
        padding = (0, -self.width % TILE_COLUMNS)
        return [None if bias is None else jnp.pad(bias.astype(jnp.float32), padding) for bias in self.biases]


def obstacle(dtype: DTypeLike, tokens: int, widths: Sequence[int]) -> str | None:
    """Why these kernels cannot serve an MLP with these feature counts, if they cannot."""
    if jnp.dtype(dtype).itemsize != 2:
        return f"x is {jnp.dtype(dtype)}, not bfloat16 or float16"
    if not tokens or not all(widths):
        return "an array is empty"
    if any(width % STRIP for width in widths):
        return f"the feature counts {tuple(widths)} are not all multiples of {STRIP}"
    return None


def gated_product(
    activation: Activation, x: jax.Array, layers: GateAndUp, *, keep: Kept, extra: Operands | None = None
) -> list[jax.Array]:
    """h, then what `keep` names. A gate that is kept alone is one for `gradients_from_product`."""
    count = {"nothing": 0, "gate": 1, "gate and up": 2}[keep]

    def epilogue(tile: Tile, biases: Any, _: Any, outputs: list[Ref]) -> None:
        for left, products in tile.strips():
            gate, up = _add_biases(tile, left, products, biases)
            if keep == "gate":
                gate = activations.away_from_zero(gate)
            for output, strip in zip(outputs[1:], (gate, up), strict=False):
                tile.store(output, left, strip)
            tile.store(outputs[0], left, activations.activate(activation, gate) * up)

    return matmul(
        epilogue,
        x,
        layers.kernels,
        name="gated_product",
        extra=extra,
        inputs=layers.padded_biases(),
        out_type=[jax.ShapeDtypeStruct((len(x), layers.width), x.dtype)] * (1 + count),
        rhs_transposed=layers.transposed,
    )[1]


def gradients_from_saved(
    activation: Activation,
    dy: jax.Array,
    down_kernel: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    *,
    transposed: bool,
    with_product: bool,
    extra: Operands | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """(dgate, dup, h), the first two in the buffers of `gate` and `up`. dh never leaves the registers.

    `down_kernel` is `[intermediate, out]`, or the reverse if `transposed`.
    """

    def epilogue(tile: Tile, _: Any, saved: tuple[Ref, Ref], h: Ref | None) -> None:
        for left, (dh, gate, up) in tile.strips():
            _store_gradients(activation, tile, left, (gate, up, dh), (*saved, h))

    (dgate, dup), h = matmul(
        epilogue,
        dy,
        [down_kernel],
        name="gated_gradients_from_saved",
        extra=extra,
        overwrite=(gate, up),
        streamed=lambda _, saved: saved,
        out_type=jax.ShapeDtypeStruct(gate.shape, gate.dtype) if with_product else None,
        rhs_transposed=not transposed,
    )
    return dgate, dup, h


def gradients_from_product(
    activation: Activation, dy: jax.Array, down_kernel: jax.Array, gate: jax.Array, h: jax.Array, *, transposed: bool
) -> tuple[jax.Array, jax.Array]:
    """(dgate, dup), in the buffers of `gate` and `h`. Otherwise like `gradients_from_saved`."""

    def epilogue(tile: Tile, _: Any, saved: tuple[Ref, Ref], __: Any) -> None:
        for left, (dh, *streamed) in tile.strips():
            gate, h = (strip.astype(jnp.float32) for strip in streamed)
            for target, strip in zip(saved, activations.gradients_from_product(activation, gate, h, dh), strict=True):
                tile.store(target, left, strip)

    return matmul(
        epilogue,
        dy,
        [down_kernel],
        name="gated_gradients_from_product",
        overwrite=(gate, h),
        streamed=lambda _, saved: saved,
        rhs_transposed=not transposed,
    )[0]


def gradients_from_input(
    activation: Activation, x: jax.Array, layers: GateAndUp, dh: jax.Array, *, with_product: bool
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """(dgate, dup, h), the first in the buffer of `dh`. Gate and up are recomputed, and never leave the registers."""

    def epilogue(tile: Tile, biases: Any, dh_then_dgate: Ref, outputs: tuple[Ref, Ref | None]) -> None:
        for left, (*products, dh) in tile.strips():
            gate, up = _add_biases(tile, left, products, biases)
            _store_gradients(activation, tile, left, (gate, up, dh), (dh_then_dgate, *outputs))

    like_dh = jax.ShapeDtypeStruct(dh.shape, dh.dtype)
    dgate, (dup, h) = matmul(
        epilogue,
        x,
        layers.kernels,
        name="gated_gradients_from_input",
        inputs=layers.padded_biases(),
        overwrite=dh,
        streamed=lambda _, dh: [dh],
        out_type=(like_dh, like_dh if with_product else None),
        rhs_transposed=layers.transposed,
    )
    return dgate, dup, h


def _add_biases(tile: Tile, left: Index, products: Sequence[jax.Array], biases: Sequence[Ref]) -> list[jax.Array]:
    pairs = zip(products, biases, strict=True)
    return [product if bias is None else product + tile.per_column(bias, left) for product, bias in pairs]


def _store_gradients(
    activation: Activation, tile: Tile, left: Index, gate_up_dh: Sequence[jax.Array], targets: Sequence[Ref | None]
) -> None:
    results = activations.gated_gradients(activation, *(strip.astype(jnp.float32) for strip in gate_up_dh))
    for target, strip in zip(targets, results, strict=True):
        if target is not None:
            tile.store(target, left, strip)

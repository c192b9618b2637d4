"""The gated MLP's activation and its derivative, as epilogues of the products that feed them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import activations
from pallas_kernels.activations import Activation, Gating
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.matmul.operands import TILE_COLUMNS, Operands
from pallas_kernels.mosaic.matmul.order import Groups
from pallas_kernels.mosaic.tile import STRIP, Index, Ref, Tile

# Token counts are multiples of this.
TOKEN_MULTIPLE = 8

Kept = Literal["nothing", "gate", "gate and up"]


class GateAndUp(NamedTuple):
    """The two input layers. A kernel is `[hidden, intermediate]`, the reverse if `transposed`, or a stack."""

    kernels: Sequence[jax.Array]
    biases: Sequence[jax.Array | None]
    transposed: bool

    @property
    def width(self) -> int:
        return self.kernels[0].shape[-2 if self.transposed else -1]

    def padded_biases(self) -> list[jax.Array | None]:
        padding = [(0, 0)] * (self.kernels[0].ndim - 2) + [(0, -self.width % TILE_COLUMNS)]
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
    activation: Gating,
    x: jax.Array,
    layers: GateAndUp,
    *,
    keep: Kept,
    extra: Operands | None = None,
    groups: Groups | None = None,
) -> list[jax.Array]:
    """h, then what `keep` names. A gate that is kept alone is an `activations.saved_factor`."""
    count = {"nothing": 0, "gate": 1, "gate and up": 2}[keep]

    def epilogue(tile: Tile, biases: Any, _: Any, outputs: list[Ref]) -> None:
        for left, products in tile.strips():
            gate, up = _add_biases(tile, left, products, biases)
            kept = [activations.saved_factor(gate, up)] if keep == "gate" else [gate, up]
            for output, strip in zip(outputs[1:], kept, strict=False):
                tile.store(output, left, strip)
            tile.store(outputs[0], left, activations.gated(activation, gate, up))

    return matmul(
        epilogue,
        x,
        layers.kernels,
        name="gated_product",
        extra=extra,
        inputs=layers.padded_biases(),
        out_type=[jax.ShapeDtypeStruct((len(x), layers.width), x.dtype)] * (1 + count),
        rhs_transposed=layers.transposed,
        groups=groups,
    )[1]


def gradients_from_saved(
    activation: Activation,
    dy: jax.Array,
    down_kernel: jax.Array,
    gate: jax.Array,
    other: jax.Array,
    *,
    transposed: bool,
    from_product: bool,
    with_product: bool,
    extra: Operands | None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """(dgate, dup, h), the first two in the buffers of `gate` and `other`. dh never leaves the registers.

    `other` is up, or h if `from_product`. `down_kernel` is `[intermediate, out]`, or the reverse if `transposed`.
    """
    formula = partial(activations.gradients_from_product if from_product else activations.gated_gradients, activation)

    def epilogue(tile: Tile, _: Any, saved: tuple[Ref, Ref], h: Ref | None) -> None:
        for left, (dh, *streamed) in tile.strips():
            _store_gradients(formula, tile, left, (*streamed, dh), (*saved, h))

    (dgate, dup), h = matmul(
        epilogue,
        dy,
        [down_kernel],
        name="gated_gradients_from_product" if from_product else "gated_gradients_from_saved",
        extra=extra,
        overwrite=(gate, other),
        streamed=lambda _, saved: saved,
        out_type=jax.ShapeDtypeStruct(gate.shape, gate.dtype) if with_product else None,
        rhs_transposed=not transposed,
    )
    return dgate, dup, h


def gradients_from_input(
    activation: Activation, x: jax.Array, layers: GateAndUp, dh: jax.Array, *, with_product: bool
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """(dgate, dup, h), the first in the buffer of `dh`. Gate and up are recomputed, and never leave the registers."""
    formula = partial(activations.gated_gradients, activation)

    def epilogue(tile: Tile, biases: Any, dh_then_dgate: Ref, outputs: tuple[Ref, Ref | None]) -> None:
        for left, (*products, dh) in tile.strips():
            gate, up = _add_biases(tile, left, products, biases)
            _store_gradients(formula, tile, left, (gate, up, dh), (dh_then_dgate, *outputs))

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


def _store_gradients(formula: Any, tile: Tile, left: Index, strips: Sequence[Any], targets: Sequence[Ref]) -> None:
    for target, strip in zip(targets, formula(*(strip.astype(jnp.float32) for strip in strips)), strict=False):
        if target is not None:
            tile.store(target, left, strip)

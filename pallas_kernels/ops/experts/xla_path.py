"""The experts' products in plain JAX: a loop over the tiles of rows, each of which meets one expert's kernel.

The functions are those of `mosaic/epilogues/experts.py`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import activations
from pallas_kernels.activations import Gating
from pallas_kernels.mosaic.epilogues.gated_mlp import GateAndUp, Kept
from pallas_kernels.mosaic.matmul.order import Groups
from pallas_kernels.mosaic.rows import floor_power_of_two
from pallas_kernels.ops.mlp import products
from pallas_kernels.varying import vary, varying_axes

_LARGEST_TILE = 1024


def tile_rows(pairs: int, experts: int) -> int:
    """Up to half an average group, so that filling each group's last tile adds at most half the work."""
    return min(floor_power_of_two(pairs // (2 * experts)), _LARGEST_TILE)


def gated_product(activation: Gating, x: jax.Array, layers: GateAndUp, *, keep: Kept, groups: Groups) -> list[Any]:
    def one_tile(expert: jax.Array, x: jax.Array) -> list[jax.Array]:
        gate, up = (
            _times(x, kernel[expert], layers.transposed) + (0 if bias is None else bias[expert, None].astype("float32"))
            for kernel, bias in zip(layers.kernels, layers.biases, strict=True)
        )
        results = [activations.gated(activation, gate, up), *([] if keep == "nothing" else [gate, up])]
        return [result.astype(x.dtype) for result in results]

    return _over_tiles(one_tile, groups, x)


def sum_of_products(groups: Groups, pairs: Sequence[tuple[jax.Array, jax.Array]], transposed: bool) -> jax.Array:
    def one_tile(expert: jax.Array, *tiles: jax.Array) -> Any:
        terms = [_times(tile, kernel[expert], transposed) for tile, (_, kernel) in zip(tiles, pairs, strict=True)]
        return sum(terms[1:], terms[0]).astype(tiles[0].dtype)

    return _over_tiles(one_tile, groups, *(rows for rows, _ in pairs))


def sums_over_rows(groups: Groups, left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    def add_tile(sums: jax.Array, tile: Any) -> tuple[jax.Array, None]:
        expert, left, right = tile
        total = sums[expert] + products.kernel_gradient(left, right, "IO", jnp.float32)
        return lax.dynamic_update_index_in_dim(sums, total, expert, 0), None

    zeros = jnp.zeros((len(groups.sizes), left.shape[1], right.shape[1]), jnp.float32)
    tiles = groups.of_tile, _tiled(groups, left), _tiled(groups, right)
    return lax.scan(add_tile, vary(zeros, varying_axes(tiles)), tiles)[0].astype(dtype)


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
    def one_tile(expert: jax.Array, dy: jax.Array, gate: jax.Array, up: jax.Array, weight: jax.Array) -> Any:
        dh, gate, up = _times(dy, down_kernel[expert], not transposed), gate.astype("float32"), up.astype("float32")
        dgate, dup, h = activations.gated_gradients(activation, gate, up, dh * weight[:, None])
        weighted = (h * weight[:, None]).astype(dy.dtype) if with_product else None
        return dgate.astype(dy.dtype), dup.astype(dy.dtype), weighted, (dh * h).sum(axis=1)

    return _over_tiles(one_tile, groups, dy, *saved, weight)


def _times(rows: jax.Array, kernel: jax.Array, transposed: bool) -> jax.Array:
    return lax.dot_general(rows, kernel, (((1,), (int(transposed),)), ((), ())), preferred_element_type=jnp.float32)


def _tiled(groups: Groups, rows: jax.Array) -> jax.Array:
    return rows.reshape(len(groups.of_tile), len(rows) // len(groups.of_tile), *rows.shape[1:])


def _over_tiles(fn: Any, groups: Groups, *rows: jax.Array) -> Any:
    """All tiles, since a loop of traced length would make the host wait at each step."""
    results = lax.map(lambda tiles: fn(*tiles), (groups.of_tile, *(_tiled(groups, array) for array in rows)))
    return jax.tree.map(lambda result: lax.collapse(result, 0, 2), results)

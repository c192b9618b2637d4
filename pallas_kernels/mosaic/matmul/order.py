"""Which tiles of the product are computed, and in what order."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.tile import GROUP_ROWS, Index

TILE_ROWS = 4 * GROUP_ROWS  # of one cluster: two blocks of two warpgroups
_BAND = 8  # tile rows that are walked together, so that their part of the left operand stays in L2


class Window(NamedTuple):
    """The part of the product to compute. Values may be traced; None means all of it.

    Counts are rounded up to whole tiles, and `depth` to at least one step. Offsets, which are multiples of 64, move
    only the right operand: the tile's columns still count from zero.
    """

    rows: Index | None = None
    columns: Index | None = None
    depth: Index | None = None
    column_offset: Index = 0
    depth_offset: Index = 0


class TileOrder:
    """Deals a window's tiles out to the clusters in turn, snaking through one band of rows after another."""

    def __init__(self, window: Window, tile_columns: int) -> None:
        rows, columns = window.rows, window.columns
        assert rows is not None
        assert columns is not None
        self.grid: tuple[Index, Index] = pl.cdiv(rows, TILE_ROWS), pl.cdiv(columns, tile_columns)

    def for_each_tile(self, visit: Callable[[Index, Index, Index], Index]) -> Index:
        """Calls `visit(first row, column tile, ring position) -> next position` on this block's tiles."""
        cluster, clusters = lax.axis_index("cluster"), lax.axis_size("cluster")

        def one_tile(turn: Index, position: Index) -> Index:
            row_tile, column_tile = plgpu.planar_snake(cluster + turn * clusters, self.grid, 0, _BAND)
            return visit(row_tile * TILE_ROWS + lax.axis_index("pair") * (TILE_ROWS // 2), column_tile, position)

        return lax.fori_loop(0, pl.cdiv(self.grid[0] * self.grid[1] - cluster, clusters), one_tile, jnp.int32(0))

"""Which tiles of the result are computed, and in what order."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.scheduler import PAIR
from pallas_kernels.mosaic.tile import GROUP_ROWS, Index

TILE_ROWS = 4 * GROUP_ROWS  # of one cluster: two blocks of two warpgroups
_BAND = 8  # tile rows that are walked together, so that their part of the left operand stays in L2


class Window(NamedTuple):
    """The part of the result to compute. Values may be traced; None means all of it.

    Counts are rounded up to whole tiles, and `depth` to at least one step. Offsets, which are multiples of 64, move
    only the right operand: the tile's columns still count from zero.
    """

    rows: Index | None = None
    columns: Index | None = None
    depth: Index | None = None
    column_offset: Index = 0
    depth_offset: Index = 0


class Groups(NamedTuple):
    """Runs of rows that each start a new tile, and are followed by zeros to its end. As arrays, or as references."""

    starts: Any  # [groups + 1]; the last is where they all end. `RowGroups` takes None if they fill all rows
    sizes: Any  # [groups]
    of_tile: Any  # [tiles]


class Place(NamedTuple):
    """One block's part of a tile."""

    top: Index
    column_tile: Index
    group: Index | None = None
    depth: tuple[Index, Index] | None = None  # the start and the length of its own part of the depth


class TileShape(NamedTuple):
    rows: int
    columns: int
    paired: bool  # two blocks each take half the rows


class TileOrder:
    """Numbers a window's tiles, snaking through one band of rows after another."""

    def __init__(self, window: Window, shape: TileShape) -> None:
        rows, columns = window.rows, window.columns
        assert rows is not None
        assert columns is not None
        self._shape = shape
        self.grid: tuple[Index, Index] = pl.cdiv(rows, shape.rows), pl.cdiv(columns, shape.columns)
        self.count = self.grid[0] * self.grid[1]

    def place(self, index: Index) -> Place:
        row_tile, column_tile = plgpu.planar_snake(index, self.grid, 0, _BAND)
        top = row_tile * self._shape.rows
        return Place(top + lax.axis_index(PAIR) * (self._shape.rows // 2) if self._shape.paired else top, column_tile)


class RowGroups(TileOrder):
    """Each group of rows meets its own right operand. Rows after the last group are not computed."""

    def __init__(self, window: Window, shape: TileShape, groups: Groups) -> None:
        rows = window.rows if groups.starts is None else groups.starts[groups.sizes.shape[0]]
        super().__init__(window._replace(rows=rows), shape)
        self._of_tile = groups.of_tile

    def place(self, index: Index) -> Place:
        place = super().place(index)
        return place._replace(group=self._of_tile[lax.div(place.top, self._shape.rows)])


class DepthGroups(TileOrder):
    """A whole matmul for each group, which is a part of the depth."""

    def __init__(self, window: Window, shape: TileShape, groups: Groups) -> None:
        super().__init__(window, shape)
        self._groups, self._per_group = groups, self.count
        self._end: Index = window.depth
        self.count *= groups.sizes.shape[0]

    def place(self, index: Index) -> Place:
        group = lax.div(index, self._per_group)
        size = self._groups.sizes[group]
        # Every tile takes a step. An empty group takes it past the end, where copies read zeros.
        depth = jnp.where(size > 0, self._groups.starts[group], self._end), size
        return super().place(lax.rem(index, self._per_group))._replace(group=group, depth=depth)

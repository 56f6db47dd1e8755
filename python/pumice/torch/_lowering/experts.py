"""Grouped matmuls, of which mixtures of experts are made. The groups' sizes stay data, so no routing compiles anything.

`ends` says where each group ends, along the one axis of a matrix that is ragged. What lies beyond the last counts as
zeros.
"""

from __future__ import annotations

from pumice import _graph
from pumice._errors import ModelError, UnsupportedError
from pumice._graph import Builder, Value
from pumice._native import DType
from pumice.torch._builder import Size
from pumice.torch._lowering.table import Site, lowers

# Up to this height, a tile holds twice a group's fair share of the rows.
_SHORT_TILE_ROWS = 32
# Beyond it, a fair share fills this many tiles, so that the rows that each group's last tile has left over cost little.
_TILES_PER_SHARE = 4


def _ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


class _Tiles:
    """Rows in tiles of one height, each within one group."""

    def __init__(self, count: Size, ends: Value, height: Size) -> None:
        groups, numbers = ends.shape[0], ends.builder.iota(count).reshape([count, 1])
        group = (ends <= numbers).to(DType.i32).sum([1])
        self.is_in_group = group < groups
        self.count = _graph.least(count, (count + groups * (height - 1)) // height)
        self.groups, self.rows, self.places = _graph.sort_into_tiles(
            group.minimum(groups - 1), groups, self.count, height
        )

    def of(self, x: Value) -> Value:
        """[tiles, height, size], with copies of the first row where some are left over."""
        return _graph.clamped_gather(x, self.rows, 0)

    def is_real(self) -> Value:
        """[tiles, height, 1]"""
        places = self.rows.builder.iota(self.rows.count).reshape([*self.rows.shape, 1])
        return self.of(self.places).equals(places) & self.of(self.is_in_group)


def _rows_by_own_matrix(x: Value, matrices: Value, ends: Value) -> Value:
    """[rows, K] and [groups, K, N] -> [rows, N]"""
    count, groups = x.shape[0], int(ends.shape[0])
    short = _graph.least(_ceil_div(2 * count, groups), _SHORT_TILE_ROWS)
    tall = count // (groups * _TILES_PER_SHARE * _SHORT_TILE_ROWS) * _SHORT_TILE_ROWS
    tiles = _Tiles(count, ends, _graph.greatest(short, tall))
    products = _graph.expert_matmul(tiles.of(x), matrices.move(1, 2), tiles.groups)
    rows = products.replace_axes(0, 2, [tiles.rows.count])
    return tiles.is_in_group.select(_graph.clamped_gather(rows, tiles.places.flat(), 0), 0)


def _outer_products_by_group(a: Value, b: Value, ends: Value) -> Value:
    """[rows, M] and [rows, N] -> [groups, M, N], as for the gradient of the experts' weights.

    The products of all tiles at once would take twice the result's memory, so a loop adds each to its group's sum.
    """
    count, groups, builder = a.shape[0], int(ends.shape[0]), a.builder
    tiles = _Tiles(count, ends, _ceil_div(count, groups))
    needed = (tiles.groups < groups).to(DType.i32).sum([0]).reshape([])

    def add_tile(inner: Builder, values: list[Value]) -> list[Value]:
        _, tile, total, sums, left, right, owners, limit = values
        group = _graph.clamped_gather(owners, tile, 0)
        continues = (tile > 0) & _graph.clamped_gather(owners, (tile - 1).maximum(0), 0).equals(group)
        product = _graph.clamped_gather(left, tile, 0).move(0, 1) @ _graph.clamped_gather(right, tile, 0)
        total = product.widen() + continues.select(total, 0)
        return [tile + 1 < limit, tile + 1, total, _graph.scatter(sums, group, total.to(sums.dtype).along(1, 3), 0)]

    shape = [a.shape[1], b.shape[1]]
    sums = builder.full(shape, 0, _graph.arithmetic_type(a.dtype)), builder.full([groups, *shape], 0, a.dtype)
    fixed = [*(tiles.is_real().select(tiles.of(x), 0) for x in (a, b)), tiles.groups, needed]
    return _graph.repeat_while([needed > 0, builder.value(0, DType.i32), *sums], fixed, add_tile)[-1]


@lowers("_grouped_mm")
def grouped_matmul(site: Site, a: Value, b: Value, ends: Value | None, bias: Value | None, _: object) -> Value:
    if bias is not None or a.dtype is not b.dtype or site.dtype is not a.dtype:
        raise UnsupportedError("a grouped matmul has one type, and no bias")
    if (ends is None) != (a.rank == b.rank == 3) or (ends is not None and ends.dtype is not DType.i32):
        raise ModelError("a grouped matmul takes offsets, of i32, just if one of its factors is a matrix")
    if ends is None:
        return a @ b
    if a.count == 0 or b.count == 0:
        shape = [ends.shape[0]] * (a.rank == b.rank) + [a.shape[-2], b.shape[-1]]
        return site.builder.full(shape, 0, site.dtype)
    if b.rank == 3:
        return _rows_by_own_matrix(a, b, ends)
    if a.rank == 3:
        return _rows_by_own_matrix(b.move(0, 1), a.move(1, 2), ends).move(0, 1)
    return _outer_products_by_group(a.move(0, 1), b, ends)

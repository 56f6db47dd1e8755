"""Counting elements by the bins that they fall in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pumice import _graph
from pumice._graph import Combine, Value
from pumice._native import DType
from pumice.torch._lowering.indexing import searchsorted
from pumice.torch._lowering.table import Site, Trait, lowers

# Up to here each bin looks at every element, in one kernel. Beyond, the elements are sorted.
_FEW_BINS = 256


def _tally(places: Value, terms: Value, bins: int) -> Value:
    """The sum of the terms at each place below `bins`. Both are vectors."""
    if bins <= _FEW_BINS:
        return places.builder.iota(bins).along(0, 2).equals(places).select(terms, 0).sum([1]).flat()
    zeros = places.builder.full([bins], 0, terms.dtype)
    is_inside = (places >= 0) & (places < bins)
    return _graph.scatter_along(zeros, is_inside.select(places, 0), is_inside.select(terms, 0), 0, Combine.add)


def _widened(low: Value, high: Value, margin: float) -> tuple[Value, Value]:
    return low.equals(high).select(low - margin, low), low.equals(high).select(high + margin, high)


def _columns(x: Value) -> list[Value]:
    return [x.widen().narrow(-1, axis, 1).flat() for axis in range(x.shape[-1])]


@lowers("histc", Trait.PLAIN_NUMBERS)
def histc(site: Site, x: Value, bins: int, least: float, greatest: float) -> Value:
    """Integers are counted too, as on CUDA. A range from the data that is not finite gives counts of NaN."""
    x = (x.widen() if x.is_float else x.to(DType.i64)).flat()
    if x.count == 0:
        return site.builder.full([bins], 0, site.dtype)
    low, high = x.like(least), x.like(greatest)
    if least == greatest:
        low, high = _widened(x.reduce(Combine.min, [0]), x.reduce(Combine.max, [0]), 1)
    scaled, span = (x - low) * bins, high - low
    place = (scaled / span).to(DType.i32)
    if x.is_float:  # a GPU's quotient may fall just short of a whole number
        place = place + (x.like(place + 1) * span <= scaled).to(DType.i32)
    counts = _tally(place.minimum(bins - 1), ((x >= low) & (x <= high)).to(DType.i32), bins)
    return (span < math.inf).select(x.like(counts), math.nan) if x.is_float else counts


@lowers("_histogramdd_from_bin_tensors")
def joint_histogram(site: Site, x: Value, edges: Sequence[Value], weights: Value | None, as_density: bool) -> Value:
    """The last axis of `x` has a coordinate for each list of edges."""
    shape = [int(it.count) - 1 for it in edges]
    places, is_inside, volumes = site.builder.value(0, DType.i32), site.builder.value(True, DType.bool), site.wide(1)
    for axis, (column, bounds, bins) in enumerate(zip(_columns(x), map(Value.widen, edges), shape, strict=True)):
        is_inside = is_inside & (column >= bounds.narrow(0, 0, 1)) & (column <= bounds.narrow(0, bins, 1))
        places = places * bins + (searchsorted(site, bounds, column, True, True, None, None) - 1).minimum(bins - 1)
        volumes = volumes * (bounds.narrow(0, 1, bins) - bounds.narrow(0, 0, bins)).along(axis, len(shape))
    terms = is_inside.to(DType.i32) if weights is None else is_inside.select(weights.widen().flat(), 0)
    totals = site.wide(_tally(places, terms, math.prod(shape)))
    return (totals / totals.sum([0])).reshape(shape) / volumes if as_density else totals.reshape(shape)


@lowers("_histogramdd_bin_edges")
def even_edges(site: Site, x: Value, counts: Sequence[int], bounds: Sequence[float] | None, *_: Any) -> list[Value]:
    edges = []
    for axis, (column, bins) in enumerate(zip(_columns(x), counts, strict=True)):
        low, high = map(column.like, bounds[2 * axis : 2 * axis + 2] if bounds else (0, 1))
        if not bounds and column.count != 0:
            low, high = column.reduce(Combine.min, [0]), column.reduce(Combine.max, [0])
        low, high = _widened(low, high, 0.5)
        index, step = column.like(site.builder.iota(bins + 1)), (high - low) / bins
        # Each half is measured from its own end, so that both ends are exact.
        edges.append((index < (bins + 1) // 2).select(low + step * index, high - step * (bins - index)))
    return edges


@lowers("_histogramdd_from_bin_cts")
def even_joint_histogram(
    site: Site, x: Value, counts: Sequence[int], bounds: Sequence[float] | None, *rest: Any
) -> Value:
    return joint_histogram(site, x, even_edges(site, x, counts, bounds), *rest)


@lowers("histogram.bins_tensor")
def histogram(site: Site, x: Value, edges: Value, *rest: Any) -> tuple[Value, Value]:
    return joint_histogram(site, x.reshape([x.count, 1]), [edges], *rest), edges


@lowers("histogram.bin_ct")
def even_histogram(site: Site, x: Value, bins: int, bounds: Sequence[float] | None, *rest: Any) -> tuple[Value, Value]:
    return histogram(site, x, even_edges(site, x.reshape([x.count, 1]), [bins], bounds)[0], *rest)

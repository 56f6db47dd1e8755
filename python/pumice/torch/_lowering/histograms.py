"""Counting elements by the bins that they fall in."""

from __future__ import annotations

import math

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


@lowers("histc", Trait.PLAIN_NUMBERS)
def histc(site: Site, x: Value, bins: int, least: float, greatest: float) -> Value:
    """Integers are counted too, as on CUDA. If the data decides the range and that is not finite, the counts are NaN."""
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


@lowers("histogram.bins_tensor")
def histogram(site: Site, x: Value, edges: Value, weights: Value | None, as_density: bool) -> tuple[Value, Value]:
    x, edges, bins = x.widen().flat(), edges.widen(), int(edges.count) - 1
    is_inside = (x >= edges.narrow(0, 0, 1)) & (x <= edges.narrow(0, bins, 1))
    places = (searchsorted(site, edges, x, True, True, None, None) - 1).minimum(bins - 1)
    terms = is_inside.to(DType.i32) if weights is None else is_inside.select(weights.widen().flat(), 0)
    totals = x.like(_tally(places, terms, bins))
    if as_density:
        totals = totals / totals.sum([0]) / (edges.narrow(0, 1, bins) - edges.narrow(0, 0, bins))
    return totals, edges


@lowers("histogram.bin_ct")
def even_histogram(
    site: Site, x: Value, bins: int, bounds: list[float] | None, weights: Value | None, as_density: bool
) -> tuple[Value, Value]:
    x = x.widen().flat()
    low, high = map(x.like, bounds or (0, 1))
    if not bounds and x.count != 0:
        low, high = x.reduce(Combine.min, [0]), x.reduce(Combine.max, [0])
    low, high = _widened(low, high, 0.5)
    index, step = x.like(site.builder.iota(bins + 1)), (high - low) / bins
    edges = (index < (bins + 1) // 2).select(low + step * index, high - step * (bins - index))  # so both ends are exact
    return histogram(site, x, edges, weights, as_density)

"""torchvision's operators on boxes."""

from __future__ import annotations

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import RegionBins, Value
from pumice._native import DType
from pumice.torch._builder import Size, read_size
from pumice.torch._lowering.table import Site, Trait, lowers_foreign


def _boxes_and_images(regions: Value, images: Size) -> tuple[Value, Value]:
    """Each row starts with its image's index. One that is out of range becomes just too large, which fails the run."""
    index = regions.widen().narrow(1, 0, 1).flat()
    return regions.narrow(1, 1, 4), ((index > -1) & (index < images)).select(index, images)


@lowers_foreign("torchvision::roi_align", Trait.CHECKS_INDICES)
def roi_align(
    site: Site, x: Value, regions: Value, scale: float, rows: Size, columns: Size, samples: int, aligned: bool
) -> Value:
    if regions.shape[0] == 0:
        return site.builder.full([0, x.shape[1], rows, columns], 0, site.dtype)
    bins = RegionBins(rows, columns, scale, samples, aligned)
    return _graph.align_regions(x, *_boxes_and_images(regions, x.shape[0]), bins)


@lowers_foreign("torchvision::_roi_align_backward")
def roi_align_backward(
    site: Site,
    gradient: Value,
    regions: Value,
    scale: float,
    rows: Size,
    columns: Size,
    images: Size,
    channels: Size,
    height: Size,
    width: Size,
    samples: int,
    aligned: bool,
) -> Value:
    shape, bins = [images, channels, height, width], RegionBins(rows, columns, scale, samples, aligned)
    return _graph.align_regions_gradient(gradient, shape, *_boxes_and_images(regions, images), bins)


def padded_nms(site: Site, boxes: Value, scores: Value, overlap: float) -> tuple[Value, Value]:
    """How many boxes are kept, and their positions followed by -1."""
    if boxes.widen().dtype is not DType.f32 or scores.widen().dtype is not DType.f32:
        raise UnsupportedError("boxes are compared in f32")
    if scores.count == 0:
        return site.builder.value(0, DType.i32), site.builder.iota(0)
    kept = _graph.suppress(boxes.widen(), scores.widen(), overlap)
    return (kept >= 0).to(DType.i32).sum([0]).reshape([]), kept


@lowers_foreign("torchvision::nms")
def nms(site: Site, boxes: Value, scores: Value, overlap: float) -> Value:
    count, kept = padded_nms(site, boxes, scores, overlap)
    return kept.narrow(0, 0, read_size(count))

// RoIAlign (He et al., 2017): cuts boxes of images into bins, and combines bilinear samples from each bin.
#pragma once

#include <array>

#include "graph/operators.hpp"

namespace pumice {

struct RegionBins {
  std::array<Size, 2> counts;    ///< Down and across.
  double scale = 1;              ///< From a box's coordinates to the image's.
  int64_t samples = 0;           ///< Along each side of a bin. Unless positive, about one for each pixel.
  bool has_half_pixels = false;  ///< Pixel `i` lies at `i + 0.5`. Without this, a box is also at least a pixel long.
};

/// Of x [n, c, h, w], boxes [k, 4] as left, top, right and bottom, and each box's index into n. The result is
/// [k, c, counts...]. kAdd takes the mean of a bin's samples, and kMax the greatest of their weighted taps.
Value align_regions(Value x, Value boxes, Value images, const RegionBins& bins, ScalarOp combine);
/// The gradient of the mean with respect to an `x` of this shape. It is widened.
Value align_regions_gradient(Value gradient, const Shape& shape, Value boxes, Value images, const RegionBins& bins);

}  // namespace pumice

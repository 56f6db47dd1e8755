// Where a sliding window is at each of its positions.
#pragma once

#include <array>

#include "cpu/routine.hpp"

namespace pumice::cpu {

/// One spatial axis of an input, and the window's movement along it.
struct SpatialAxis {
  int64_t extent = 1;
  int64_t element_stride = 0;
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t positions = 1;

  /// It is outside [0, extent) in the padding.
  int64_t input_index(int64_t position, int64_t tap) const { return position * stride - pad_before + tap * dilation; }
  /// Those of `count` input indices, `step` apart from `first` on, that are not in the padding.
  Range inside(int64_t first, int64_t step, int64_t count) const;
  Range taps_inside(int64_t position) const { return inside(input_index(position, 0), dilation, size); }
  /// The positions at which no tap is in the padding.
  Range interior() const;
};

/// The input of a convolution or pooling, with three spatial axes, of which the first may be trivial.
struct Geometry {
  View input;
  std::array<SpatialAxis, 3> axes;

  Geometry(const plan::Anchor& anchor, Specializer& specializer);

  const AxisMap& images() const { return input.axes.front(); }
  const AxisMap& channels() const { return input.axes.back(); }
  int64_t taps() const { return axes[0].size * axes[1].size * axes[2].size; }

  /// A line is all the positions along the last axis.
  struct Line {
    int64_t image_offset = 0;
    std::array<int64_t, 2> position = {};
  };
  int64_t lines() const { return images().extent() * axes[0].positions * axes[1].positions; }
  Line line(int64_t index) const {
    const int64_t plane = index / axes[1].positions;
    return {images().offset(plane / axes[0].positions), {plane % axes[0].positions, index % axes[1].positions}};
  }
};

/// A filter's axes but the last, as one.
AxisMap filter_k_axis(const View& filter);

}  // namespace pumice::cpu

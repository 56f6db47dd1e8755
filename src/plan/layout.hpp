// Layouts: where each element of a view lies in a flat tensor. Every chain of views folds into one.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/primitives.hpp"

namespace pumice::plan {

/// One digit of an index: it counts to `extent`, and each count moves `stride` elements.
struct Digit {
  Size extent;
  Size stride;
  bool operator==(const Digit&) const = default;
};

/// The digits of one axis's index, most significant first. Most axes have one; an axis that a reshape merged from
/// strided ones has several. Digits of extent 1 are left out, and neighbours that could be one digit are.
using AxisLayout = std::vector<Digit>;

/// An element lies at `offset` plus, over all digits of all its indices, the digit times its stride.
struct Layout {
  Size offset;
  std::vector<AxisLayout> axes;

  static Layout dense(const Shape& shape);
  static Layout strided(const Shape& shape, const Shape& strides, Size offset = 0);

  Size extent(size_t axis) const;
  Shape shape() const;
  /// Whether the axis has at most one digit, so that `stride` describes it.
  bool is_strided(size_t axis) const { return axes[axis].size() <= 1; }
  /// The stride of the axis's last digit, or 0 for an axis of size 1.
  Size stride(size_t axis) const { return axes[axis].empty() ? 0 : axes[axis].back().stride; }
  /// Whether moving along the axis stays on the same element.
  bool is_uniform(size_t axis) const;

  Layout transposed(const Axes& permutation) const { return {offset, permuted(axes, permutation)}; }
  /// A scalar broadcasts to any rank.
  Layout broadcast(const Shape& shape) const;
  /// Merges runs of axes. Axis `i` of the result ends before axis `ends[i]` of this one.
  Layout merged(std::span<const size_t> ends) const;

  // These give nothing where the result is not a layout, because a cut would fall inside a digit.

  std::optional<Layout> reshaped(const Shape& shape) const { return at(dense(shape)); }
  std::optional<Layout> sliced(std::span<const op::Slice::Range> ranges) const;
  std::optional<Layout> viewed(const Primitive& view) const;

  /// Composition. `placement` maps some space to row-major positions in this layout's shape, by reshaping,
  /// transposing and broadcasting only. The result maps that space to where this layout has those elements.
  std::optional<Layout> at(const Layout& placement) const;

  bool operator==(const Layout&) const = default;
};

std::string format_as(const Layout& layout);

}  // namespace pumice::plan

// The axes that a reshape splits its operand into, and then merges.
#pragma once

#include <optional>
#include <vector>

#include "graph/primitives.hpp"

namespace pumice::passes {

/// For [6, 4] and [2, 12], the shape is [2, 3, 4]. An axis of size 1 has no parts.
struct CommonAxes {
  Shape shape;
  std::vector<Axes> of_first;  ///< The parts of each axis.
  std::vector<Axes> of_second;

  // For a first shape that a transpose by `permutation` has made:

  /// The parts in the order that they had before it.
  Axes order_before(const Axes& permutation) const;
  /// Whether all that the second shape merges was side by side and in order then.
  bool lie_together(const Axes& permutation) const;
};

/// Gives nothing if one shape cuts across an axis of the other, as [6, 4] and [4, 6] do, or if they are empty.
std::optional<CommonAxes> common_axes(Shape first, Shape second);

}  // namespace pumice::passes

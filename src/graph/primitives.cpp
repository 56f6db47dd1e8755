// The primitives: every kind of node, with its attributes.
#include "graph/primitives.hpp"

#include <fmt/format.h>

#include "base/visit.hpp"

namespace pumice {

std::string format_as(const TensorType& type) { return fmt::format("{}{}", type.dtype, to_string(type.shape)); }

std::string_view name_of(const Primitive& primitive) {
  return match(
      primitive, [](const op::Elementwise& elementwise) { return info(elementwise.op).name; },
      []<typename Kind>(const Kind&) { return Kind::kName; });
}

bool is_view(const Primitive& primitive) {
  return std::holds_alternative<op::Reshape>(primitive) || std::holds_alternative<op::Transpose>(primitive) ||
         std::holds_alternative<op::Broadcast>(primitive) || std::holds_alternative<op::Slice>(primitive);
}

Axes inverse(const Axes& permutation) {
  Axes result(permutation.size());
  for (size_t i = 0; i < permutation.size(); ++i) result[permutation[i]] = static_cast<int>(i);
  return result;
}

Axes axis_range(int first, int end) {
  Axes axes;
  for (int axis = first; axis < end; ++axis) axes.push_back(axis);
  return axes;
}

}  // namespace pumice

// Layouts: where each element of a view lies in a flat tensor.
#include "plan/layout.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "base/visit.hpp"

namespace pumice::plan {
namespace {

// Adds a less significant digit, keeping the axis in normal form.
void append(AxisLayout& axis, const Digit& digit) {
  if (digit.extent == 1) return;
  if (!axis.empty() && axis.back().stride == digit.extent * digit.stride) {
    axis.back() = {axis.back().extent * digit.extent, digit.stride};
  } else {
    axis.push_back(digit);
  }
}

// The digits that `wanted`, a digit of the row-major position, stands for among `digits`.
std::optional<AxisLayout> locate(const AxisLayout& digits, const Digit& wanted) {
  if (wanted.stride == 0) return AxisLayout{wanted};
  AxisLayout found;
  Size skip = wanted.stride;
  Size needed = wanted.extent;
  for (auto digit = digits.rbegin(); digit != digits.rend() && needed != 1; ++digit) {
    if (const auto beyond = exact_div(skip, digit->extent)) {
      skip = *beyond;
      continue;
    }
    const std::optional<Size> available = exact_div(digit->extent, skip);
    if (!available) return std::nullopt;
    const Size taken = exact_div(*available, needed) ? needed : *available;
    const std::optional<Size> rest = exact_div(needed, taken);
    if (!rest) return std::nullopt;
    found.insert(found.begin(), {taken, digit->stride * skip});
    needed = *rest;
    skip = 1;
  }
  return needed == 1 ? std::optional(found) : std::nullopt;
}

}  // namespace

Layout Layout::dense(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strided(shape, strides);
}

Layout Layout::strided(const Shape& shape, const Shape& strides, Size offset) {
  Layout layout{std::move(offset), std::vector<AxisLayout>(shape.size())};
  for (size_t axis = 0; axis < shape.size(); ++axis) append(layout.axes[axis], {shape[axis], strides[axis]});
  return layout;
}

Size Layout::extent(size_t axis) const {
  Size product = 1;
  for (const Digit& digit : axes[axis]) product = product * digit.extent;
  return product;
}

Shape Layout::shape() const {
  Shape sizes(axes.size());
  for (size_t axis = 0; axis < axes.size(); ++axis) sizes[axis] = extent(axis);
  return sizes;
}

bool Layout::is_uniform(size_t axis) const {
  return std::ranges::all_of(axes[axis], [](const Digit& digit) { return digit.stride == 0; });
}

Layout Layout::broadcast(const Shape& shape) const {
  Layout result = *this;
  result.axes.resize(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (result.axes[axis].empty()) append(result.axes[axis], {shape[axis], 0});
  }
  return result;
}

Layout Layout::merged(std::span<const size_t> ends) const {
  Layout result{offset, {}};
  size_t axis = 0;
  for (const size_t end : ends) {
    AxisLayout& merged_axis = result.axes.emplace_back();
    for (; axis < end; ++axis) {
      for (const Digit& digit : axes[axis]) append(merged_axis, digit);
    }
  }
  return result;
}

std::optional<Layout> Layout::sliced(std::span<const op::Slice::Range> ranges) const {
  Layout result = *this;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const auto& [start, count, step] = ranges[axis];
    if (start == 0 && step == 1 && count == extent(axis)) continue;
    if (!is_strided(axis)) return std::nullopt;
    result.offset = result.offset + start * stride(axis);
    result.axes[axis].clear();
    if (count != 1) append(result.axes[axis], {count, stride(axis) * step});
  }
  return result;
}

std::optional<Layout> Layout::viewed(const Primitive& view) const {
  using Result = std::optional<Layout>;
  return match(
      view,  //
      [&](const op::Reshape& reshape) -> Result { return reshaped(reshape.shape); },
      [&](const op::Transpose& transpose) -> Result { return transposed(transpose.permutation); },
      [&](const op::Broadcast& target) -> Result { return broadcast(target.shape); },
      [&](const op::Slice& slice) -> Result { return sliced(slice.ranges); },
      [](const auto&) -> Result { internal_error("a primitive that is not a view is used as one"); });
}

std::optional<Layout> Layout::at(const Layout& placement) const {
  AxisLayout digits;
  for (const AxisLayout& axis : axes) {
    for (const Digit& digit : axis) append(digits, digit);
  }
  if (std::ranges::count(digits, Size(0), &Digit::extent) > 0) return Layout{}.broadcast(placement.shape());
  Layout result{offset, std::vector<AxisLayout>(placement.axes.size())};
  for (size_t axis = 0; axis < placement.axes.size(); ++axis) {
    for (const Digit& wanted : placement.axes[axis]) {
      // One digit needs no proof that sizes divide it, which matters where only a guard makes them.
      if (digits.size() <= 1) {
        append(result.axes[axis], {wanted.extent, digits.empty() ? 0 : wanted.stride * digits[0].stride});
        continue;
      }
      const std::optional<AxisLayout> found = locate(digits, wanted);
      if (!found) return std::nullopt;
      for (const Digit& digit : *found) append(result.axes[axis], digit);
    }
  }
  return result;
}

std::string format_as(const Layout& layout) {
  std::string text;
  for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
    if (axis > 0) text += ", ";
    if (layout.axes[axis].empty()) text += "1";
    for (const Digit& digit : layout.axes[axis]) {
      text += fmt::format("{}{}:{}", &digit == layout.axes[axis].data() ? "" : " ", digit.extent, digit.stride);
    }
  }
  return layout.offset == 0 ? fmt::format("[{}]", text) : fmt::format("[{}]+{}", text, layout.offset);
}

}  // namespace pumice::plan

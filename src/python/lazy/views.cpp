// The device's kernels for the views that all others are made of.
#include "python/lazy/views.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/lazy/tape.hpp"

namespace pumice::python::lazy {
namespace {

using Integers = std::vector<int64_t>;

Integers row_major_strides(std::span<const int64_t> shape) {
  Integers strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

// A view is an inference tensor if its base is one, but what `reinterpret` makes is one if the mode is on.
bool can_reinterpret(const Viewer& viewer, nb::handle tensor, const TensorView& base) {
  return base.place == TensorView::Place::kDevice && element_count(base.shape) > 0 &&
         viewer.is_inference(tensor).is(viewer.is_inference_mode());
}

}  // namespace

nb::object Viewer::as_strided(nb::handle tensor, nb::handle shape, nb::handle strides,
                              std::optional<int64_t> offset) const {
  const TensorView base = view_of(tensor);
  Integers sizes;
  Integers steps;
  if (!nb::try_cast(shape, sizes) || !nb::try_cast(strides, steps) || sizes.size() != steps.size() ||
      !can_reinterpret(*this, tensor, base))
    return nb::none();
  const Location location = locate(tensor, base);
  const int64_t own_offset = location.offset / base.type->bytes();
  const int64_t start = offset.value_or(own_offset);
  auto last = static_cast<double>(start);  // which cannot overflow, and is exact for any storage
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] < 1 || steps[axis] < 0) return nb::none();
    last += static_cast<double>(sizes[axis] - 1) * static_cast<double>(steps[axis]);
  }
  const int64_t capacity = location.cell->bytes / base.type->bytes();
  if (start < 0 || last >= static_cast<double>(capacity)) return nb::none();
  return reinterpret(tensor, shape, strides, start - own_offset);
}

nb::object Viewer::view(nb::handle tensor, nb::handle shape) const {
  const TensorView base = view_of(tensor);
  Integers sizes;
  if (!nb::try_cast(shape, sizes) || !can_reinterpret(*this, tensor, base) ||
      !std::ranges::equal(base.strides, row_major_strides(base.shape)))
    return nb::none();
  const auto open = std::ranges::find(sizes, -1);
  int64_t rest = element_count(base.shape);
  for (auto size = sizes.begin(); size != sizes.end(); ++size) {
    if (size == open) continue;
    if (*size < 1 || rest % *size != 0) return nb::none();
    rest /= *size;
  }
  if (open == sizes.end() && rest != 1) return nb::none();
  if (open != sizes.end()) *open = rest;
  return reinterpret(tensor, tuple_of(sizes), tuple_of(row_major_strides(sizes)), 0);
}

}  // namespace pumice::python::lazy

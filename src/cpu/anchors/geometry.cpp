// Where a sliding window is at each of its positions.
#include "cpu/anchors/geometry.hpp"

#include "cpu/anchors/gemm.hpp"

namespace pumice::cpu {

Range SpatialAxis::inside(int64_t first, int64_t step, int64_t count) const {
  const auto steps_to = [&](int64_t index) {
    if (index <= first) return int64_t{0};
    return index > first + (count - 1) * step ? count : ceil_div(index - first, step);
  };
  const int64_t begin = steps_to(0);
  return {begin, steps_to(extent) - begin};
}

Range SpatialAxis::interior() const {
  const int64_t begin = inside(input_index(0, 0), stride, positions).begin;
  const int64_t end = inside(input_index(0, size - 1), stride, positions).end();
  return {begin, std::max<int64_t>(0, end - begin)};
}

Geometry::Geometry(const plan::Anchor& anchor, Specializer& specializer)
    : input(in_words(specializer.view(anchor.operands[0]))) {
  const auto* pool = std::get_if<op::Pool>(&anchor.op);
  const Window& window = pool != nullptr ? pool->window : std::get<op::Convolution>(anchor.op).window;
  for (size_t index = 0; index < window.size(); ++index) {
    const WindowAxis& axis = window[index];
    const AxisMap& map = input.axes[1 + index];
    const int64_t before = specializer.value(axis.pad_before), after = specializer.value(axis.pad_after);
    axes[axes.size() - window.size() + index] = {
        .extent = map.extent(),
        .element_stride = map.stride(),
        .size = axis.size,
        .stride = axis.stride,
        .dilation = axis.dilation,
        .pad_before = before,
        .positions = (map.extent() + before + after - axis.span()) / axis.stride + 1};
  }
}

AxisMap filter_k_axis(const View& filter) {
  AxisMap k;
  for (size_t axis = 0; axis + 1 < filter.axes.size(); ++axis) k.append(filter.axes[axis]);
  return k;
}

}  // namespace pumice::cpu

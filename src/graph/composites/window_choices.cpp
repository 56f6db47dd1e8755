// Which element each window of a pool chooses, and sending a gradient back to that element.
#include "graph/composites/window_choices.hpp"

#include <algorithm>

#include "base/integers.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

// Calls `visit` with each index into `extents`, in row-major order.
void for_each_index(const std::vector<int64_t>& extents,
                    const std::function<void(const std::vector<int64_t>&)>& visit) {
  std::vector<int64_t> index(extents.size());
  const int64_t count = element_count(to_shape(extents)).constant();
  for (int64_t offset = 0; offset < count; ++offset) {
    int64_t rest = offset;
    for (size_t axis = extents.size(); axis-- > 0;) {
      index[axis] = rest % extents[axis];
      rest /= extents[axis];
    }
    visit(index);
  }
}

}  // namespace

Value choose_in_windows(Value x, const Axes& axes, const Window& window,
                        const std::function<Value(Value, Value)>& replaces) {
  Builder& builder = x.builder();
  const auto number = [&](const Size& size) { return index_scalar(builder, size); };
  Shape before(x.rank());
  Shape after(x.rank());
  Shape shape = x.shape();
  std::vector<int64_t> sizes;
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = window[i].pad_before;
    after[axes[i]] = window[i].pad_after;
    shape[axes[i]] = builder.likely_max(window[i].positions(x.size(axes[i])), 0);
    sizes.push_back(window[i].size);
  }
  const Value padded = pad_or_crop(x, before, after, scalar_like(x, 0));

  Value kept = scalar_like(x, 0);
  Value choice = broadcast_to(number(-1), shape);
  for_each_index(sizes, [&](const std::vector<int64_t>& tap) {
    Value candidate = padded;
    Value offset = number(0);
    Value exists = builder.scalar(DType::kBool, 1);
    for (size_t i = 0; i < axes.size(); ++i) {
      const int64_t start = tap[i] * window[i].dilation;
      const Value extent = number(x.size(axes[i]));
      const Value place = positions(choice, axes[i]) * number(window[i].stride) + number(start - window[i].pad_before);
      candidate = slice(candidate, axes[i], {start, shape[axes[i]], window[i].stride});
      offset = offset * extent + place;
      exists = exists & (place >= 0) & (place < extent);
    }
    const Value is_taken = exists & ((choice < 0) | replaces(kept, candidate));
    kept = select(is_taken, candidate, kept);
    choice = select(is_taken, offset, choice);
  });
  return choice;
}

// Each element asks the few windows over it whether they chose it, so no two threads write one place. We split each
// padded axis into [strides, places in a stride]. The elements of one stride lie under the same windows, so plain
// slices read those.
Value scatter_to_choices(Value source, Value choices, const Shape& shape, const Axes& axes, const Window& window,
                         Value initial, const std::function<Value(Value, Value)>& combine) {
  Builder& builder = source.builder();
  const auto number = [&](const Size& size) { return index_scalar(builder, size); };
  const int split_rank = source.rank() + static_cast<int>(axes.size());
  Shape before(source.rank());
  Shape after(source.rank());
  Shape strides;
  Axes place_axes;
  std::vector<int64_t> overlaps;
  Value own = number(0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const WindowAxis& axis = window[i];
    overlaps.push_back(ceil_div(axis.span(), axis.stride));
    strides.push_back(ceil_div(shape[axes[i]] + axis.pad_before, axis.stride));
    place_axes.push_back(axes[i] + static_cast<int>(i) + 1);
    before[axes[i]] = overlaps[i] - 1;
    after[axes[i]] = max(strides[i] - source.size(axes[i]), 0);
    const Value place = builder.iota(strides[i] * axis.stride) - number(axis.pad_before);
    own = own * number(shape[axes[i]]) +
          along_axis(reshape(place, {strides[i], axis.stride}), place_axes[i] - 1, split_rank);
  }
  source = pad(source, before, after, scalar_like(source, 0));
  choices = pad(choices, before, after, number(-1));

  Value total = initial;
  for_each_index(overlaps, [&](const std::vector<int64_t>& shift) {
    const auto shifted = [&](Value x) {
      for (size_t i = 0; i < axes.size(); ++i) x = slice(x, axes[i], {shift[i], strides[i], 1});
      return unsqueeze(x, place_axes);
    };
    total = select(equal(shifted(choices), own), combine(total, shifted(source)), total);
  });
  for (size_t i = 0; i < axes.size(); ++i) {
    Shape margin(total.rank() - 1);
    margin[axes[i]] = -window[i].pad_before;
    total = pad_or_crop(merge_axes(total, axes[i], axes[i] + 2), margin, Shape(margin.size()), initial);
    total = slice(total, axes[i], {0, shape[axes[i]], 1});
  }
  return total;
}

}  // namespace pumice

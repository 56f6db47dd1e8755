// Rearranging tensors: axes, padding, tiling and splitting.
#include "graph/composites/shapes.hpp"

#include <algorithm>
#include <utility>

#include "base/check.hpp"
#include "graph/composites/math.hpp"

namespace pumice {
namespace {

// A slice bound this near to an end of a symbolic axis is guessed to lie inside it, which keeps sizes simple. One that
// is further in, such as the length of a sliding window, would often break that guard.
constexpr int64_t kMaxAssumedOffset = 8;

// Takes from an amount of padding the part that crops, and leaves the part that pads.
Size take_cropped(Builder& builder, Size& amount) {
  const Size given = std::exchange(amount, builder.likely_max(amount, 0));
  return amount - given;
}

// A bound of a slice, counted from the start and clamped to [low, high].
Size resolve_bound(Builder& builder, const Size& bound, const Size& extent, const Size& low, const Size& high) {
  if (is_at_most(kMaxElements, bound)) return high;
  if (is_at_most(bound, -kMaxElements - 1)) return min(low, high);
  const bool looks_negative = bound.bounds().high <= 0;
  const Size position =
      bound + (looks_negative ? builder.choose(bound, -1, extent, 0) : builder.choose(0, bound, 0, extent));
  if (bound.is_constant() && std::abs(bound.constant()) > kMaxAssumedOffset) return min(max(position, low), high);
  return builder.likely_min(builder.likely_max(position, low), high);
}

}  // namespace

Shape sizes_between(Value x, int first, int end) {
  require<ModelError>(first >= 0 && first <= end && end <= x.rank(), "{} has too few axes", x.type());
  return {x.shape().begin() + first, x.shape().begin() + end};
}

Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Value unsqueeze(Value x, Axes axes) {
  std::ranges::sort(axes);
  Shape shape = x.shape();
  for (const int axis : axes) {
    require<ModelError>(axis >= 0 && axis <= std::ssize(shape), "{} has too few axes", x.type());
    shape.insert(shape.begin() + axis, 1);
  }
  return reshape(x, shape);
}

Value squeeze(Value x, const Axes& axes) {
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::find(axes, axis) == axes.end()) {
      shape.push_back(x.size(axis));
    } else {
      require<ModelError>(x.builder().assume_equal(x.size(axis), 1), "axis {} of {} must have size 1", axis, x.type());
    }
  }
  return reshape(x, shape);
}

Value merge_axes(Value x, int first, int end) {
  const Size merged = element_count(sizes_between(x, first, end));
  return reshape(x, joined(joined(sizes_between(x, 0, first), {merged}), sizes_between(x, end, x.rank())));
}

Value split_axis(Value x, int axis, const Shape& sizes) {
  axis = x.axis(axis);
  return reshape(x, joined(joined(sizes_between(x, 0, axis), sizes), sizes_between(x, axis + 1, x.rank())));
}

Value move_axis(Value x, int from, int to) {
  Axes permutation = axis_range(0, x.rank());
  permutation.erase(permutation.begin() + x.axis(from));
  permutation.insert(permutation.begin() + x.axis(to), x.axis(from));
  return transpose(x, permutation);
}

Value along_axis(Value x, int axis, int rank) {
  require<ModelError>(axis >= 0 && axis + x.rank() <= rank, "{} does not fit at axis {} of {} axes", x.type(), axis,
                      rank);
  return reshape(x, joined(joined(Shape(axis, 1), x.shape()), Shape(rank - axis - x.rank(), 1)));
}

Value positions(Value x, int axis) { return along_axis(x.builder().iota(x.size(axis)), x.axis(axis), x.rank()); }

Value take(Value x, int axis, const Size& index) { return squeeze(slice(x, axis, {index, 1, 1}), {x.axis(axis)}); }

Size count_steps(Builder& builder, const Size& distance, const Size& step) {
  return is_at_most(distance, 0) ? 0 : builder.likely_max(ceil_div(distance, step), 0);
}

Value slice_between(Value x, int axis, const Size& start, const Size& end, int64_t step) {
  require<ModelError>(step != 0, "a slice's step is 0");
  step = std::clamp(step, -kMaxElements, kMaxElements);
  Builder& builder = x.builder();
  const Size& extent = x.size(axis);
  if (extent == 0) return x;
  const Size high = step > 0 ? extent : extent - 1;
  const Size first = resolve_bound(builder, start, extent, 0, high);
  const Size last = resolve_bound(builder, end, extent, step > 0 ? 0 : -1, high);
  const Size count = count_steps(builder, step > 0 ? last - first : first - last, std::abs(step));
  if (count == 0) return slice(x, axis, {0, 0, 1});
  return slice(x, axis, {first, count, count == 1 ? 1 : step});
}

Value reverse(Value x, int axis) {
  return x.size(axis) == 0 ? x : slice(x, axis, {x.size(axis) - 1, x.size(axis), -1});
}

std::vector<Value> split(Value x, int axis, const std::vector<Size>& sizes) {
  const Size total = sum_of(sizes);
  const auto is_size = [&](const Size& size) { return x.builder().assume_at_most(0, size); };
  if (!std::ranges::all_of(sizes, is_size) || !x.builder().assume_equal(total, x.size(axis))) {
    fail<ModelError>("axis {} of {} cannot be split into {}", axis, x.type(), to_string(sizes));
  }
  std::vector<Value> parts;
  Size start = 0;
  for (const Size& size : sizes) {
    parts.push_back(slice(x, axis, {start, size, 1}));
    start = start + size;
  }
  return parts;
}

std::vector<Value> split_evenly(Value x, int axis, int64_t count) {
  return split(x, axis, Shape(count, floor_div(x.size(axis), count)));
}

Value stack(const std::vector<Value>& parts, int axis) {
  std::vector<Value> slices;
  slices.reserve(parts.size());
  for (const Value part : parts) slices.push_back(unsqueeze(part, {axis}));
  return concat(slices, axis);
}

Value tile(Value x, int axis, const Size& times) {
  if (times == 1) return x;
  axis = x.axis(axis);
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, times);
  return merge_axes(broadcast_to(unsqueeze(x, {axis}), shape), axis, axis + 2);
}

Value repeat_each(Value x, int axis, const Size& times) {
  if (times == 1) return x;
  axis = x.axis(axis);
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis + 1, times);
  return merge_axes(broadcast_to(unsqueeze(x, {axis + 1}), shape), axis, axis + 2);
}

Value dilate(Value x, int axis, int64_t step) { return spread(x, axis, step, x.builder().scalar(x.dtype(), 0)); }

Value spread(Value x, int axis, int64_t step, Value scalar) {
  if (step == 1 || x.size(axis) == 0) return x;
  axis = x.axis(axis);
  Shape after(x.rank() + 1);
  after[axis + 1] = step - 1;
  const Value spaced = merge_axes(pad(unsqueeze(x, {axis + 1}), Shape(after.size()), after, scalar), axis, axis + 2);
  return pad_or_crop(spaced, axis, 0, (1 - step) * x.builder().likely_min(1, x.size(axis)));
}

Value pad_or_crop(Value x, std::vector<Size> before, std::vector<Size> after, Value scalar) {
  Builder& builder = x.builder();
  std::vector<op::Slice::Range> kept;
  Shape shape;
  bool keeps_some = true;
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape.push_back(before.at(axis) + x.size(axis) + after.at(axis));
    const Size start = take_cropped(builder, before[axis]);
    const Size rest = x.size(axis) - start - take_cropped(builder, after[axis]);
    const Size count = builder.likely_max(rest, 0);
    kept.push_back({start, count, 1});
    if (count == rest) continue;
    // One end may be cropped so far that it reaches into the other end's padding.
    require<ModelError>(builder.assume_at_most(0, shape.back()), "more is cropped than axis {} of {} has", axis,
                        x.type());
    keeps_some = keeps_some && count != 0;
    before[axis] = builder.likely_min(before[axis], shape.back());
    after[axis] = shape.back() - before[axis] - count;
  }
  if (!keeps_some) return broadcast_to(scalar, shape);
  return pad(slice(x, kept), std::move(before), std::move(after), scalar);
}

Value pad_or_crop(Value x, int axis, const Size& before, const Size& after) {
  Shape befores(x.rank(), 0);
  Shape afters(x.rank(), 0);
  befores[x.axis(axis)] = before;
  afters[x.axis(axis)] = after;
  return pad_or_crop(x, befores, afters, scalar_like(x, 0));
}

Value pad_from_border(Value x, int axis, Size before, Size after, Border border) {
  Builder& builder = x.builder();
  x = pad_or_crop(x, axis, -take_cropped(builder, before), -take_cropped(builder, after));
  if (before == 0 && after == 0) return x;
  const auto number = [&](const Size& size) { return index_scalar(builder, size); };
  const Size& extent = x.size(axis);
  Value source = builder.iota(before + extent + after) - number(before);
  if (border == Border::kWrap) source = floor_mod(source, number(extent));
  if (border == Border::kReflect)
    source = number(extent - 1) - abs(abs(source) % number(2 * extent - 2) - number(extent - 1));
  return gather(x, source, axis, op::Gather::Bounds::kClamped);
}

}  // namespace pumice

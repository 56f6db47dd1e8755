// Rearranging tensors: axes, padding, tiling and splitting.
#pragma once

#include <vector>

#include "graph/operators.hpp"

namespace pumice {

/// The sizes of the axes from `first` up to `end`.
Shape sizes_between(Value x, int first, int end);
Shape joined(Shape first, const Shape& second);

/// A size as an i32 scalar, the type of index arithmetic.
inline Value index_scalar(Builder& builder, const Size& size) { return builder.size_scalar(DType::kI32, size); }

/// `axes` are those of the result.
Value unsqueeze(Value x, Axes axes);
/// Drops `axes`, which must have size 1.
Value squeeze(Value x, const Axes& axes);
/// Merges the axes from `first` up to `end` into one.
Value merge_axes(Value x, int first, int end);
inline Value flat(Value x) { return merge_axes(x, 0, x.rank()); }
/// Replaces `axis` by several.
Value split_axis(Value x, int axis, const Shape& sizes);
Value move_axis(Value x, int from, int to);
/// Gives `x` the rank `rank` by adding axes of size 1 on both sides, so that its first axis becomes `axis`.
Value along_axis(Value x, int axis, int rank);
/// Each element's position along `axis`, as i32, in a shape that broadcasts with `x`.
Value positions(Value x, int axis);

/// The slice at `index` of `axis`, without that axis.
Value take(Value x, int axis, const Size& index);
/// How many positive steps start within the distance: none if that is negative.
Size count_steps(Builder& builder, const Size& distance, const Size& step);
/// Python's `x[start:end:step]` on one axis: negative bounds count from the end, and bounds are clamped.
Value slice_between(Value x, int axis, const Size& start, const Size& end, int64_t step);
Value reverse(Value x, int axis);
/// Consecutive parts, whose sizes must add up to that of the axis.
std::vector<Value> split(Value x, int axis, const std::vector<Size>& sizes);
/// `count` parts of one size.
std::vector<Value> split_evenly(Value x, int axis, int64_t count);
/// Joins along a new axis.
Value stack(const std::vector<Value>& parts, int axis);
/// a b -> a b a b
Value tile(Value x, int axis, const Size& times);
/// a b -> a a b b
Value repeat_each(Value x, int axis, const Size& times);
/// a b -> a 0 0 b, for a step of 3.
Value dilate(Value x, int axis, int64_t step);
/// The same, with this scalar between the elements.
Value spread(Value x, int axis, int64_t step, Value scalar);

/// As `pad`, but a negative amount removes elements.
Value pad_or_crop(Value x, std::vector<Size> before, std::vector<Size> after, Value scalar);
/// The same with zeros, on one axis.
Value pad_or_crop(Value x, int axis, const Size& before, const Size& after);

/// What lies beyond the ends of an axis that holds a b c.
enum class Border : uint8_t {
  kEdge,     ///< a a | a b c | c c
  kReflect,  ///< c b | a b c | b a
  kWrap,     ///< b c | a b c | a b
};
/// A negative amount removes elements first.
Value pad_from_border(Value x, int axis, Size before, Size after, Border border);

}  // namespace pumice

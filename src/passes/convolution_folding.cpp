// Folds zero padding into a convolution, and the biases and batch norms after it into one factor and one bias. One
// that cuts a picture into patches becomes a matmul.
#include <algorithm>

#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// A first layer's padding may still be on the channels-first side of its transpose.
Value fold_padding(Value value) {
  const auto* transposed = value.operand(0).as<op::Transpose>();
  const Value x = transposed ? value.operand(0).operand(0) : value.operand(0);
  const auto* pad = x.as<op::Pad>();
  if (!pad || uniform_value(x.operand(1)) != Scalar::of_real(x.dtype(), 0)) return value;
  const Axes order = transposed ? transposed->permutation : axis_range(0, x.rank());
  const Shape before = permuted(pad->before, order);
  const Shape after = permuted(pad->after, order);
  if (before.front() != 0 || after.front() != 0 || before.back() != 0 || after.back() != 0) return value;
  op::Convolution padded = *value.as<op::Convolution>();
  for (size_t i = 0; i < padded.window.size(); ++i) {
    padded.window[i].pad_before = padded.window[i].pad_before + before[i + 1];
    padded.window[i].pad_after = padded.window[i].pad_after + after[i + 1];
  }
  return value.builder().add(padded, {transpose(x.operand(0), order), value.operand(1)});
}

// A convolution reads along the channels, of which a channels-first picture has few, far apart. Where its windows tile
// the picture, as a vision transformer's do, a matmul can read along their lines instead.
std::optional<Value> as_matmul_of_patches(Value value) {
  constexpr int64_t kFewChannels = 7, kShortestLine = 4;
  const auto& [window, groups] = *value.as<op::Convolution>();
  const Value x = value.operand(0), filter = value.operand(1);
  const int axes = static_cast<int>(window.size());
  Value weight = filter;
  while (is_view(weight.node().primitive)) weight = weight.operand(0);
  if (groups != 1 || axes != 2 || !x.as<op::Transpose>() || !is_float(x.dtype()) || weight.as<op::Dequantize>() ||
      !is_at_most(x.size(-1), kFewChannels) || window.back().size < kShortestLine) {
    return std::nullopt;
  }
  for (int i = 0; i < axes; ++i) {
    const WindowAxis& axis = window[i];
    const bool tiles = axis.stride == axis.size && axis.dilation == 1 && axis.pad_before == 0 && axis.pad_after == 0;
    if (!tiles || value.size(i + 1) * axis.size != x.size(i + 1)) return std::nullopt;
  }
  const Size &images = x.size(0), &down = value.size(1), &across = value.size(2), &channels = x.size(3);
  const Size k_extent = channels * window[0].size * window[1].size;
  const Value cut =
      reshape(transpose(x, {0, 3, 1, 2}), {images, channels, down, window[0].size, across, window[1].size});
  const Value patches = reshape(transpose(cut, {0, 2, 4, 1, 3, 5}), {images * down * across, k_extent});
  const Value weights = reshape(transpose(filter, {3, 2, 0, 1}), {value.size(3), k_extent});
  return reshape(matmul(patches, transpose(weights, {1, 0})), value.shape());
}

bool is_channel_constant(Value value) {
  return value.builder().is_constant(value) && (value.rank() == 0 || element_count(value.shape()) == value.size(-1));
}

bool applies_to_channels(Value value, ScalarOp op) {
  return value.is(op) && is_channel_constant(value.operand(1)) && value.operand(0).shape() == value.shape();
}

// (y + b) * s = y * s + b * s, and (y + b) + t = y + (b + t), which leaves a factor and a bias for kernels to apply in
// registers. A scaled filter would save the factor, but would be a copy of every weight, and could leave f16's range.
Value fold_affine(Value value, const Rewriter& rewriter) {
  const Value input = value.operand(0);
  const Value constant = value.operand(1);
  if (input.as<op::Convolution>() && value.is(ScalarOp::kAdd))
    return uniform_value(constant) == Scalar::of_real(value.dtype(), 0) ? input : value;
  if (!applies_to_channels(input, ScalarOp::kAdd) || !rewriter.is_used_once(input)) return value;
  const Value y = input.operand(0);
  const Value bias = input.operand(1);
  if (!(applies_to_channels(y, ScalarOp::kMul) ? y.operand(0) : y).as<op::Convolution>()) return value;
  if (value.is(ScalarOp::kAdd)) return y + (bias + constant);
  // In 16 bits the product could underflow or overflow where the two factors do not.
  return is_half(value.dtype()) ? value : y * constant + bias * constant;
}

}  // namespace

Graph fold_into_convolutions(Graph graph, const Context& context) {
  Rewriter rewriter(std::move(graph), context, fold_into_convolutions);
  return rewriter.run([&](Value value) {
    if (value.as<op::Convolution>()) {
      const std::optional<Value> product = as_matmul_of_patches(value);
      return product ? *product : fold_padding(value);
    }
    const bool is_affine = applies_to_channels(value, ScalarOp::kMul) || applies_to_channels(value, ScalarOp::kAdd);
    return is_affine ? fold_affine(value, rewriter) : value;
  });
}

}  // namespace pumice::passes

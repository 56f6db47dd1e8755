// Folds what surrounds a convolution into it: zero padding before, and batch normalisation after.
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

bool is_channel_constant(Value value) {
  return value.builder().is_constant(value) && (value.rank() == 0 || element_count(value.shape()) == value.size(-1));
}

bool is_packed(Value filter) {
  while (is_view(filter.node().primitive)) filter = filter.operand(0);
  return filter.as<op::Dequantize>() != nullptr;
}

// A convolution with a constant filter, plus perhaps a constant for each channel.
struct BiasedConvolution {
  Value convolution;
  std::optional<Value> bias;
};

std::optional<BiasedConvolution> match_biased_convolution(Value value) {
  std::optional<Value> bias;
  if (value.is(ScalarOp::kAdd) && is_channel_constant(value.operand(1)) && value.operand(0).shape() == value.shape()) {
    bias = value.operand(1);
    value = value.operand(0);
  }
  if (!value.as<op::Convolution>() || !value.builder().is_constant(value.operand(1))) return std::nullopt;
  return BiasedConvolution{value, bias};
}

// (conv(x, w) + b) * s = conv(x, w * s) + b * s, and (conv(x, w) + b) + t = conv(x, w) + (b + t).
Value fold_affine(Value value, const Rewriter& rewriter) {
  const Value input = value.operand(0);
  const Value constant = value.operand(1);
  const std::optional<BiasedConvolution> matched = match_biased_convolution(input);
  if (!matched || !is_channel_constant(constant) || input.shape() != value.shape() || !rewriter.is_used_once(input))
    return value;
  const auto& [convolution, bias] = *matched;
  if (value.is(ScalarOp::kAdd) && uniform_value(constant) == Scalar::of_real(value.dtype(), 0)) return input;
  if (value.is(ScalarOp::kAdd)) return bias ? convolution + (*bias + constant) : value;

  // In 16 bits the product could underflow or overflow where the two factors do not.
  if (!rewriter.is_used_once(convolution) || is_half(value.dtype()) || is_packed(convolution.operand(1))) return value;
  value.builder().set_node_name(convolution.node().name);
  const Value filter = convolution.operand(1) * constant;
  const Value scaled = value.builder().add(convolution.node().primitive, {convolution.operand(0), filter});
  return bias ? scaled + *bias * constant : scaled;
}

}  // namespace

Graph fold_into_convolutions(const Graph& graph, const Context& context) {
  Rewriter rewriter(graph, context, fold_into_convolutions);
  return rewriter.run([&](Value value) {
    if (value.as<op::Convolution>()) return fold_padding(value);
    return value.is(ScalarOp::kMul) || value.is(ScalarOp::kAdd) ? fold_affine(value, rewriter) : value;
  });
}

}  // namespace pumice::passes

// The operators that compute on quantised tensors. Their products are exact, and the rest is done in floats.
#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/operators/quantization.hpp"
#include "formats/onnx/operators/windows.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/quantization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

Value as_f32(Value x) { return cast(x, DType::kF32); }

// A matrix, with one zero point or one for each slice along `axis`.
Centred matrix(Value bytes, std::optional<Value> zero_point, int64_t axis) {
  return {bytes, zero_point ? std::optional(per_slice(*zero_point, bytes, axis)) : std::nullopt};
}
Centred left(const Call& call, size_t bytes, size_t zero_point) {
  return matrix(call[bytes], call.optional(zero_point), -2);
}
Centred right(const Call& call, size_t bytes, size_t zero_point) {
  return matrix(call[bytes], call.optional(zero_point), -1);
}

// Of the sums of a product, from those of the left operand's rows and the right one's columns.
Value product_scale(Value sums, Value of_rows, Value of_columns) {
  return per_slice(as_f32(of_rows), sums, -2) * per_slice(as_f32(of_columns), sums, -1);
}

Value matmul_integer(const Call& call) { return integer_matmul(left(call, 0, 2), right(call, 1, 3)); }

Value matmul_integer16(const Call& call) {
  const bool is_unsigned = is_unsigned_integer(call[0].dtype()) && is_unsigned_integer(call[1].dtype());
  const DType dtype = is_unsigned ? DType::kU32 : DType::kI32;
  return matmul(cast(call[0], dtype), cast(call[1], dtype));
}

Value matmul_integer_to_float(const Call& call) {
  const Value sums = integer_matmul(left(call, 0, 4), right(call, 1, 5));
  const Value product = cast(as_f32(sums) * product_scale(sums, call[2], call[3]), call[2].dtype());
  return call.has(6) ? product + call[6] : product;
}

Value dynamic_quantize_matmul(const Call& call) {
  const auto [bytes, scale, zero_point] = quantize_dynamically(call[0]);
  const Value sums = integer_matmul({bytes, zero_point}, right(call, 1, 3));
  const Value product = cast(as_f32(sums) * product_scale(sums, scale, call[2]), call[0].dtype());
  return call.has(4) ? product + call[4] : product;
}

Value qlinear_matmul(const Call& call) {
  require<UnsupportedError>(!is_small(call[0].dtype()) && !is_small(call[3].dtype()), "8-bit floats are not supported");
  const Value sums = integer_matmul(left(call, 0, 2), right(call, 3, 5));
  const Value factor = product_scale(sums, call[1], call[4]) / per_slice(as_f32(call[6]), sums, -2);
  return quantize(as_f32(sums) * factor, per_slice(call[7], sums, -2), call[7].dtype());
}

Value qgemm(const Call& call) {
  const auto operand = [&](size_t index, std::string_view flag) {
    return call.flag(flag) ? swap_axes(call.ranked(index, 2), 0, 1) : call.ranked(index, 2);
  };
  Value sums = integer_matmul(matrix(operand(0, "transA"), call.optional(2), -2),
                              matrix(operand(3, "transB"), call.optional(5), -1));
  if (call.has(6)) sums = sums + broadcast_to(call[6], sums.shape());
  const Value scale = product_scale(sums, call[1], call[4]) * call.real("alpha", 1);
  if (!call.has(7)) return as_f32(sums) * scale;
  return quantize(as_f32(sums) * (scale / call.scalar(7)), call.scalar(8), call[8].dtype());
}

Value convolution_sums(const Call& call, size_t x_zero, size_t filter, size_t filter_zero, std::optional<Value> bias) {
  std::optional<Value> of_outputs = call.optional(filter_zero);
  if (of_outputs)
    of_outputs = element_count(of_outputs->shape()) == 1 ? call.scalar(filter_zero)
                                                         : reshape(*of_outputs, {call[filter].size(0)});
  return integer_convolution({call[0], call.has(x_zero) ? std::optional(call.scalar(x_zero)) : std::nullopt},
                             {call[filter], of_outputs}, bias, convolution_window(call, call[0], call[filter]),
                             call.integer("group", 1));
}

Value conv_integer(const Call& call) { return convolution_sums(call, 2, 1, 3, {}); }

Value qlinear_conv(const Call& call) {
  const Value sums = convolution_sums(call, 2, 3, 5, call.has(8) ? std::optional(call.ranked(8, 1)) : std::nullopt);
  const Value factor = as_f32(call.scalar(1)) * per_slice(as_f32(call[4]), sums, 1) / as_f32(call.scalar(6));
  return quantize(as_f32(sums) * factor, call.scalar(7), call[7].dtype());
}

// ONNX Runtime's other operators follow each tensor with its scale and its zero point.

Value real_input(const Call& call, size_t index) {
  const Value steps = as_f32(call[index]);
  return (call.has(index + 2) ? steps - as_f32(call.scalar(index + 2)) : steps) * call.scalar(index + 1);
}

Value quantized_result(const Call& call, Value y, size_t scale, size_t typed_like = 0) {
  return quantize(y / call.scalar(scale), call.has(scale + 1) ? std::optional(call.scalar(scale + 1)) : std::nullopt,
                  call[typed_like].dtype());
}

Value qlinear_add(const Call& call) { return quantized_result(call, real_input(call, 0) + real_input(call, 3), 6); }
Value qlinear_mul(const Call& call) { return quantized_result(call, real_input(call, 0) * real_input(call, 3), 6); }
Value qlinear_sigmoid(const Call& call) { return quantized_result(call, sigmoid(real_input(call, 0)), 3); }
Value qlinear_leaky_relu(const Call& call) {
  return quantized_result(call, leaky_relu(real_input(call, 0), call.real("alpha", 0.01)), 3);
}
Value qlinear_where(const Call& call) {
  return quantized_result(call, select(call[0], real_input(call, 1), real_input(call, 4)), 7, 1);
}

Value qlinear_softmax(const Call& call) {
  const Value x = real_input(call, 0);
  const int axis = call.axis(x, -1);
  return quantized_result(call, softmax(x, axis_range(axis, call.integer("opset") < 13 ? x.rank() : axis + 1)), 3);
}

Value qlinear_concat(const Call& call) {
  std::vector<Value> parts;
  for (size_t index = 2; index < call.items().size(); index += 3)
    parts.push_back(quantized_result(call, real_input(call, index), 0, index));
  return concat(parts, call.axis(call[2], {}));
}

Value pooled(const Call& call, std::string_view name) {
  const bool moves = call.flag("channels_last");
  const Value x = moves ? move_axis(real_input(call, 0), -1, 1) : real_input(call, 0);
  const Value y = lower_as(name, call, {x});
  return quantized_result(call, moves ? move_axis(y, 1, -1) : y, 3);
}

// The inputs are those of EmbedLayerNormalization up to its mask, then the five tables' scales, then their zero points.
Items quantized_embedding(const Call& call) {
  constexpr size_t kFirstTable = 2;
  constexpr size_t kTables = 5;
  constexpr size_t kFirstScale = 8;
  Items inputs = call.items();
  inputs.resize(kFirstScale);
  for (size_t i = 0; i < kTables; ++i) {
    if (!call.has(kFirstTable + i)) continue;
    const Value table = call[kFirstTable + i];
    inputs[kFirstTable + i] = dequantize(table, call.scalar(kFirstScale + i), call.scalar(kFirstScale + kTables + i),
                                         Integers(table.rank(), kWholeAxis), DType::kF32);
  }
  return find_operator("com.microsoft.EmbedLayerNormalization")->lower(call.with_inputs(inputs));
}

constexpr Operator kOperators[] = {
    {"ConvInteger", 4, conv_integer},
    {"MatMulInteger", 4, matmul_integer},
    {"QLinearConv", 9, qlinear_conv},
    {"QLinearMatMul", 8, qlinear_matmul, "not on 8-bit floats"},
    {"com.microsoft.DynamicQuantizeMatMul", 5, dynamic_quantize_matmul},
    {"com.microsoft.MatMulInteger16", 2, matmul_integer16},
    {"com.microsoft.MatMulIntegerToFloat", 7, matmul_integer_to_float},
    {"com.microsoft.QEmbedLayerNormalization", 18, quantized_embedding},
    {"com.microsoft.QGemm", 9, qgemm},
    {"com.microsoft.QLinearAdd", 8, qlinear_add},
    {"com.microsoft.QLinearAveragePool", 5, [](const Call& call) { return pooled(call, "AveragePool"); }},
    {"com.microsoft.QLinearConcat", kAnyCount, qlinear_concat},
    {"com.microsoft.QLinearGlobalAveragePool", 5, [](const Call& call) { return pooled(call, "GlobalAveragePool"); }},
    {"com.microsoft.QLinearLeakyRelu", 5, qlinear_leaky_relu},
    {"com.microsoft.QLinearMul", 8, qlinear_mul},
    {"com.microsoft.QLinearSigmoid", 5, qlinear_sigmoid},
    {"com.microsoft.QLinearSoftmax", 5, qlinear_softmax},
    {"com.microsoft.QLinearWhere", 9, qlinear_where},
};

}  // namespace

OperatorSection integer_operators() { return {"Quantised arithmetic", kOperators}; }

}  // namespace pumice::onnx

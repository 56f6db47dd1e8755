// Quantisation to 8- and 16-bit integers, and the operators that compute on them.
#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/operators/windows.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/windows.hpp"

namespace pumice::onnx {
namespace {

// A scale or zero point that is one number, or one for each slice of `x` along `axis`.
Value per_slice(Value parameter, Value x, int64_t axis) {
  if (element_count(parameter.shape()) == 1) return reshape(parameter, {});
  return broadcast_to(parameter.rank() == 1 ? along_axis(parameter, x.axis(axis), x.rank()) : parameter, x.shape());
}

// The same for QuantizeLinear and DequantizeLinear, which may also have one for each block along the axis.
Value per_block(const Call& call, size_t index) {
  const Value x = call[0];
  const int64_t block = call.integer("block_size", 0);
  if (block <= 0 || element_count(call[index].shape()) == 1) return per_slice(call[index], x, call.integer("axis", 1));
  const int axis = call.axis(x, 1);
  const Value parameter = call.ranked(index, x.rank());
  require<ModelError>(call.builder().assume_equal(parameter.size(axis), ceil_div(x.size(axis), block)),
                      "input {} is {}, which does not suit blocks of {} in {}", index, parameter.type(), block,
                      x.type());
  return broadcast_to(slice(repeat_each(parameter, axis, block), axis, {0, x.size(axis), 1}), x.shape());
}

// A cast from floats saturates.
Value quantize(Value steps, std::optional<Value> zero_point, DType dtype) {
  require<ModelError>(is_integer(dtype), "{} is not a type to quantise to", dtype);
  const Value whole = round(widen(steps));
  return cast(zero_point ? whole + cast(*zero_point, whole.dtype()) : whole, dtype);
}

Value quantize_linear(const Call& call) {
  const DType precision = call.dtype("precision", is_float(call[1].dtype()) ? call[1].dtype() : DType::kF32);
  const auto operand = [&](Value x) { return widen(cast(x, precision)); };
  const Value steps = cast(operand(call[0]) / operand(per_block(call, 1)), precision);
  if (!call.has(2)) return quantize(steps, {}, call.dtype("output_dtype", DType::kU8));
  return quantize(steps, per_block(call, 2), call[2].dtype());
}

Value dequantize_linear(const Call& call) {
  require<ModelError>(is_integer(call[0].dtype()), "the input is {}, but must hold integers", call[0].type());
  Value steps = cast(call[0], DType::kI32);
  if (call.has(2)) steps = steps - cast(per_block(call, 2), DType::kI32);
  return cast(cast(steps, DType::kF32) * cast(per_block(call, 1), DType::kF32),
              call.dtype("output_dtype", call[1].dtype()));
}

Items dynamic_quantize_linear(const Call& call) {
  const Value x = call[0];
  const auto extreme = [&](ScalarOp op) { return binary(op, reshape(reduce(op, x, axis_range(0, x.rank())), {}), 0); };
  const Value least = extreme(ScalarOp::kMin);
  const Value range = extreme(ScalarOp::kMax) - least;
  const Value scale = select(range > 0, range, 1) / 255;
  const Value zero_point = quantize(-least / scale, {}, DType::kU8);
  return {quantize(x / scale, zero_point, DType::kU8), scale, zero_point};
}

// Input `index` less its zero point, as i32, in which products are summed exactly.
Value centred(const Call& call, size_t index, size_t zero_point, int64_t axis) {
  const Value x = cast(call[index], DType::kI32);
  return call.has(zero_point) ? x - cast(per_slice(call[zero_point], x, axis), DType::kI32) : x;
}

Value matmul_integer(const Call& call) { return matmul(centred(call, 0, 2, -2), centred(call, 1, 3, -1)); }

Value integer_convolution(const Call& call, Value x, Value filter, std::optional<Value> bias) {
  return convolve(x, filter, bias, convolution_window(call, x, filter), call.integer("group", 1));
}

Value conv_integer(const Call& call) {
  return integer_convolution(call, centred(call, 0, 2, 1), centred(call, 1, 3, 0), {});
}

// The QLinear operators have the inputs (a, scale, zero point, b, scale, zero point, scale, zero point).
Value requantize(const Call& call, Value sums, int64_t axis_of_a, int64_t axis_of_b) {
  const auto scale = [&](size_t index, int64_t axis) { return per_slice(cast(call[index], DType::kF32), sums, axis); };
  const Value factor = scale(1, axis_of_a) * scale(4, axis_of_b) / scale(6, axis_of_a);
  return quantize(cast(sums, DType::kF32) * factor, per_slice(call[7], sums, axis_of_a), call[7].dtype());
}

Value qlinear_matmul(const Call& call) {
  return requantize(call, matmul(centred(call, 0, 2, -2), centred(call, 3, 5, -1)), -2, -1);
}

Value qlinear_conv(const Call& call) {
  return requantize(call, integer_convolution(call, centred(call, 0, 2, 1), centred(call, 3, 5, 0), call.optional(8)),
                    1, 1);
}

constexpr Operator kOperators[] = {
    {"ConvInteger", 4, conv_integer},
    {"DequantizeLinear", 3, dequantize_linear},
    {"DynamicQuantizeLinear", 1, dynamic_quantize_linear},
    {"MatMulInteger", 4, matmul_integer},
    {"QLinearConv", 9, qlinear_conv},
    {"QLinearMatMul", 8, qlinear_matmul},
    {"QuantizeLinear", 3, quantize_linear},
    {"com.microsoft.DequantizeLinear", 3, dequantize_linear},
    {"com.microsoft.QuantizeLinear", 3, quantize_linear},
};

}  // namespace

OperatorSection quantization_operators() { return {"Quantisation", kOperators}; }

}  // namespace pumice::onnx

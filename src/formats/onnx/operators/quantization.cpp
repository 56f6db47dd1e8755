// Quantising and dequantising, and the operators whose weights are quantised in blocks.
#include "formats/onnx/operators/quantization.hpp"

#include <algorithm>
#include <bit>

#include "base/check.hpp"
#include "base/integers.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/quantization.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/small_types.hpp"

namespace pumice::onnx {

Value quantize(Value steps, std::optional<Value> zero_point, DType dtype, bool saturates) {
  const bool is_whole = is_integer(held_type(dtype));
  require<ModelError>(is_whole || is_small(dtype), "{} is not a type to quantise to", dtype);
  steps = is_whole ? round(widen(steps)) : widen(steps);
  if (zero_point) steps = steps + convert(*zero_point, steps.dtype());
  // To other integers, a cast from floats saturates anyway.
  if (is_whole && is_small(dtype)) steps = clamp(steps, small_type(dtype).lowest, small_type(dtype).largest);
  return convert(steps, dtype, {.saturates = saturates});
}

DynamicallyQuantized quantize_dynamically(Value x) {
  require_float(x);
  // Rows first, since many threads can share those.
  const auto of_rows = [&](ScalarOp op) { return x.rank() > 1 ? reduce(op, x, {-1}) : x; };
  const auto of_all = [&](ScalarOp op, Value rows) {
    return binary(op, reshape(reduce(op, rows, axis_range(0, x.rank())), {}), 0);
  };
  const Value row_minima = of_rows(ScalarOp::kMin);
  const Value row_maxima = of_rows(ScalarOp::kMax);
  const Value least = of_all(ScalarOp::kMin, row_minima);
  const Value range = of_all(ScalarOp::kMax, row_maxima) - least;
  const Value scale = select(range > 0, range / 255, 1);
  const Value zero_point = quantize(-least / scale, {}, DType::kU8);
  return {quantize(x / scale, zero_point, DType::kU8), scale, zero_point};
}

Value per_slice(Value parameter, Value x, int64_t axis) {
  if (element_count(parameter.shape()) == 1) return reshape(parameter, {});
  if (parameter.rank() == 1) parameter = along_axis(parameter, x.axis(axis), x.rank());
  std::ignore = broadcast_to(parameter, x.shape());  // which checks it
  return parameter;
}

namespace {

// The scales of a QuantizeLinear or DequantizeLinear are for the whole tensor, or for slices or blocks along an axis.
class Granularity {
 public:
  explicit Granularity(const Call& call) : x_(call[0]), block_(x_.rank(), kWholeAxis) {
    if (element_count(call[1].shape()) == 1) return;
    axis_ = call.axis(x_, 1);
    const int64_t length = call.integer("block_size", 0);
    if (length > 0) std::ranges::fill(block_, 1);
    block_[axis_] = std::clamp<int64_t>(length, 1, kWholeAxis);
  }

  const std::vector<int64_t>& block() const { return block_; }
  /// A scale or zero point with one element for each block.
  Value by_block(Value parameter) const {
    return parameter.rank() == 1 && x_.rank() > 0 ? along_axis(parameter, axis_, x_.rank()) : parameter;
  }
  Value by_element(Value parameter) const { return spread_over_blocks(by_block(parameter), block_, x_.shape()); }

 private:
  Value x_;
  std::vector<int64_t> block_;
  int axis_ = 0;
};

// One zero point may serve all the scales, also where its size is open and only turns out to be 1.
Value zero_points_of(const Call& call) {
  const Value given = held(call[2]);
  const bool is_open = !element_count(given.shape()).is_constant() && given.rank() == call[1].rank();
  return is_open ? broadcast_to(given, call[1].shape()) : given;
}

Value quantize_linear(const Call& call) {
  const Granularity granularity(call);
  const DType precision = call.dtype("precision", is_float(call[1].dtype()) ? call[1].dtype() : DType::kF32);
  const auto operand = [&](Value x) { return widen(convert(x, precision)); };
  const Value steps = cast(operand(call[0]) / operand(granularity.by_element(call[1])), precision);
  const bool saturates = call.flag("saturate", true);
  if (!call.has(2)) return quantize(steps, {}, call.dtype("output_dtype", DType::kU8), saturates);
  return quantize(steps, granularity.by_element(zero_points_of(call)), call[2].dtype(), saturates);
}

Value dequantize_linear(const Call& call) {
  require<ModelError>(is_integer(call[0].dtype()) || is_small(call[0].dtype()),
                      "the input is {}, but must be quantised", call[0].type());
  const Granularity granularity(call);
  return dequantize(held(call[0]), held(granularity.by_block(call[1])),
                    call.has(2) ? std::optional(granularity.by_block(zero_points_of(call))) : std::nullopt,
                    granularity.block(), call.dtype("output_dtype", held_type(call[1].dtype())));
}

Items dynamic_quantize_linear(const Call& call) {
  const auto [bytes, scale, zero_point] = quantize_dynamically(call[0]);
  return {bytes, scale, zero_point};
}

// How the two operators below pack unsigned codes into bytes.
struct Blocks {
  Blocks(const Call& call, std::optional<int64_t> default_length)
      : length(call.integer("block_size", default_length)), bits(call.integer("bits", 4)) {
    require<ModelError>(length >= 16 && length <= kMaxElements && std::has_single_bit(static_cast<uint64_t>(length)),
                        "block_size is {}, but must be a power of two from 16 up", length);
    require<UnsupportedError>(bits == 2 || bits == 4 || bits == 8, "codes of {} bits are not supported", bits);
  }

  Value unpacked(Value bytes) const {
    return unpack(bytes, bits == 8 ? DType::kU8 : (bits == 4 ? DType::kU4 : DType::kU2));
  }
  /// The first `count` codes of each row.
  Value unpacked(Value bytes, const Size& count) const {
    const Value codes = unpacked(bytes);
    require<ModelError>(bytes.builder().assume_at_most(count, codes.size(-1)), "{} has fewer than {} codes in a row",
                        bytes.type(), count);
    return slice(codes, -1, {0, count, 1});
  }
  Value middle_code(Builder& builder) const { return builder.scalar(DType::kU8, 1 << (bits - 1)); }

  int64_t length;
  int64_t bits;
};

// The inputs are (a, codes, scales, zero points, the block of each row of the weights, bias).
Value matmul_n_bits(const Call& call) {
  require<UnsupportedError>(!call.flag("weight_prepacked"),
                            "weight_prepacked is set, so the weights are laid out for one of ONNX Runtime's CUDA "
                            "kernels. Export the model without it");
  const Blocks blocks(call, {});
  const int64_t depth = call.integer("K");
  const int64_t outputs = call.integer("N");
  require<ModelError>(std::min(depth, outputs) > 0 && std::max(depth, outputs) <= kMaxElements,
                      "K is {} and N is {}, which are not sizes of a matrix", depth, outputs);
  const int64_t count = ceil_div(depth, blocks.length);
  const auto by_output = [&](Value x, int64_t length) { return reshape(x, {outputs, length}); };

  Value codes = blocks.unpacked(by_output(call[1], count * blocks.length * blocks.bits / 8));
  Value scales = by_output(call[2], count);
  Value zero_points = blocks.middle_code(call.builder());
  if (call.has(3)) {
    zero_points = is_float(call[3].dtype())
                      ? by_output(call[3], count)
                      : blocks.unpacked(by_output(call[3], ceil_div<int64_t>(count * blocks.bits, 8)), count);
  }
  int64_t length = blocks.length;
  if (call.has(4)) {
    const Value groups = slice_between(call.ranked(4, 1), 0, 0, depth, 1);
    codes = slice(codes, 1, {0, depth, 1});
    scales = gather(scales, groups, 1);
    if (call.has(3)) zero_points = gather(zero_points, groups, 1);
    length = 1;
  }
  constexpr int64_t kInt8Accuracy = 4;
  const Value weights = dequantize(codes, scales, zero_points, {1, length}, call[0].dtype(),
                                   call.integer("accuracy_level", 0) == kInt8Accuracy);
  const Value product = matmul(call[0], transpose(slice(weights, 1, {0, depth, 1}), {1, 0}));
  return call.has(5) ? product + call.ranked(5, 1) : product;
}

// The inputs are (codes, indices, scales, zero points). Codes in u8 are packed along the last axis.
Value gather_block_quantized(const Call& call) {
  const Blocks blocks(call, 128);
  const bool is_packed = call[0].dtype() == DType::kU8;
  const Value codes = is_packed ? blocks.unpacked(call[0]) : held(call[0]);
  const Value scales = call.ranked(2, codes.rank());
  std::vector<int64_t> block(codes.rank(), 1);
  block[call.axis(codes, 1, "quantize_axis")] = blocks.length;
  std::optional<Value> zero_points = call.has(3) ? std::optional(held(call[3])) : std::nullopt;
  if (is_packed)
    zero_points = zero_points ? blocks.unpacked(*zero_points, scales.size(-1)) : blocks.middle_code(call.builder());
  return gather(dequantize(codes, scales, zero_points, block, scales.dtype()), call[1],
                call.axis(codes, 0, "gather_axis"));
}

constexpr Operator kOperators[] = {
    {"DequantizeLinear", 3, dequantize_linear},
    {"DynamicQuantizeLinear", 1, dynamic_quantize_linear},
    {"QuantizeLinear", 3, quantize_linear},
    {"com.microsoft.DequantizeLinear", 3, dequantize_linear},
    {"com.microsoft.GatherBlockQuantized", 4, gather_block_quantized},
    {"com.microsoft.MatMulNBits", 6, matmul_n_bits, "no prepacked weights"},
    {"com.microsoft.QuantizeLinear", 3, quantize_linear},
};

}  // namespace

OperatorSection quantization_operators() { return {"Quantisation", kOperators}; }

}  // namespace pumice::onnx

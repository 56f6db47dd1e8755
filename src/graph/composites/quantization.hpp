// Quantised numbers: scales and zero points, and exact matmuls of bytes.
#pragma once

#include <optional>
#include <vector>

#include "graph/operators.hpp"
#include "graph/quantized.hpp"

namespace pumice {

/// A short one is expanded.
Value quantized_constant(Builder& builder, QuantizedLiteral value);

/// The integer codes that are packed into bytes along the last axis.
Value unpack(Value bytes, DType code);

/// Repeats each element of `x` over its box of `block` elements in `shape`. An axis of size 1 stays, and broadcasts.
Value spread_over_blocks(Value x, const std::vector<int64_t>& block, const Shape& shape);

/// (codes - zero_points) * scales, where those have an element for each box of `block` codes. A large constant stays
/// packed, and keeps `allows_byte_activations` (see QuantizedLiteral).
Value dequantize(Value codes, Value scales, std::optional<Value> zero_points, const std::vector<int64_t>& block,
                 DType dtype, bool allows_byte_activations = false);

/// Bytes, signed or not, and the value of theirs that stands for 0.
struct Centred {
  Value bytes;
  std::optional<Value> zero_point;
};

/// (a - its zero point) times (b - its zero point), exactly, as i32. Zero points broadcast over their operand, and are
/// the same all along the depth.
Value integer_matmul(Centred a, Centred b);

/// The same for `convolve`. The input has one zero point, and the filter one, or a vector with one for each output.
Value integer_convolution(Centred x, Centred filter, std::optional<Value> bias, Window window, int64_t groups);

}  // namespace pumice

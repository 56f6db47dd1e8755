// Constants in the compact form that quantised models store them in.
#include "graph/quantized.hpp"

#include <array>
#include <cmath>

#include "base/integers.hpp"

namespace pumice {
namespace {

using enum CodeInfo::Specials;

// In the order of Code.
constexpr auto kCodes = std::to_array<CodeInfo>({
    {"u2", 2, DType::kU8, 3},
    {"i2", 2, DType::kI8, 1},
    {"u4", 4, DType::kU8, 15},
    {"i4", 4, DType::kI8, 7},
    {"u8", 8, DType::kU8, 255},
    {"i8", 8, DType::kI8, 127},
    {"f4e2m1", 4, DType::kF32, 6, 1, 1, kNone},
    {"f8e4m3fn", 8, DType::kF32, 448, 3, 7, kNanAtTheTop},
    {"f8e4m3fnuz", 8, DType::kF32, 240, 3, 8, kNanForMinusZero},
    {"f8e5m2", 8, DType::kF32, 57344, 2, 15, kIeee},
    {"f8e5m2fnuz", 8, DType::kF32, 57344, 2, 16, kNanForMinusZero},
    {"f8e8m0", 8, DType::kF32, 0x1p127, 0, 127, kNanAtTheTop},
});

float small_float(const CodeInfo& format, unsigned bits) {
  const unsigned sign = 1U << (format.bits - 1);
  if (format.specials == kNanForMinusZero && bits == sign) return NAN;
  const unsigned one = 1U << format.fraction_bits;
  const unsigned fraction = bits % one;
  const auto exponent = static_cast<int>(bits % sign / one);
  float size = std::ldexp(static_cast<float>(exponent == 0 ? 2 * fraction : one + fraction),
                          exponent - format.exponent_bias - format.fraction_bits);
  if (size > format.largest) size = format.specials == kIeee && fraction == 0 ? INFINITY : NAN;
  return bits >= sign ? -size : size;
}

// The box of the first element in a row, along the last axis.
int64_t first_box(const std::vector<int64_t>& shape, const std::vector<int64_t>& block, int64_t row) {
  int64_t box = 0;
  int64_t stride = ceil_div(shape.back(), block.back());
  for (size_t axis = shape.size() - 1; axis-- > 0; row /= shape[axis]) {
    box += row % shape[axis] / block[axis] * stride;
    stride *= ceil_div(shape[axis], block[axis]);
  }
  return box;
}

}  // namespace

const CodeInfo& info(Code code) { return kCodes.at(static_cast<size_t>(code)); }

float value_of(Code code, unsigned bits) {
  const CodeInfo& format = info(code);
  const auto number = static_cast<int>(bits);
  if (code == Code::kF8E8M0) return bits == UINT8_MAX ? NAN : std::ldexp(1.0f, number - format.exponent_bias);
  if (is_float(format.held)) return small_float(format, bits);
  return static_cast<float>(number > format.largest ? number - (1 << format.bits) : number);
}

int64_t packed_bytes(Code code, int64_t count) { return ceil_div<int64_t>(count, 8 / info(code).bits); }

Literal QuantizedLiteral::expand() const {
  std::vector<float> numbers(size_t{1} << info(code).bits);
  for (unsigned bits = 0; bits < numbers.size(); ++bits) numbers[bits] = value_of(code, bits);

  const int64_t count = element_count(to_shape(shape)).constant();
  const size_t width = size_of(dtype);
  std::vector<std::byte> bytes(count * width);
  const auto write = [&](int64_t first, int64_t end, float zero_point, float scale) {
    for (int64_t i = first; i < end; ++i)
      Scalar::of_real(dtype, (numbers[code_at(i)] - zero_point) * scale).store(&bytes[i * width]);
  };
  if (!scaling) write(0, count, 0, 1);
  for (int64_t start = 0; scaling && start < count; start += shape.back()) {
    const auto& [block, scales, zero_points] = *scaling;
    const int64_t end = start + shape.back();
    for (int64_t first = start, box = first_box(shape, block, start / shape.back()); first < end;
         first += block.back(), ++box) {
      write(first, std::min(first + block.back(), end),
            static_cast<float>(zero_points[zero_points.size() == 1 ? 0 : box].real()),
            static_cast<float>(scales[box].real()));
    }
  }
  codes.release_pages();
  return {dtype, shape, std::move(bytes)};
}

}  // namespace pumice

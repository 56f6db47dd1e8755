// Constants in the compact form that quantised models store them in.
#include "graph/quantized.hpp"

#include <cstring>

#include "base/integers.hpp"

namespace pumice {
namespace {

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

Literal expand_blocks(const QuantizedLiteral& literal) {
  const BlockType& type = *literal.block_type;
  const std::span<const std::byte> blocks = literal.codes.bytes();
  const size_t row_bytes = literal.shape.back() / type.elements * type.bytes;
  const size_t width = size_of(literal.dtype);
  std::vector<std::byte> bytes(blocks.size() / type.bytes * type.elements * width);
  std::vector<float> row(literal.shape.back());
  for (size_t index = 0; index < blocks.size() / row_bytes; ++index) {
    dequantize_blocks(type, blocks.subspan(index * row_bytes, row_bytes), row);
    std::byte* place = &bytes[index * row.size() * width];
    if (literal.dtype == DType::kF32) {
      std::memcpy(place, row.data(), row.size() * width);
    } else {
      for (size_t i = 0; i < row.size(); ++i) Scalar::of_real(literal.dtype, row[i]).store(place + i * width);
    }
  }
  literal.codes.release_pages();
  return {literal.dtype, literal.shape, std::move(bytes)};
}

}  // namespace

int64_t packed_bytes(DType code, int64_t count) { return ceil_div<int64_t>(count, 8 / small_type(code).bits); }

Literal QuantizedLiteral::expand() const {
  if (block_type != nullptr) return expand_blocks(*this);
  const SmallType& type = small_type(code);
  const auto code_at = [&, source = codes.bytes()](int64_t index) {
    return std::to_integer<unsigned>(source[index * type.bits / 8]) >> (index * type.bits % 8) & type.mask();
  };
  std::vector<float> numbers(type.mask() + 1);
  for (unsigned bits = 0; bits < numbers.size(); ++bits) numbers[bits] = value_of_code(code, bits);

  const int64_t count = element_count(to_shape(shape)).constant();
  const size_t width = size_of(dtype);
  std::vector<std::byte> bytes(count * width);
  const auto write = [&](int64_t first, int64_t end, float zero_point, float scale) {
    for (int64_t i = first; i < end; ++i) {
      const float element = (numbers[code_at(i)] - zero_point) * scale;
      if (dtype == DType::kF32) {
        std::memcpy(&bytes[i * width], &element, sizeof element);
      } else if (is_float(dtype)) {
        Scalar::of_real(dtype, element).store(&bytes[i * width]);
      } else {
        bytes[i] =
            static_cast<std::byte>(dtype == code ? code_at(i) : static_cast<unsigned>(static_cast<int>(element)));
      }
    }
  };
  if (!scaling) write(0, count, 0, 1);
  for (int64_t start = 0; scaling && start < count; start += shape.back()) {
    const auto& [block, scales, zero_points, _] = *scaling;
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

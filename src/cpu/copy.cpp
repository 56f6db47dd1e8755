// Copying a block of elements from any strides to any others.
#include "cpu/copy.hpp"

#include <cstring>
#include <utility>

namespace pumice::cpu {
namespace {

// Shorter lines are copied sooner one element at a time than by a call or a shuffle.
constexpr int64_t kShortLine = 8;
// From here on the C library's copy is the fastest.
constexpr int64_t kLongLine = 512;

template <int64_t Bytes>
void copy_elements(int64_t lines, int64_t width, Strided<const void> from, Strided<void> to) {
  for (int64_t line = 0; line < lines; ++line) {
    const auto* source = static_cast<const std::byte*>(from.data) + line * from.stride * Bytes;
    auto* destination = static_cast<std::byte*>(to.data) + line * to.stride * Bytes;
    if (from.step == 1 && to.step == 1 && width >= kShortLine) {
      std::memcpy(destination, source, width * Bytes);
      continue;
    }
#pragma GCC unroll 4
    for (int64_t column = 0; column < width; ++column) {
      std::memcpy(destination + column * to.step * Bytes, source + column * from.step * Bytes, Bytes);
    }
  }
}

}  // namespace

void copy_block(const Simd& simd, size_t element_bytes, int64_t lines, int64_t width, Strided<const void> from,
                Strided<void> to) {
  const bool is_vector_copy = element_bytes == 4 && from.step == 1 && to.step == 1 && width >= kShortLine / 2;
  if (from.stride == width * from.step && to.stride == width * to.step) {
    width *= std::exchange(lines, 1);
  } else if (!is_vector_copy && (width < kShortLine ? lines > width : to.stride == 1 && lines >= kShortLine)) {
    std::swap(lines, width);
    std::swap(from.stride, from.step);
    std::swap(to.stride, to.step);
  }
  switch (element_bytes) {
    case 1:
      return copy_elements<1>(lines, width, from, to);
    case 2:
      return copy_elements<2>(lines, width, from, to);
    case 4:
      if (is_vector_copy && width < kLongLine) {
        return simd.copy(lines, width, from.data, from.stride, to.data, to.stride);
      }
      if (from.stride == 1 && from.step != 1 && to.step == 1 && lines >= kShortLine / 2) {
        return simd.transpose(width, lines, from.data, from.step, to.data, to.stride);
      }
      return copy_elements<4>(lines, width, from, to);
    default:
      return copy_elements<8>(lines, width, from, to);
  }
}

void gather_block(const Simd& simd, size_t element_bytes, const void* origin, const AxisMap& outer,
                  const AxisMap& inner, const Block& block, void* to, int64_t stride) {
  const auto bytes = static_cast<int64_t>(element_bytes);
  for_each_strided_part(outer, inner, block, [&](const Block& part, int64_t offset) {
    copy_block(simd, element_bytes, part.lines.count, part.columns.count,
               {static_cast<const std::byte*>(origin) + offset * bytes, outer.stride(), inner.stride()},
               {static_cast<std::byte*>(to) + (part.lines.begin * stride + part.columns.begin) * bytes, stride});
  });
}

}  // namespace pumice::cpu

// Copying constants from one layout and type to another on the host, which is how weights are packed.
#include "plan/relayout.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/check.hpp"
#include "base/integers.hpp"

namespace pumice::plan {
namespace {

// A tile of this many elements squared stays in the first-level cache on both sides of a transposing copy.
constexpr int64_t kTile = 32;

struct Walk {
  int64_t extent = 1;
  int64_t from_stride = 0;
  int64_t to_stride = 0;
};

// The compiler's own conversions call into a library on processors that it cannot assume F16C for. These vectorise.
uint16_t narrow_saturating(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const uint32_t finite = std::min(magnitude, std::bit_cast<uint32_t>(kLargestF16));
  // Adding 0.5 leaves a subnormal's digits, rounded, at the bottom of the sum.
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(finite) + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  const uint32_t normal = (finite - ((127 - 15) << 23) + 0xFFF + (finite >> 13 & 1)) >> 13;
  const uint32_t special = magnitude == 0x7F800000 ? 0x7C00 : 0x7E00;
  const uint32_t ordinary = finite < (127 - 14) << 23 ? subnormal : normal;
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | (magnitude >= 0x7F800000 ? special : ordinary));
}

float widen(uint16_t bits) {
  const uint32_t shifted = (bits & 0x7FFFU) << 13;
  const auto finite = std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112f);
  return std::bit_cast<float>((bits & 0x8000U) << 16 | ((bits & 0x7C00) == 0x7C00 ? shifted | 0x7F800000 : finite));
}

template <typename From, typename To>
void copy_elements(std::span<const Walk> walks, const std::byte* from, std::byte* to, const auto& convert) {
  const Walk& outer = walks[0];
  const auto from_at = [&](int64_t offset) { return from + offset * static_cast<int64_t>(sizeof(From)); };
  const auto to_at = [&](int64_t offset) { return to + offset * static_cast<int64_t>(sizeof(To)); };
  if (walks.size() > 2) {
    for (int64_t i = 0; i < outer.extent; ++i) {
      copy_elements<From, To>(walks.subspan(1), from_at(i * outer.from_stride), to_at(i * outer.to_stride), convert);
    }
    return;
  }
  const auto copy_one = [&](int64_t from_offset, int64_t to_offset) {
    From element;
    std::memcpy(&element, from_at(from_offset), sizeof element);
    const To converted = convert(element);
    std::memcpy(to_at(to_offset), &converted, sizeof converted);
  };
  const Walk inner = walks[1];
  if (inner.from_stride == 1 && inner.to_stride == 1) {
    for (int64_t i = 0; i < outer.extent; ++i) {
      for (int64_t j = 0; j < inner.extent; ++j) copy_one(i * outer.from_stride + j, i * outer.to_stride + j);
    }
    return;
  }
  for (int64_t top = 0; top < outer.extent; top += kTile) {
    for (int64_t left = 0; left < inner.extent; left += kTile) {
      for (int64_t i = top; i < std::min(top + kTile, outer.extent); ++i) {
        for (int64_t j = left; j < std::min(left + kTile, inner.extent); ++j) {
          copy_one(i * outer.from_stride + j * inner.from_stride, i * outer.to_stride + j * inner.to_stride);
        }
      }
    }
  }
}

// At least two walks. The last is the destination's finest, and the one before it the source's finest of the rest.
std::vector<Walk> order_walks(const Layout& from, const Layout& to) {
  std::vector<Walk> walks;
  for (size_t axis = 0; axis < from.axes.size(); ++axis) {
    ensure(from.is_strided(axis) && to.is_strided(axis), "a weight's layout is not strided");
    if (from.axes[axis].empty()) continue;
    walks.push_back({from.extent(axis).constant(), from.stride(axis).constant(), to.stride(axis).constant()});
  }
  while (walks.size() < 2) walks.push_back({1, INT64_MAX / 16, INT64_MAX / 16});
  std::ranges::sort(walks, std::greater(), [](const Walk& walk) { return std::abs(walk.to_stride); });
  std::ranges::sort(walks.begin(), walks.end() - 1, std::greater(),
                    [](const Walk& walk) { return std::abs(walk.from_stride); });
  return walks;
}

void copy_walks(std::span<const Walk> walks, const Literal& source, int64_t from_offset,
                std::span<std::byte> destination, DType dtype, int64_t to_offset) {
  const std::byte* first = source.bytes().data() + from_offset * size_of(source.dtype());
  std::byte* target = destination.data() + to_offset * size_of(dtype);
  const auto copy_as = [&]<typename T>(T) { copy_elements<T, T>(walks, first, target, std::identity()); };
  const auto is = [&](DType given, DType wanted) { return source.dtype() == given && dtype == wanted; };

  if (dtype == source.dtype()) {
    if (size_of(dtype) == 1) copy_as(uint8_t{});
    if (size_of(dtype) == 2) copy_as(uint16_t{});
    if (size_of(dtype) == 4) copy_as(uint32_t{});
    if (size_of(dtype) == 8) copy_as(uint64_t{});
  } else if (is(DType::kF32, DType::kF16)) {
    copy_elements<float, uint16_t>(walks, first, target, [](float value) { return narrow_saturating(value); });
  } else if (is(DType::kF16, DType::kF32)) {
    copy_elements<uint16_t, float>(walks, first, target, [](uint16_t bits) { return widen(bits); });
  } else if (is(DType::kBF16, DType::kF32)) {
    copy_elements<uint16_t, uint32_t>(walks, first, target, [](uint16_t bits) { return uint32_t{bits} << 16; });
  } else if (is(DType::kBF16, DType::kF16)) {
    const auto convert = [](uint16_t bits) { return narrow_saturating(std::bit_cast<float>(uint32_t{bits} << 16)); };
    copy_elements<uint16_t, uint16_t>(walks, first, target, convert);
  } else {
    internal_error(fmt::format("a weight of {} cannot be stored as {}", source.dtype(), dtype));
  }
}

}  // namespace

void relayout(const Literal& source, const Layout& from, std::span<std::byte> destination, DType dtype,
              const Layout& to) {
  const int64_t bytes = element_count(from.shape()).constant() * static_cast<int64_t>(size_of(source.dtype()));
  if (bytes == 0) return;
  std::vector<Walk> walks = order_walks(from, to);
  // A large source is read in slices along its coarsest axis.
  Walk& coarsest = *std::ranges::max_element(
      walks, {}, [](const Walk& walk) { return walk.extent > 1 ? std::abs(walk.from_stride) : -1; });
  const int64_t extent = coarsest.extent;
  const int64_t slice = ceil_div(extent, ceil_div(bytes, kResidentBytes));
  for (int64_t begin = 0; begin < extent; begin += slice) {
    coarsest.extent = std::min(slice, extent - begin);
    copy_walks(walks, source, from.offset.constant() + begin * coarsest.from_stride, destination, dtype,
               to.offset.constant() + begin * coarsest.to_stride);
    if (bytes > kResidentBytes) source.release_pages();
  }
}

}  // namespace pumice::plan

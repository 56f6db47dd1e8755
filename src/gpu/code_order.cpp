// Packs codes in the order that a GPU's kernels decode them in.
#include "gpu/code_order.hpp"

#include <cstring>
#include <utility>

namespace pumice::gpu {
namespace {

// A large model has billions of codes, so each order gets a loop of its own that the compiler can vectorise.
template <CodeOrder Order, bool IsHigh>
void pack_plane(std::span<const uint8_t> row, std::byte* __restrict words) {
  constexpr int kBits = IsHigh ? Order.high_bits : Order.bits;
  constexpr int kCount = 32 / kBits;
  const uint8_t* __restrict codes = row.data();
  for (size_t index = 0; index < row.size() / kCount; ++index) {
    const auto field = [&](int code) {
      const uint32_t bits = codes[index * kCount + code] >> (IsHigh ? Order.bits : 0) & ((1U << kBits) - 1);
      return bits << (IsHigh ? Order.high_position(code) : Order.position(code));
    };
    const uint32_t word = [&]<int... Codes>(std::integer_sequence<int, Codes...>) {
      return (field(Codes) | ...);
    }(std::make_integer_sequence<int, kCount>());
    std::memcpy(words + index * sizeof word, &word, sizeof word);
  }
}

template <int Bits>
void pack_planes(int high_bits, std::span<const uint8_t> codes, std::byte* low, std::byte* high) {
  pack_plane<CodeOrder{Bits}, false>(codes, low);
  if constexpr (Bits < 8) {
    if (high_bits == 1) pack_plane<CodeOrder{Bits, 1}, true>(codes, high);
    if (high_bits == 2) pack_plane<CodeOrder{Bits, 2}, true>(codes, high);
  }
}

}  // namespace

void pack_codes(CodeOrder order, std::span<const uint8_t> codes, std::byte* low_bits, std::byte* high_bits) {
  const auto pack = order.bits == 8 ? pack_planes<8> : (order.bits == 4 ? pack_planes<4> : pack_planes<2>);
  pack(order.high_bits, codes, low_bits, high_bits);
}

}  // namespace pumice::gpu

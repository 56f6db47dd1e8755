// Where a GPU's packed weights have each code within a word: in the order that takes the fewest instructions to decode.
//
// Neighbouring codes lie 16 bits apart, so one shift and one mask make a pair of f16 of them. The same two give four
// codes a byte each, if in another order. A code's high bits lie in the same byte of their own word.
//
//    codes of 4 bits, from the top of their word    | 7 5 | 3 1 | 6 4 | 2 0 |
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace pumice::gpu {

/// Both positions are sums over the bits of the index, so shifting a word by one code's position brings the codes after
/// it to the positions of the first. An `Index` is a number, or a value of a kernel.
struct CodeOrder {
  int bits = 8;
  int high_bits = 0;

  constexpr int per_byte() const { return 8 / bits; }
  constexpr int per_word() const { return 32 / bits; }
  constexpr int per_high_word() const { return 32 / high_bits; }

  /// Of a code's low bits in their word.
  template <typename Index>
  constexpr Index position(Index code) const {
    return code % 2 * 16 + code % per_word() / 2 * bits;
  }
  /// Of its high bits in theirs.
  template <typename Index>
  constexpr Index high_position(Index code) const {
    const Index low = position(code);
    return low / 8 * 8 + (code % per_high_word() / per_word() * per_byte() + low % 8 / bits) * high_bits;
  }
  /// Which code comes to a byte, where each word gives `per_byte()` words with a byte for each code.
  constexpr int code_in_byte(int byte) const {
    const int word = byte / 4;
    const int low = byte % 4 * 8 + word % per_byte() * bits;
    return word / per_byte() * per_word() + low % 16 / bits * 2 + low / 16;
  }
};

/// Packs a row that has a byte for each code, and that fills whole words.
void pack_codes(CodeOrder order, std::span<const uint8_t> codes, std::byte* low_bits, std::byte* high_bits);

}  // namespace pumice::gpu

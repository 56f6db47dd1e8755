// GGUF's block types: a table of where each keeps its codes, scales and minima, and the host's code to read them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "graph/literal.hpp"

namespace pumice {

/// Numbers of `bits` bits each, from the byte `offset` on. Each run of `run` bytes gives the lowest number of each of
/// its bytes, then the next of each, and so on.
struct BitPlane {
  int offset = 0;
  int bits = 0;
  int run = 1;
};

/// Numbers whose low and high bits lie apart. Each stands for itself less `bias`.
struct BitField {
  BitPlane low;
  BitPlane high = {};
  int bias = 0;
  bool is_signed = false;  ///< In two's complement, so that the top bit has to be flipped first.
};

/// An element is its code's value times a scale, plus a minimum if the type has those.
///
/// The simple types have one scale and minimum, as floats. The K-quants are superblocks: each of their blocks has small
/// integers for the two, which the floats then multiply. Their minima are subtracted.
struct BlockType {
  std::string_view name;  ///< GGUF's, in lower case.
  int elements = 0;
  int bytes = 0;
  BitField codes;
  int scale = 0;                    ///< Where its f16 is.
  std::optional<int> minimum = {};  ///< The same.
  int block = elements;             ///< The elements that share a scale.
  /// Of a superblock: each block's scale, and then each one's minimum.
  BitField block_scales = {};
  /// Those are 16 numbers of 6 bits in 12 bytes. Eight have a byte each, whose spare bits complete the nibbles of the
  /// rest.
  bool has_six_bit_scales = false;
  std::span<const int8_t> levels = {};  ///< If there are any, a code's value is the one at its position.
  bool has_exponent_scale = false;      ///< The scale is no f16, but a byte e that stands for 2^(e - 128).

  constexpr bool is_superblock() const { return block != elements; }
  constexpr int blocks() const { return elements / block; }
  constexpr int bits() const { return codes.low.bits + codes.high.bits; }
};

/// The type of this name, such as "q4_k", or null.
const BlockType* find_block_type(std::string_view name);

/// A row of quantised weights, taken apart so that a back end can pack it in its own way.
struct UnpackedRow {
  std::vector<uint8_t> codes;  ///< Unsigned, with a byte for each.
  /// For each block its scale, and then its minimum if it has one. They are floats, or i8 in a superblock.
  std::vector<std::byte> scales;
  std::vector<std::byte> zero_points;  ///< For each block, if they have their own. No block type does.
  /// For each superblock the f16 factor of its scales, and then that of its minima, with the sign that adds them.
  std::vector<uint16_t> factors;
};

/// The type of `UnpackedRow::scales`.
constexpr DType scale_dtype(const BlockType& type) {
  if (type.is_superblock()) return DType::kI8;
  return type.has_exponent_scale ? DType::kBF16 : DType::kF16;
}

/// Fills `row` from whole blocks.
void unpack_blocks(const BlockType& type, std::span<const std::byte> blocks, UnpackedRow& row);

/// Writes the elements of whole blocks.
void dequantize_blocks(const BlockType& type, std::span<const std::byte> blocks, std::span<float> elements);

/// Rounds floats, whose last axis is whole blocks, to "q4_0" or "q8_0". Gives u8 [rows, the bytes of a row]. Throws
/// ModelError if a block's scale would not be a finite f16.
Literal quantize_blocks(const BlockType& type, const Literal& floats);

}  // namespace pumice

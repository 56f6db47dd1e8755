// The operands of op::AttentionMatMul, and which of its weights dropout keeps.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "graph/primitives.hpp"

namespace pumice {

/// In the order of a node's operands, of which it has only those that its attributes call for. All that follow `d` are
/// [batch..., m, n], and mostly broadcasts of a row or a column. `T` is whatever stands for an operand.
template <typename T>
struct AttentionMatMulOperands {
  T a, b, right;
  std::optional<T> c = {};  ///< [batch..., m, f], for a gradient.
  std::optional<T> d = {};  ///< [batch..., n, f], likewise.
  T maxima, factors;
  std::optional<T> deltas = {};  ///< For a gradient.
  std::optional<T> bias = {};
  std::optional<T> row_seeds = {};  ///< u32, for dropout.
  std::optional<T> column_seeds = {};

  static size_t count(const op::AttentionMatMul& matmul) {
    return 5 + (matmul.is_gradient ? 3 : 0) + (matmul.has_bias ? 1 : 0) + (matmul.dropout > 0 ? 2 : 0);
  }

  static AttentionMatMulOperands of(const op::AttentionMatMul& matmul, std::span<const T> operands) {
    auto next = operands.begin();
    const auto next_if = [&](bool is_there) { return is_there ? std::optional<T>(*next++) : std::nullopt; };
    return {.a = *next++,
            .b = *next++,
            .right = *next++,
            .c = next_if(matmul.is_gradient),
            .d = next_if(matmul.is_gradient),
            .maxima = *next++,
            .factors = *next++,
            .deltas = next_if(matmul.is_gradient),
            .bias = next_if(matmul.has_bias),
            .row_seeds = next_if(matmul.dropout > 0),
            .column_seeds = next_if(matmul.dropout > 0)};
  }

  std::vector<T> list() const {
    std::vector<T> operands;
    for (const std::optional<T>& operand : std::initializer_list<std::optional<T>>{
             a, b, right, c, d, maxima, factors, deltas, bias, row_seeds, column_seeds}) {
      if (operand) operands.push_back(*operand);
    }
    return operands;
  }
};

/// Dropout draws a random word for each row and each column, and hashes their sum with these rounds of
/// x = (x ^ x >> shift) * factor, which are those of MurmurHash3's finaliser. That costs a few instructions for each
/// weight, and gives the same mask whichever way a kernel walks the matrix.
struct HashRound {
  uint32_t shift;
  uint32_t factor;
};
inline constexpr std::array<HashRound, 2> kDropoutHash = {{{16, 0x85ebca6b}, {13, 0xc2b2ae35}}};

/// A weight is dropped if its hash is less than this.
inline uint32_t dropout_threshold(const op::AttentionMatMul& matmul) {
  return static_cast<uint32_t>(std::min(double{matmul.dropout} * 0x1p32, 0x1p32 - 1));
}

}  // namespace pumice

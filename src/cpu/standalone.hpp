// Routines for the primitives that fuse with nothing. Each is in a file of its own.
#pragma once

#include <bit>
#include <cmath>
#include <type_traits>

#include "cpu/routine.hpp"

namespace pumice::cpu {

/// A scan or a sort.
std::unique_ptr<Routine> make_ordering(const plan::Standalone& standalone, Specializer& specializer);
std::unique_ptr<Routine> make_concat(const plan::Step& step, Specializer& specializer);
std::unique_ptr<Routine> make_suppression(const plan::Standalone& standalone, Specializer& specializer);
std::unique_ptr<Routine> make_forest(const plan::Standalone& standalone, Specializer& specializer);
std::unique_ptr<Routine> make_recurrence(const plan::Standalone& standalone, Specializer& specializer);

/// An integer that is ordered as the score is. The two zeros are equal, and NaN is the greatest.
inline uint32_t ordered_bits_of(float score) {
  constexpr uint32_t kSign = uint32_t{1} << 31;
  const auto bits = std::bit_cast<uint32_t>(score);
  return std::isnan(score) ? UINT32_MAX : bits > kSign ? kSign - (bits - kSign) : bits | kSign;
}

/// One step of a reduction by kAdd, kMul, kMin or kMax.
template <typename T>
T combined(ScalarOp op, T total, T term) {
  if (op == ScalarOp::kMin || op == ScalarOp::kMax) {
    if (std::isnan(term)) return term;
    return op == ScalarOp::kMin ? std::min(total, term) : std::max(total, term);
  }
  // Unsigned arithmetic wraps, where signed arithmetic would be undefined.
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const auto a = static_cast<Wrapping>(total), b = static_cast<Wrapping>(term);
  return static_cast<T>(op == ScalarOp::kAdd ? a + b : a * b);
}

}  // namespace pumice::cpu

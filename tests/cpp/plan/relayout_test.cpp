// Packing's conversions, against the compiler's own.
#include "plan/relayout.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace pumice::plan {
namespace {

template <typename To, typename From>
std::vector<To> converted(const std::vector<From>& values, DType from, DType to) {
  std::vector<To> results(values.size());
  const Layout flat = Layout::dense({std::ssize(values)});
  relayout(Literal(from, {std::ssize(values)}, std::as_bytes(std::span(values)), nullptr), flat,
           std::as_writable_bytes(std::span(results)), to, flat);
  return results;
}

TEST(Relayout, WidensEveryF16) {
  std::vector<uint16_t> halves(1 << 16);
  for (size_t i = 0; i < halves.size(); ++i) halves[i] = static_cast<uint16_t>(i);
  const std::vector<float> results = converted<float>(halves, DType::kF16, DType::kF32);
  for (const uint16_t bits : halves) {
    const float expected = f16_to_f32(bits);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(results[bits]) : results[bits] == expected) << bits;
  }
}

TEST(Relayout, NarrowsToNearestAndSaturates) {
  std::vector<float> values;
  for (uint64_t high = 0; high < uint64_t{1} << 32; high += 1 << 12) {  // every tie, and the number after it
    for (const uint64_t bits : {high, high + 1}) values.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  const std::vector<uint16_t> results = converted<uint16_t>(values, DType::kF32, DType::kF16);
  for (size_t i = 0; i < values.size(); ++i) {
    const float x = std::isfinite(values[i]) ? std::clamp(values[i], -kLargestF16, kLargestF16) : values[i];
    ASSERT_TRUE(std::isnan(x) ? std::isnan(f16_to_f32(results[i])) : results[i] == f32_to_f16(x)) << values[i];
  }
}

}  // namespace
}  // namespace pumice::plan

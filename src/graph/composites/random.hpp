// Random numbers, from a counter-based generator: each element is a function of a key, the run and its position.
#pragma once

#include <array>
#include <optional>

#include "graph/operators.hpp"

namespace pumice {

using Words = std::array<Value, 2>;

/// Threefry-2x32 of the counter `x`. All four words are u32.
Words threefry(const Words& key, Words x, int rounds);

/// Two random words for each element. `stream` is a u32 scalar, which tells apart the uses of one key.
Words random_words(const Words& key, const Shape& shape, Value stream);

struct RandomStream {
  /// With a seed, a model's first, second and later calls each give the same numbers in every process, on any device.
  std::optional<uint32_t> seed;
  uint32_t name = 0;              ///< Tells apart the streams of one run.
  std::optional<Value> key = {};  ///< Four u32 that stand in for the run's own: see op::Seed.
};

// Both give f32. They throw NeedsHost in a region, whose every turn would draw the same numbers.

/// In [0, 1), in steps of 2^-24.
Value random_uniform(Builder& builder, const Shape& shape, const RandomStream& stream);
Value random_normal(Builder& builder, const Shape& shape, const RandomStream& stream);

}  // namespace pumice

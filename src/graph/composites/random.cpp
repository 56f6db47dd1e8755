// Random numbers, by Threefry-2x32 (Salmon et al., 2011), which needs only 32-bit sums, shifts and exclusive ors.
#include "graph/composites/random.hpp"

#include <array>
#include <numbers>

#include "graph/composites/shapes.hpp"
#include "graph/source.hpp"

namespace pumice {
namespace {

// The fewest that pass BigCrush.
constexpr int kRounds = 13;

Words draw_words(Builder& builder, const Shape& shape, const RandomStream& stream) {
  if (builder.is_region()) throw NeedsHost{};
  const Value run = stream.key ? *stream.key : builder.add(op::Seed{}, {});
  const Value name = builder.scalar(DType::kU32, stream.name);
  const Words key = stream.seed ? Words{builder.scalar(DType::kU32, *stream.seed), name ^ take(run, 0, 3)}
                                : Words{take(run, 0, 0), name ^ take(run, 0, 1)};
  return random_words(key, shape, take(run, 0, 2));
}

Value to_fraction(Value word) { return cast(binary(ScalarOp::kShiftRight, word, 8), DType::kF32) * 0x1p-24; }

}  // namespace

Words threefry(const Words& key, Words x, int rounds) {
  constexpr std::array kRotations{13, 15, 26, 6, 17, 29, 16, 24};
  const std::array keys{key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  for (int round = 0;; ++round) {
    if (const int turn = round / 4; round % 4 == 0) x = {x[0] + keys[turn % 3], x[1] + (keys[(turn + 1) % 3] + turn)};
    if (round == rounds) return x;
    const int by = kRotations[round % 8];
    x[0] = x[0] + x[1];
    x[1] = (binary(ScalarOp::kShiftLeft, x[1], by) | binary(ScalarOp::kShiftRight, x[1], 32 - by)) ^ x[0];
  }
}

Words random_words(const Words& key, const Shape& shape, Value stream) {
  const Value places = reshape(stream.builder().iota(element_count(shape)), shape);
  return threefry(key, {cast(places, DType::kU32), stream}, kRounds);
}

Value random_uniform(Builder& builder, const Shape& shape, const RandomStream& stream) {
  return to_fraction(draw_words(builder, shape, stream)[0]);
}

// Box and Muller's transform. A GPU's logarithm of 1 may be a little above 0.
Value random_normal(Builder& builder, const Shape& shape, const RandomStream& stream) {
  const auto [radius, angle] = draw_words(builder, shape, stream);
  return sqrt(maximum(-2 * log(1 - to_fraction(radius)), 0)) * cos(2 * std::numbers::pi * to_fraction(angle));
}

}  // namespace pumice

// Random numbers. The bit generators give the same bits as XLA's.
#include <algorithm>
#include <array>
#include <utility>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/random.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

constexpr int kThreefryRounds = 20;

Words halves_of(Value x) { return {cast(x, DType::kU32), cast(binary(ScalarOp::kShiftRight, x, 32), DType::kU32)}; }
Value whole_of(Value low, Value high) {
  return cast(low, DType::kU64) | binary(ScalarOp::kShiftLeft, cast(high, DType::kU64), 32);
}

Value counting(Builder& builder, const Shape& shape) {
  return cast(reshape(builder.iota(element_count(shape)), shape), DType::kU64);
}
Value advanced(Value counter, const Size& count) { return counter + counter.builder().size_scalar(DType::kU64, count); }

Results draw(const OperationCall& call) {
  require<UnsupportedError>(!call.builder().is_region(),
                            "random numbers without a seed cannot be drawn in a loop or a branch");
  const Shape shape = call.known_shape(2);
  const DType dtype = call[0].dtype();
  const auto stream = [&] { return RandomStream{.seed = std::nullopt, .name = call.scope().progress().streams++}; };
  const std::string_view distribution = call.word("rng_distribution");
  require<ModelError>(distribution == "NORMAL" || distribution == "UNIFORM", "{:?} is no distribution", distribution);
  if (distribution == "NORMAL") {
    require_float(call[0]);
    return cast(
        widen(call[0]) + widen(call[1]) * cast(random_normal(call.builder(), shape, stream()), arithmetic_type(dtype)),
        dtype);
  }
  const auto fraction = [&] { return random_uniform(call.builder(), shape, stream()); };
  if (is_float(dtype)) {
    const Value x =
        cast(widen(call[0]) + (widen(call[1]) - widen(call[0])) * cast(fraction(), arithmetic_type(dtype)), dtype);
    return select(x < call[1], x, call[0]);  // rounding may have reached the upper bound
  }
  Value bits = call.builder().scalar(DType::kU64, 0);
  for (int taken = 0; taken < 64; taken += 24)
    bits = binary(ScalarOp::kShiftLeft, bits, 24) | cast(fraction() * 0x1p24, DType::kU64);
  return cast(cast(call[0], DType::kU64) + bits % (cast(call[1], DType::kU64) - cast(call[0], DType::kU64)), dtype);
}

// Gives the next state and the bits, of 32 or 64. The two words of a block go to two halves of one axis.
Values threefry_bits(Value key, Value counter, const Shape& shape, bool is_wide) {
  Builder& builder = key.builder();
  const auto blocks = [&](const Shape& sizes) {
    return threefry(halves_of(key), halves_of(counter + counting(builder, sizes)), kThreefryRounds);
  };
  if (is_wide) {
    const auto [low, high] = blocks(shape);
    return {stack({key, advanced(counter, element_count(shape))}, 0), whole_of(low, high)};
  }
  Shape half = shape.empty() ? Shape{1} : shape;
  const auto is_even = [](const Size& size) {
    return size.is_multiple_of(2) || Builder::require_static(size) % 2 == 0;
  };
  auto split = std::ranges::find_if(half, is_even);
  if (split == half.end()) split = std::ranges::max_element(half, {}, &Size::constant);
  const auto axis = static_cast<int>(split - half.begin());
  const Size length = std::exchange(*split, ceil_div(*split, 2));
  const auto [first, second] = blocks(half);
  const Value bits = slice(merge_axes(stack({first, second}, axis + 1), axis, axis + 2), axis, {0, length});
  return {stack({key, advanced(counter, element_count(half))}, 0), reshape(bits, shape)};
}

// Philox-4x32 with ten rounds (Salmon et al., 2011).
std::array<Value, 4> philox(Words key, std::array<Value, 4> x) {
  for (int round = 0; round < 10; ++round) {
    const auto [low0, high0] = halves_of(cast(x[0], DType::kU64) * 0xD2511F53);
    const auto [low1, high1] = halves_of(cast(x[2], DType::kU64) * 0xCD9E8D57);
    x = {high1 ^ x[1] ^ key[0], low1, high0 ^ x[3] ^ key[1], low0};
    key = {key[0] + 0x9E3779B9, key[1] + 0xBB67AE85};
  }
  return x;
}

// A state of two words has the key as the high half of its counter.
Values philox_bits(Value state, const Shape& shape, bool is_wide) {
  const Value key = take(state, 0, 0);
  const Value low = take(state, 0, 1);
  const Value high = take(state, 0, state.size(0) == 2 ? 0 : 2);
  const auto carried = [&](Value sum) { return high + cast(sum < low, DType::kU64); };
  const Size blocks = ceil_div(element_count(shape), is_wide ? 2 : 4);
  const Value counters = low + counting(state.builder(), {blocks});
  const auto [a, b] = halves_of(counters);
  const auto [c, d] = halves_of(carried(counters));
  const std::array words = philox(halves_of(key), {a, b, c, d});
  const Values columns =
      is_wide ? Values{whole_of(words[0], words[1]), whole_of(words[2], words[3])} : Values(words.begin(), words.end());
  Values next{key, advanced(low, blocks)};
  if (state.size(0) != 2) next.push_back(carried(next[1]));
  return {stack(next, 0), reshape(slice(flat(stack(columns, 1)), 0, {0, element_count(shape)}), shape)};
}

Results generate_bits(const OperationCall& call, const Shape& shape) {
  const Value state = call[0];
  const DType dtype = call.result_type(1).dtype;
  require<UnsupportedError>(state.dtype() == DType::kU64 && state.rank() == 1 && is_integer(dtype),
                            "the state must be a vector of u64, and the bits integers");
  Builder::require_static(state.size(0));
  const bool is_wide = size_of(dtype) == 8;
  const bool is_threefry = call.word("rng_algorithm") == "THREE_FRY";
  require<UnsupportedError>(!is_threefry || size_of(dtype) >= 4, "Threefry gives only words of 32 or 64 bits");
  const Values results = is_threefry ? threefry_bits(take(state, 0, 0), take(state, 0, 1), shape, is_wide)
                                     : philox_bits(state, shape, is_wide);
  return Values{results[0], cast(results[1], dtype)};
}

Results hash_pairs(const OperationCall& call) {
  const auto [first, second] = threefry({call[0], call[1]}, {call[2], call[3]}, kThreefryRounds);
  return Values{first, second};
}

constexpr auto kOperators = std::to_array<Operator>({
    {"rng", draw},
    {"rng_bit_generator", [](const OperationCall& call) { return generate_bits(call, call.result_shape(1)); }},
    {"@stablehlo.dynamic_rng_bit_generator",
     [](const OperationCall& call) { return generate_bits(call, call.known_shape(1)); }},
    {"@cu_threefry2x32_ffi", hash_pairs},
});

}  // namespace

std::span<const Operator> random_operators() { return kOperators; }

}  // namespace pumice::stablehlo

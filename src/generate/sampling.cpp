// The graphs that turn logits into tokens.
//
// top_k and top_p each keep a token if those that are likelier come to less than a limit: in number, or in probability.
// So each is a bound on how far a logit may lie below the greatest, and a few sums find it with no sort. A token is then
// drawn by a race of exponential variables, which unlike a running sum gives the same token when logits change a little.
#include "generate/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "base/integers.hpp"
#include "generate/graphs.hpp"
#include "graph/composites/bits.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/random.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::generate {
namespace {

// The largest top_k of Sampler::kFew.
constexpr int64_t kFewTokens = 64;
// The race is run among blocks of this many tokens, and then within one, so that it takes few random numbers.
constexpr int64_t kBlockTokens = 256;
constexpr int kThreefryRounds = 20;
// Beyond these, a factor of a logit could make a NaN from 0 or infinity.
constexpr double kLeastFactor = 1e-30;
constexpr double kGreatestFactor = 1e30;

// The fields of RowSettings, each [rows, 1].
struct SettingColumns {
  Value words;

  Value at(size_t offset, DType dtype) const {
    return bitcast(slice(words, 1, {static_cast<int64_t>(offset / sizeof(int32_t)), 1, 1}), dtype);
  }
  Value slot() const { return at(offsetof(RowSettings, slot), DType::kI32); }
  Value position() const { return at(offsetof(RowSettings, position), DType::kU32); }
  Words seed() const {
    return {at(offsetof(RowSettings, seed), DType::kU32), at(offsetof(RowSettings, seed) + 4, DType::kU32)};
  }
  Value inverse_temperature() const { return at(offsetof(RowSettings, inverse_temperature), DType::kF32); }
  Value top_k() const { return at(offsetof(RowSettings, top_k), DType::kF32); }
  Value top_p() const { return at(offsetof(RowSettings, top_p), DType::kF32); }
  Value min_p() const { return at(offsetof(RowSettings, min_p), DType::kF32); }
};

// Tokens with their order and their weights, both [rows, tokens].
struct Candidates {
  Candidates(Value logits, Value greatest, const SettingColumns& settings)
      : rank(bitcast(abs(greatest - logits), DType::kU32)),
        weight(exp((logits - greatest) * settings.inverse_temperature())) {}

  Value rank;    // the bits of a float that is not negative, which compare as it does
  Value weight;  // 1 for the likeliest

  // The sum of `terms` over the tokens that rank before each of `bounds`, which is [rows, n].
  Value total_before(Value bounds, Value terms) const {
    const Value is_before = unsqueeze(rank, {1}) < unsqueeze(bounds, {2});
    return squeeze(reduce(ScalarOp::kAdd, select(is_before, unsqueeze(terms, {1}), 0), {2}), {2});
  }
};

// Gives the greatest rank before which `terms` sum to less than `limit`, as [rows, 1].
using FindBound = std::function<Value(const Candidates&, Value terms, Value limit)>;

// A search by digits of so many bits. Each is a pass over the tokens, which tries all of the digit's values.
Value search_bound(int bits, const Candidates& tokens, Value terms, Value limit) {
  Builder& builder = limit.builder();
  const Value digits = cast(unsqueeze(builder.iota((1 << bits) - 1) + 1, {0}), DType::kU32);
  Value bound = broadcast_to(builder.scalar(DType::kU32, 0), limit.shape());
  for (int shift = 32 - bits; shift >= 0; shift -= bits) {
    const Value tried = bound + digits * std::ldexp(1, shift);
    bound = reduce(ScalarOp::kMax, select(tokens.total_before(tried, terms) < limit, tried, bound), {1});
  }
  return bound;
}

// For a few tokens, it is less work to try the rank of each.
Value try_each_bound(const Candidates& tokens, Value terms, Value limit) {
  return reduce(ScalarOp::kMax, select(tokens.total_before(tokens.rank, terms) < limit, tokens.rank, 0), {1});
}

// The last rank that top_k and then top_p keep.
Value last_kept_rank(const Candidates& tokens, const SettingColumns& settings, bool has_top_k, const FindBound& find) {
  Value weight = tokens.weight;
  std::optional<Value> by_count;
  if (has_top_k) {
    by_count = find(tokens, broadcast_to(scalar_like(weight, 1), weight.shape()), settings.top_k());
    weight = select(tokens.rank <= *by_count, weight, 0);
  }
  const Value by_weight = find(tokens, weight, settings.top_p() * reduce(ScalarOp::kAdd, weight, {1}));
  return by_count ? select(settings.top_p() < 1, minimum(*by_count, by_weight), *by_count) : by_weight;
}

// The position of an element of each row, with a probability in proportion to its weight.
Value race(Value weights, const SettingColumns& settings, const Size& first_counter) {
  const Value counter = cast(positions(weights, 1) + index_scalar(weights.builder(), first_counter), DType::kU32);
  const Value word = threefry(settings.seed(), {settings.position(), counter}, kThreefryRounds)[0];
  const Value uniform = (cast(shifted_right(word, 9), DType::kF32) + 0.5) * 0x1p-23;
  return position_of_extreme(ScalarOp::kMax, weights / -log1p(-uniform), 1, false);
}

Value draw_by_weight(Value weights, const SettingColumns& settings) {
  const Size count = ceil_div(weights.size(1), kBlockTokens);
  const Value padded = pad_or_crop(weights, 1, 0, count * kBlockTokens - weights.size(1));
  const Value blocks = split_axis(padded, 1, {count, kBlockTokens});
  const Value block = race(squeeze(reduce(ScalarOp::kAdd, blocks, {2}), {2}), settings, 0);
  const Value place = squeeze(block + positions(block, 0) * index_scalar(block.builder(), count), {1});
  const Value members = gather(merge_axes(blocks, 0, 2), place, 0, op::Gather::Bounds::kClamped);
  return block * kBlockTokens + race(members, settings, count);
}

Value draw_token(Sampler sampler, Value logits, Value greatest, const SettingColumns& settings, int digit_bits) {
  const Candidates all(logits, greatest, settings);
  Value is_kept = all.weight >= settings.min_p();
  if (sampler == Sampler::kFew) {
    const Candidates few(top_k(logits, 1, min(kFewTokens, logits.size(1)), true).values, greatest, settings);
    is_kept = is_kept & (all.rank <= last_kept_rank(few, settings, true, try_each_bound));
  } else if (sampler != Sampler::kUnranked) {
    const FindBound search = std::bind_front(search_bound, digit_bits);
    is_kept = is_kept & (all.rank <= last_kept_rank(all, settings, sampler == Sampler::kGeneral, search));
  }
  // A GPU's exp(0) may fall short of a min_p of 1.
  return draw_by_weight(select(is_kept | equal(all.rank, 0), all.weight, 0), settings);
}

}  // namespace

std::vector<Sampler> samplers_for(const Target& target) {
  std::vector samplers{Sampler::kGreedy, Sampler::kUnranked, Sampler::kNucleus, Sampler::kGeneral};
  if (target.is_serial) samplers.push_back(Sampler::kFew);
  return samplers;
}

Sampler choose_sampler(const SamplingOptions& options, int64_t vocabulary, const Target& target) {
  if (options.temperature == 0) return Sampler::kGreedy;
  if (options.top_k == 0 || options.top_k >= vocabulary) return options.top_p < 1 ? Sampler::kNucleus : Sampler::kUnranked;
  return options.top_k <= kFewTokens && target.is_serial ? Sampler::kFew : Sampler::kGeneral;
}

RowSettings RowSettings::of(const Draw& draw, int64_t position) {
  const SamplingOptions& options = draw.sampling;
  const uint64_t seed = options.seed.value();
  const double temperature = std::clamp(options.temperature, kLeastFactor, kGreatestFactor);
  return {.slot = draw.slot,
          .position = static_cast<int32_t>(position),
          .seed = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)},
          .inverse_temperature = static_cast<float>(1 / temperature),
          .top_k = static_cast<float>(options.top_k),
          .top_p = static_cast<float>(options.top_p),
          .min_p = static_cast<float>(options.min_p)};
}

std::shared_ptr<const Source> sampler_source(Sampler sampler, int64_t vocabulary, const TensorInfo& slots,
                                             const Target& target) {
  // Wider digits compare more, and save launches.
  const int digit_bits = target.is_serial ? 1 : 4;
  const auto build = [=](Builder& /*builder*/, const std::vector<Value>& given) -> std::vector<Value> {
    const Value logits = given[0];
    const SettingColumns settings{given[1]};
    const Value greatest = reduce(ScalarOp::kMax, logits, {1});
    const Value best = select(equal(logits, greatest), positions(logits, 1), kMaxElements);
    Value token = reduce(ScalarOp::kMin, select(is_nan(logits), kNoToken, best), {1});
    const Value is_valid = (token >= 0) & (abs(greatest) < INFINITY);
    if (sampler != Sampler::kGreedy) token = draw_token(sampler, logits, greatest, settings, digit_bits);
    token = flat(select(is_valid, token, kNoToken));
    return {token, scatter(given[2], flat(settings.slot()), token, 0)};
  };
  return source_with_states({{"logits", DType::kF32, std::vector<Dimension>{"rows", vocabulary}},
                             {"settings", DType::kI32, std::vector<Dimension>{"rows", kSettingsWords}}},
                            {{"tokens", DType::kI32, std::vector<Dimension>{"rows"}}}, {&slots, 1}, build);
}

std::shared_ptr<const Source> penalty_source(int64_t vocabulary, const TensorInfo& slots) {
  const auto build = [=](Builder& builder, const std::vector<Value>& given) -> std::vector<Value> {
    const Value logits = given[0], penalty = unsqueeze(given[1], {1});
    const Value latest = unsqueeze(resolve_tokens(given[3], given[4]), {1});
    const Value words = gather(given[2], builder.iota(vocabulary) / kTokensPerWord, 1, op::Gather::Bounds::kClamped);
    const Value token = positions(logits, 1);
    const Value bit = binary(ScalarOp::kShiftRight, words, cast(token % kTokensPerWord, DType::kU32)) & 1;
    const Value penalized = select(logits < 0, logits * penalty, logits / penalty);
    return {select(equal(bit, 1) | equal(token, latest), penalized, logits), given[4]};
  };
  const TensorInfo logits{"logits", DType::kF32, std::vector<Dimension>{"rows", vocabulary}};
  return source_with_states({logits,
                             {"penalty", DType::kF32, std::vector<Dimension>{"rows"}},
                             {"seen", DType::kU32, std::vector<Dimension>{"rows", ceil_div(vocabulary, kTokensPerWord)}},
                             {"tokens", DType::kI32, std::vector<Dimension>{"rows"}}},
                            {logits}, {&slots, 1}, build);
}

}  // namespace pumice::generate

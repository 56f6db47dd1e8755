// The graphs that turn logits into tokens.
//
// top_k and top_p each keep a token if those that are likelier come to less than a limit: in number, or in probability.
// So each is a bound on how far a logit may lie below the greatest, as min_p is, and a few sums find it with no sort.
//
// A token is then drawn by a race: each runner has a random time, exponentially distributed, which its weight divides.
// Unlike a running sum, that gives the same token when the logits change a little. Blocks of tokens race first, and
// then the tokens of one, so a draw takes so few random numbers that the host supplies them.
#include "generate/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/integers.hpp"
#include "generate/graphs.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::generate {
namespace {

// A CPU selects this many of the likeliest tokens in about the time of one pass over all.
constexpr int64_t kFewTokens = 128;
// A GPU's search tries the 15 values of a digit at once, which compares more and saves launches.
constexpr int kWideDigitBits = 4;
constexpr int64_t kBlockTokens = 256;
// Beyond these, a factor of a logit could make a NaN from 0 or infinity.
constexpr double kLeastFactor = 1e-30;
constexpr double kGreatestFactor = 1e30;

// The columns of the input "settings".
enum Setting : uint8_t { kInverseTemperature, kTopK, kTopP, kWidestGap, kSettingCount };

Value column(Value settings, Setting setting) { return slice(settings, 1, {int64_t{setting}, 1, 1}); }

int64_t count_runners(Sampler sampler, int64_t vocabulary) {
  return sampler == Sampler::kGreedy ? 1 : ceil_div(vocabulary, kBlockTokens) + kBlockTokens;
}

// The number at `index` in the sequence of SplitMix64 (Steele et al., 2014) that starts from `state`.
uint64_t split_mix(uint64_t state, uint64_t index) {
  uint64_t x = state + (index + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// The bits of a float that is not negative compare as it does.
Value as_rank(Value gap) { return bitcast(abs(gap), DType::kU32); }

// Tokens with their order and their weights, both [rows, tokens].
struct Candidates {
  static Candidates of(Value logits, Value greatest, Value settings) {
    return {as_rank(greatest - logits), exp((logits - greatest) * column(settings, kInverseTemperature))};
  }

  Value rank;    // 0 for the likeliest
  Value weight;  // 1 for the likeliest

  Value weight_up_to(Value last_rank) const { return select(rank <= last_rank, weight, 0); }

  // The sum of `terms` over the tokens that rank before each of `bounds`, which is [rows, n].
  Value total_before(Value bounds, Value terms) const {
    if (bounds.size(1) == 1) return reduce(ScalarOp::kAdd, select(rank < bounds, terms, 0), {1});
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
Value last_kept_rank(const Candidates& tokens, Value settings, bool has_top_k, const FindBound& find) {
  const Value top_p = column(settings, kTopP);
  const auto by_weight = [&](Value weight) {
    return find(tokens, weight, top_p * reduce(ScalarOp::kAdd, weight, {1}));
  };
  if (!has_top_k) return by_weight(tokens.weight);
  const Value ones = broadcast_to(scalar_like(tokens.weight, 1), tokens.weight.shape());
  const Value by_count = find(tokens, ones, column(settings, kTopK));
  return select(top_p < 1, minimum(by_count, by_weight(tokens.weight_up_to(by_count))), by_count);
}

// The nucleus is mostly among the few likeliest tokens, and a CPU can see whether it is before it searches.
Value last_of_nucleus(const Candidates& all, const Candidates& few, Value top_p) {
  Builder& builder = top_p.builder();
  const Value limit = top_p * reduce(ScalarOp::kAdd, all.weight, {1});
  const Value is_short = cast(reduce(ScalarOp::kAdd, few.weight, {1}) < limit, DType::kI32);
  const std::vector operands{reshape(reduce(ScalarOp::kMax, is_short, {0}), {}) > 0, all.rank, all.weight, limit,
                             try_each_bound(few, few.weight, limit)};
  const auto branch = [&](bool searches) {
    Builder region = builder.nested();
    std::vector<Value> given;
    for (const Value operand : std::span(operands).subspan(1)) given.push_back(region.parameter(operand.type()));
    const Value bound = searches ? search_bound(1, {given[0], given[1]}, given[1], given[2]) : given[3];
    return std::move(region).finish({bound});
  };
  return builder.add(op::If{}, operands, {branch(true), branch(false)})[0];
}

// The position of an element of each row, with a probability in proportion to its weight.
Value race(Value weights, Value times, const Size& first_runner) {
  return position_of_extreme(ScalarOp::kMax, weights / slice(times, 1, {first_runner, weights.size(1), 1}), 1, false);
}

Value draw_token(Sampler sampler, Value logits, Value greatest, Value settings, Value times, bool is_serial) {
  Value last_rank = as_rank(column(settings, kWidestGap));
  const Candidates all = Candidates::of(logits, greatest, settings);
  const auto few = [&] {
    return Candidates::of(top_k(logits, 1, min(kFewTokens, logits.size(1)), true).values, greatest, settings);
  };
  if (sampler == Sampler::kFew) {
    last_rank = minimum(last_rank, last_kept_rank(few(), settings, true, try_each_bound));
  } else if (sampler == Sampler::kNucleus && is_serial) {
    last_rank = minimum(last_rank, last_of_nucleus(all, few(), column(settings, kTopP)));
  } else if (sampler != Sampler::kUnranked) {
    const FindBound search = std::bind_front(search_bound, is_serial ? 1 : kWideDigitBits);
    last_rank = minimum(last_rank, last_kept_rank(all, settings, sampler == Sampler::kGeneral, search));
  }
  const auto weigh = [&](Value some) { return Candidates::of(some, greatest, settings).weight_up_to(last_rank); };

  const Size count = ceil_div(logits.size(1), kBlockTokens);
  const Value padded = pad(logits, {0, 0}, {0, count * kBlockTokens - logits.size(1)}, scalar_like(logits, -INFINITY));
  const Value totals = reduce(ScalarOp::kAdd, split_axis(weigh(padded), 1, {count, kBlockTokens}), {2});
  const Value block = race(squeeze(totals, {2}), times, 0);
  const Value place = flat(block + positions(block, 0) * index_scalar(block.builder(), count));
  const Value blocks = reshape(padded, {logits.size(0) * count, kBlockTokens});
  return block * kBlockTokens + race(weigh(gather(blocks, place, 0, op::Gather::Bounds::kClamped)), times, count);
}

}  // namespace

std::vector<Sampler> samplers_for(const Target& target) {
  std::vector samplers{Sampler::kGreedy, Sampler::kUnranked, Sampler::kNucleus, Sampler::kGeneral};
  if (target.is_serial) samplers.push_back(Sampler::kFew);
  return samplers;
}

Sampler choose_sampler(const SamplingOptions& options, int64_t vocabulary, const Target& target) {
  if (options.temperature == 0) return Sampler::kGreedy;
  if (options.top_k == 0 || options.top_k >= vocabulary)
    return options.top_p < 1 ? Sampler::kNucleus : Sampler::kUnranked;
  return options.top_k <= kFewTokens && target.is_serial ? Sampler::kFew : Sampler::kGeneral;
}

SamplerInputs::SamplerInputs(Sampler sampler, int64_t rows, int64_t vocabulary)
    : runners_(count_runners(sampler, vocabulary)),
      slots_(rows, op::Scatter::kNowhere),
      settings_(rows * kSettingCount),
      times_(rows * runners_, 1) {}

void SamplerInputs::set(int64_t row, const Draw& draw, int64_t position) {
  const SamplingOptions& options = draw.sampling;
  const double temperature = std::clamp(options.temperature, kLeastFactor, kGreatestFactor);
  slots_[row] = draw.slot;
  float* settings = &settings_[row * kSettingCount];
  settings[kInverseTemperature] = static_cast<float>(1 / temperature);
  settings[kTopK] = static_cast<float>(options.top_k);
  settings[kTopP] = static_cast<float>(options.top_p);
  settings[kWidestGap] = static_cast<float>(options.min_p > 0 ? -temperature * std::log(options.min_p) : 1e38);

  const uint64_t state = split_mix(split_mix(options.seed.value(), 0), position);
  for (int64_t runner = 0; runner < runners_; ++runner) {
    const double uniform = (static_cast<double>(split_mix(state, runner) >> 12) + 0.5) * 0x1p-52;  // never 0 or 1
    times_[row * runners_ + runner] = static_cast<float>(-std::log(uniform));
  }
}

std::vector<Input> SamplerInputs::with_logits(const Array& logits) const {
  const int64_t rows = std::ssize(slots_);
  return {{"logits", logits},
          {"settings", HostView(std::span(settings_), {rows, kSettingCount})},
          {"times", HostView(std::span(times_), {rows, runners_})},
          {"destinations", HostView(std::span(slots_), {rows})}};
}

std::shared_ptr<const Source> sampler_source(Sampler sampler, int64_t vocabulary, const TensorInfo& slots,
                                             const Target& target) {
  const auto build = [=, is_serial = target.is_serial](Builder& /*builder*/,
                                                       const std::vector<Value>& given) -> std::vector<Value> {
    const Value logits = given[0], settings = given[1], times = given[2], destinations = given[3];
    const Value greatest = reduce(ScalarOp::kMax, select(is_nan(logits), INFINITY, logits), {1});
    const Value drawn =
        sampler == Sampler::kGreedy
            ? reduce(ScalarOp::kMin, select(equal(logits, greatest), positions(logits, 1), kMaxElements), {1})
            : draw_token(sampler, logits, greatest, settings, times, is_serial);
    const Value token = flat(select(abs(greatest) < INFINITY, drawn, kNoToken));
    return {token, scatter(given[4], destinations, token, 0)};
  };
  return source_with_states({{"logits", DType::kF32, Dimensions{"rows", vocabulary}},
                             {"settings", DType::kF32, Dimensions{"rows", int64_t{kSettingCount}}},
                             {"times", DType::kF32, Dimensions{"rows", count_runners(sampler, vocabulary)}},
                             {"destinations", DType::kI32, Dimensions{"rows"}}},
                            {{"tokens", DType::kI32, Dimensions{"rows"}}}, {&slots, 1}, build);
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
  const TensorInfo logits{"logits", DType::kF32, Dimensions{"rows", vocabulary}};
  return source_with_states({logits,
                             {"penalty", DType::kF32, Dimensions{"rows"}},
                             {"seen", DType::kU32, Dimensions{"rows", ceil_div(vocabulary, kTokensPerWord)}},
                             {"tokens", DType::kI32, Dimensions{"rows"}}},
                            {logits}, {&slots, 1}, build);
}

}  // namespace pumice::generate

// Rotary position embeddings (RoPE).
#include "formats/language/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/check.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::language {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

std::vector<float> frequencies_with(std::span<const float> periods, std::span<const double> factors) {
  require<ModelError>(factors.size() == periods.size(), "RoPE has {} factors for {} pairs", factors.size(),
                      periods.size());
  std::vector<float> frequencies;
  for (const double factor : factors) {
    require<ModelError>(factor > 0, "RoPE has the factor {}", factor);
    frequencies.push_back(1 / (static_cast<float>(factor) * periods[frequencies.size()]));
  }
  return frequencies;
}

}  // namespace

Rotary::Rotary(double base, int64_t size, int64_t head_size) : base(base) {
  require<ModelError>(size > 0 && size % 2 == 0 && size <= head_size, "RoPE cannot rotate {} of a head's {} elements",
                      size, head_size);
  for (int64_t element = 0; element < size; element += 2) {
    const float exponent = static_cast<float>(element) / static_cast<float>(size);
    periods.push_back(static_cast<float>(std::pow(base, double{exponent})));
    frequencies.push_back(1 / periods.back());
  }
}

void Rotary::divide(double factor) {
  for (float& frequency : frequencies) frequency /= static_cast<float>(factor);
}

void Rotary::divide(std::span<const double> factors) { frequencies = frequencies_with(periods, factors); }

void Rotary::scale(const Llama3& scaling) {
  const auto& [factor, low, high, original_context] = scaling;
  for (float& frequency : frequencies) {
    const double turns = original_context * frequency / kTurn;
    if (turns >= high) continue;
    const double kept = turns <= low ? 0 : (turns - low) / (high - low);
    frequency = static_cast<float>((1 - kept) * frequency / factor + kept * frequency);
  }
}

void Rotary::scale(const Yarn& scaling) {
  require<ModelError>(base > 1, "YaRN needs a base above 1, but has {}", base);
  const auto pairs = static_cast<double>(periods.size());
  const auto pair_with = [&](double turns) {
    return pairs * std::log(scaling.original_context / (turns * kTurn)) / std::log(base);
  };
  double first = pair_with(scaling.high_turns);
  double last = pair_with(scaling.low_turns);
  first = std::max(scaling.rounds_ends ? std::floor(first) : first, 0.0);
  last = std::min(scaling.rounds_ends ? std::ceil(last) : last, 2 * pairs - 1);
  const double width = first == last ? 0.001 : last - first;
  for (size_t pair = 0; pair < periods.size(); ++pair) {
    const double scaled = std::clamp((static_cast<double>(pair) - first) / width, 0.0, 1.0);
    frequencies[pair] = static_cast<float>(frequencies[pair] * (1 - scaled + scaled / scaling.factor));
  }
}

void Rotary::scale(const LongRope& scaling) {
  frequencies = frequencies_with(periods, scaling.short_factors);
  long_frequencies = frequencies_with(periods, scaling.long_factors);
  short_context = scaling.original_context;
}

// A table would take 64 MB for 131,072 positions, and would set a limit to them. Kernels reduce any angle exactly.
Rotary::Angles Rotary::at(Value positions, std::optional<int64_t> context) const {
  const auto constant = [&](const std::vector<float>& numbers) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(numbers));
    return positions.builder().constant({DType::kF32, {std::ssize(numbers)}, {bytes.begin(), bytes.end()}});
  };
  const Value places = unsqueeze(with_rank(positions, 2), {1, 3});
  Value chosen = constant(frequencies);
  if (!long_frequencies.empty() && !context) {
    const Value is_long = reduce(ScalarOp::kMax, places, {2}) >= static_cast<double>(short_context);
    chosen = select(is_long, constant(long_frequencies), chosen);
  } else if (!long_frequencies.empty() && *context > short_context) {
    chosen = constant(long_frequencies);
  }
  const Value angles = cast(places, DType::kF32) * chosen;
  const auto amplified = [&](Value x) { return amplitude == 1 ? x : x * amplitude; };
  return {amplified(cos(angles)), amplified(sin(angles))};
}

double yarn_amplitude(double factor, double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); }

double longrope_amplitude(double factor, int64_t original_context) {
  if (factor <= 1 || original_context <= 1) return 1;
  return std::sqrt(1 + std::log(factor) / std::log(static_cast<double>(original_context)));
}

}  // namespace pumice::language

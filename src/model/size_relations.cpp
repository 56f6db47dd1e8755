// Guesses how the sizes of a call follow from a few symbols, from the sizes of earlier calls.
#include "model/size_relations.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <optional>

namespace pumice::model {
namespace {

// Products are tried among only the first few terms, which keeps the search short for any number of sizes.
constexpr size_t kMaxFactors = 16;

// An expression, and its value in each call.
struct Formula {
  Size size;
  Observations values;
};

Formula combine(const Formula& a, const Formula& b, const auto& operation) {
  Formula result{operation(a.size, b.size), a.values};
  std::ranges::transform(a.values, b.values, result.values.begin(), operation);
  return result;
}

bool is_uniform(const Observations& values) { return std::ranges::count(values, values[0]) == std::ssize(values); }

// The `factor` for which `values` are `factor * units`.
std::optional<int64_t> common_factor(const Observations& values, const Observations& units) {
  const size_t place = std::ranges::find_if(units, [](int64_t unit) { return unit != 0; }) - units.begin();
  const int64_t factor = place < units.size() ? values[place] / units[place] : 0;
  const auto fits = [&](int64_t value, int64_t unit) { return value % factor == 0 && value / factor == unit; };
  return factor != 0 && std::ranges::equal(values, units, fits) ? std::optional(factor) : std::nullopt;
}

class Relations {
 public:
  explicit Relations(int first_symbol) : next_symbol_(first_symbol) {}

  // Smaller numbers must come first, since larger ones are explained by them.
  Size explain(const Observations& values) {
    for (const Formula& unit : units_) {
      if (const std::optional<int64_t> factor = common_factor(values, unit.values)) return unit.size * *factor;
    }
    for (const Formula& symbol : symbols_) {
      const Observations offsets = combine({0, values}, symbol, std::minus()).values;
      if (is_uniform(offsets)) return add_factor(shifted(symbol, offsets[0]));
    }
    for (const Formula& symbol : symbols_) {
      for (const int64_t shift : {-1, 1, -2, 2}) {  // as where the last row of a matrix starts: width * (rows - 1)
        const Formula unit = shifted(symbol, shift);
        if (const std::optional<int64_t> factor = common_factor(values, unit.values)) return add_factor(unit) * *factor;
      }
    }
    const int64_t sign = values.back() < 0 ? -1 : 1;
    Formula& symbol = symbols_.emplace_back(0, values);
    for (int64_t& value : symbol.values) value *= sign;
    symbol.size = symbol.values.back() < 2 ? symbol.values.back() : Size::symbol(next_symbol_++);
    return add_factor(symbol) * sign;
  }

 private:
  static Formula shifted(const Formula& formula, int64_t shift) {
    return combine(formula, {shift, Observations(formula.values.size(), shift)}, std::plus());
  }

  Size add_factor(const Formula& factor) {
    units_.push_back(factor);
    if (factors_.size() == kMaxFactors) return factor.size;
    factors_.push_back(factor);
    for (const Formula& other : factors_) units_.push_back(combine(factor, other, std::multiplies()));
    return factor.size;
  }

  int next_symbol_;
  std::vector<Formula> symbols_;
  std::vector<Formula> factors_;  // symbols, and those with a shift that a number has needed
  std::vector<Formula> units_;    // each factor, and each product of two
};

}  // namespace

std::vector<Size> relate_sizes(std::span<const Observations> numbers, int first_symbol) {
  const auto is_size = [](int64_t value) { return value > -kMaxElements && value < kMaxElements; };
  const auto add_magnitude = [](int64_t sum, int64_t value) { return sum + std::abs(value); };
  std::map<std::pair<int64_t, Observations>, std::vector<size_t>> places;  // the smallest first
  std::vector<Size> sizes;
  for (Observations values : numbers) {
    sizes.emplace_back(values.back());
    if (is_uniform(values) || !is_size(values.back())) continue;
    for (int64_t& value : values) value = std::clamp(value, -kMaxElements, kMaxElements);
    const int64_t magnitude = std::accumulate(values.begin(), values.end(), int64_t{0}, add_magnitude);
    places[{magnitude, std::move(values)}].push_back(sizes.size() - 1);
  }
  Relations relations(first_symbol);
  for (const auto& [key, indices] : places) {
    const Size size = relations.explain(key.second);
    if (std::abs(key.second.back()) < 2) continue;
    for (const size_t index : indices) sizes[index] = size;
  }
  return sizes;
}

}  // namespace pumice::model

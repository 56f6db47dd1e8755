// Which sizes share their kernels and recordings.
#include "compile/buckets.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/check.hpp"

namespace pumice::compile {
namespace {

constexpr size_t kMaxPreparedBuckets = 256;

// Two buckets to each doubling, and four from 64 up, where slack begins to cost memory. Up to 4, sizes are exact.
Interval bucket_of(int64_t size) {
  if (size == 0) return {0, 0};
  const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size - 1)));
  const int64_t width = std::max<int64_t>(1, octave / (octave < 64 ? 2 : 4));
  const int64_t high = round_up(size, width);
  return {high - width + 1, std::min(high, kMaxElements)};
}

// What is prepared at load comes in the few classes that kernels are chosen by.
Interval wide_bucket_of(int64_t size, int64_t limit) {
  const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size - 1)));
  const Interval bucket = size == 1     ? Interval{1, 1}
                          : size <= 32  ? Interval{2, 32}
                          : size <= 128 ? Interval{33, 128}
                                        : Interval{octave + 1, 2 * octave};
  return {bucket.low, std::min(bucket.high, limit)};
}

// The most elements in any tensor or step, and the most bytes in any tensor.
std::pair<int64_t, uint64_t> largest(const plan::Plan& plan, plan::Capacity capacity) {
  int64_t elements = 0;
  uint64_t bytes = 0;
  for (const plan::Tensor& tensor : plan.tensors) {
    elements = std::max(elements, tensor.elements.bounds(capacity).high);
    bytes = std::max(bytes, plan::reserved_bytes(tensor, capacity));
  }
  for (const plan::Segment& segment : plan.segments) {
    for (const plan::Step& step : segment)
      elements = std::max(elements, (step.rows * step.columns).bounds(capacity).high);
  }
  return {elements, bytes};
}

bool mentions(const Size& size, const std::vector<bool>& symbols) {
  bool is_found = false;
  for_each_symbol(size, [&](int symbol) { is_found = is_found || symbols[symbol]; });
  return is_found;
}

// Calls `visit(symbol, bound)` where a guard ties a bare symbol to an expression, as a mask's length is.
void for_each_follower(std::span<const Guard> guards, const auto& visit) {
  const auto follow = [&](const Size& leader, const Size& follower) {
    if (follower.is_constant()) return;
    const Size::Atom& atom = follower.terms()[0].factors[0];
    if (atom.kind == Size::Atom::Kind::kSymbol && follower == Size::symbol(atom.symbol)) visit(atom.symbol, leader);
  };
  for (const Guard& guard : guards) {
    follow(guard.left, guard.right);
    follow(guard.right, guard.left);
  }
}

// The symbols that change with each call of a model whose state grows: its lengths, and those that follow them.
std::vector<bool> growing_symbols(const plan::Plan& plan, std::span<const Guard> guards, size_t count) {
  std::vector<bool> lengths(count);
  for (const plan::State& state : plan.states) {
    if (state.cache && !state.before.shape[state.cache->axis].is_constant())
      lengths[state.before.shape[state.cache->axis].symbol_index()] = true;
  }
  std::vector<bool> growing = lengths;
  for_each_follower(guards, [&](int symbol, const Size& leader) {
    if (mentions(leader, lengths)) growing[symbol] = true;
  });
  return growing;
}

// Whether no state's size depends on the symbol.
bool is_apart(const plan::Plan& plan, int symbol) {
  std::vector<bool> only(plan.tensors[plan::Plan::kSymbols].elements.constant());
  only[symbol] = true;
  return std::ranges::none_of(plan.states, [&](const plan::State& state) {
    return mentions(element_count(state.after.shape), only) || mentions(plan.tensors[state.tensor].elements, only) ||
           (state.cache && state.cache->offset_symbol == symbol);
  });
}

std::vector<Interval> buckets_around(const plan::Plan& plan, const SizeOutlook& outlook,
                                     std::span<const int64_t> symbols) {
  const std::vector<bool> growing = growing_symbols(plan, outlook.guards, symbols.size());
  std::vector<bool> is_wide(symbols.size());
  std::vector<Interval> capacity;
  for (size_t i = 0; i < symbols.size(); ++i) {
    is_wide[i] = !growing[i] && i < outlook.limits.size() && symbols[i] > 0 && symbols[i] <= outlook.limits[i];
    capacity.push_back(is_wide[i] ? wide_bucket_of(symbols[i], outlook.limits[i]) : bucket_of(symbols[i]));
  }
  const auto widen = [&](int symbol, int64_t top) { capacity[symbol] = {1, std::max(top, symbols[symbol])}; };

  // One recording serves a cache until it is full.
  for (const plan::State& state : plan.states) {
    if (!state.cache) continue;
    const int64_t entries = state.cache->capacity().evaluate(symbols);
    capacity[state.cache->capacity_symbol] = {symbols[state.cache->capacity_symbol],
                                              symbols[state.cache->capacity_symbol]};
    if (state.cache->offset_symbol) widen(*state.cache->offset_symbol, entries);
    if (const Size& length = state.before.shape[state.cache->axis]; !length.is_constant()) {
      widen(length.symbol_index(), entries - 1);
      is_wide[length.symbol_index()] = true;
      // No guard ties a mask that is only indexed. An input that is just as long as the state will be is taken for one.
      for (int symbol = 0; symbol < std::ssize(symbols); ++symbol) {
        if (symbols[symbol] == state.cache->end.evaluate(symbols) && is_apart(plan, symbol)) widen(symbol, entries);
      }
    }
  }
  for_each_follower(outlook.guards, [&](int symbol, const Size& leader) {
    if (!is_wide[symbol] && mentions(leader, is_wide)) widen(symbol, leader.bounds(capacity).high);
  });
  return capacity;
}

}  // namespace

std::vector<Interval> choose_capacity(const plan::Plan& plan, const SizeOutlook& outlook,
                                      std::span<const int64_t> symbols, const Target& target) {
  std::vector<Interval> capacity = buckets_around(plan, outlook, symbols);
  if (const auto [elements, bytes] = largest(plan, capacity);
      elements <= kMaxElements && bytes <= target.max_buffer_bytes)
    return capacity;

  std::ranges::transform(symbols, capacity.begin(), [](int64_t size) { return Interval{size, size}; });
  const int64_t elements = largest(plan, capacity).first;
  require<InputError>(elements <= kMaxElements, "inputs of these sizes need a tensor of {} elements; the most is {}",
                      elements, kMaxElements);
  return capacity;
}

std::vector<std::vector<int64_t>> sizes_to_prepare(const plan::Plan& plan, const SizeOutlook& outlook) {
  const std::vector<bool> growing = growing_symbols(plan, outlook.guards, outlook.limits.size());
  std::vector<std::vector<int64_t>> all{std::vector<int64_t>(outlook.limits.size(), 1)};
  for (size_t symbol = 0; symbol < outlook.limits.size(); ++symbol) {
    const int64_t limit = outlook.limits[symbol];
    if (limit == 0 || growing[symbol]) continue;
    for (std::vector<int64_t>& sizes : std::exchange(all, {})) {
      for (sizes[symbol] = limit; sizes[symbol] > 0; sizes[symbol] = wide_bucket_of(sizes[symbol], limit).low - 1)
        all.push_back(sizes);
    }
    require<InputError>(all.size() <= kMaxPreparedBuckets, "max_dims covers over {} classes of sizes",
                        kMaxPreparedBuckets);
  }
  std::erase_if(all, [&](const std::vector<int64_t>& sizes) {
    std::vector<Interval> ranges(sizes.size(), {1, kMaxElements});
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (outlook.limits[i] > 0 && !growing[i]) ranges[i] = wide_bucket_of(sizes[i], outlook.limits[i]);
    }
    return std::ranges::any_of(outlook.guards, [&](const Guard& guard) {  // that no sizes in the bucket could meet
      const Interval excess = (guard.left - guard.right).bounds(ranges);
      return excess.low > 0 || (guard.kind == Guard::Kind::kEqual && excess.high < 0);
    });
  });
  return all;
}

}  // namespace pumice::compile

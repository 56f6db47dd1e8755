// State: parameters and results that share a tensor, which stays on the device from call to call.
#include "plan/state.hpp"

#include <algorithm>
#include <utility>

namespace pumice::plan {
namespace {

// What a call does to a state along one axis: it extends it to `end`, and then drops the first `dropped` places.
struct Movement {
  int axis = 0;
  Size end;
  Size dropped;
};

std::optional<Movement> find_append(const Graph& graph, std::span<const int> uses, Ref parameter, Ref result) {
  const auto* slice = graph[result].as<op::Slice>();
  const bool scatters = graph[result].as<op::Scatter>() && uses[graph[result].operands[0].node] == 1;
  const Node& whole = graph[slice || scatters ? graph[result].operands[0] : result];
  const auto* concat = whole.as<op::Concat>();
  if (!concat || whole.operands[0] != parameter) return std::nullopt;
  const Shape& shape = whole.types[0].shape;
  Movement movement{concat->axis, shape[concat->axis], 0};
  for (int axis = 0; slice && axis < std::ssize(shape); ++axis) {
    const auto& [start, count, step] = slice->ranges[axis];
    if (step != 1 || (axis != concat->axis && count != shape[axis])) return std::nullopt;
    if (axis == concat->axis) movement.dropped = start;
  }
  return movement;
}

// The first call fills a state that is empty along one axis, and the next is likely to append there.
std::optional<Movement> find_first_fill(const TensorType& before, const TensorType& after) {
  if (before.rank() != after.rank() || std::ranges::count(before.shape, Size(0)) != 1) return std::nullopt;
  const auto axis = static_cast<int>(std::ranges::find(before.shape, Size(0)) - before.shape.begin());
  Shape emptied = after.shape;
  emptied[axis] = 0;
  return emptied == before.shape ? std::optional(Movement{axis, after.shape[axis], 0}) : std::nullopt;
}

// States that move alike share their symbols, and so their kernels.
State::Cache cache_for(Plan& plan, const Size& length, const Movement& movement) {
  const auto& [axis, end, dropped] = movement;
  for (const State& other : plan.states) {
    const std::optional<State::Cache>& cache = other.cache;
    if (cache && other.before.shape[cache->axis] == length && cache->end == end && cache->dropped == dropped)
      return {axis, cache->capacity_symbol, cache->offset_symbol, end, dropped};
  }
  Size& symbols = plan.tensors[Plan::kSymbols].elements;
  const auto next_symbol = [&] { return static_cast<int>(std::exchange(symbols, symbols + 1).constant()); };
  return {axis, next_symbol(), dropped == 0 ? std::nullopt : std::optional(next_symbol()), end, dropped};
}

}  // namespace

void add_states(Plan& plan, const Graph& graph, std::span<const Feedback> feedback) {
  const std::vector<int> uses = graph.use_counts();
  for (const auto [parameter, result] : feedback) {
    const Ref before{static_cast<uint32_t>(parameter), 0};
    const Ref after = graph.results[result];
    State state{.parameter = parameter, .before = graph.type(before), .after = graph.type(after)};

    std::optional<Movement> movement = uses[parameter] == 1 ? find_append(graph, uses, before, after) : std::nullopt;
    if (!movement && before != after && element_count(state.after.shape) != 0) {
      movement = find_first_fill(state.before, state.after);
      state.update = movement ? State::Update::kFill : State::Update::kOverwrite;
    }
    if (movement && state.update == State::Update::kInPlace && graph[after].as<op::Scatter>())
      state.update = State::Update::kScatter;
    Size elements = max(element_count(state.before.shape), element_count(state.after.shape));
    if (movement) {
      state.cache = cache_for(plan, state.before.shape[movement->axis], *movement);
      Shape whole = state.before.shape;
      whole[movement->axis] = state.cache->capacity();
      elements = element_count(whole);
    }
    state.tensor = plan.add({.role = Tensor::Role::kState, .dtype = state.before.dtype, .elements = elements});
    plan.states.push_back(std::move(state));
  }
}

Access part_of(const State& state, const Shape& shape) {
  if (!state.cache) return {state.tensor, Layout::dense(shape)};
  const int axis = state.cache->axis;
  Shape strides(shape.size(), 1);
  for (int i = static_cast<int>(shape.size()) - 1; i > 0; --i)
    strides[i - 1] = strides[i] * (i == axis ? state.cache->capacity() : shape[i]);
  return {state.tensor, Layout::strided(shape, strides, state.cache->offset() * strides[axis])};
}

}  // namespace pumice::plan

// State: parameters and results that share a tensor, which stays on the device from call to call.
#pragma once

#include <span>

#include "graph/graph.hpp"
#include "plan/plan.hpp"

namespace pumice::plan {

/// A result that becomes the parameter of the next call.
struct Feedback {
  size_t parameter = 0;
  size_t result = 0;
};

/// Adds a state for each feedback, and the symbols of their caches after the plan's own.
void add_states(Plan& plan, const Graph& graph, std::span<const Feedback> feedback);

/// The part of the state's tensor that has this shape, from the offset of its cache.
Access part_of(const State& state, const Shape& shape);

}  // namespace pumice::plan

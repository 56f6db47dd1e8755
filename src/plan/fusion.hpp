// Fusion: turns a graph into a plan of steps.
#pragma once

#include "base/target.hpp"
#include "graph/module.hpp"
#include "plan/state.hpp"

namespace pumice::plan {

/// The graph must have no dead nodes. Tensors get the model's types; `choose_storage` may change those afterwards.
Plan fuse(const Graph& graph, const Target& target, std::span<const Feedback> feedback = {});

}  // namespace pumice::plan

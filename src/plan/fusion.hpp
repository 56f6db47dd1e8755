// Fusion: turns a graph into a plan of steps.
#pragma once

#include "base/target.hpp"
#include "graph/graph.hpp"
#include "plan/state.hpp"

namespace pumice::plan {

/// The function must have no dead nodes. Tensors get the model's types; `choose_storage` may change those afterwards.
Plan fuse(const Function& function, const Target& target, std::span<const Feedback> feedback = {});

}  // namespace pumice::plan

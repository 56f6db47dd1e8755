// Code of the user's that a graph calls while it runs.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "graph/graph.hpp"

namespace pumice {

/// What an op::Callback calls. It belongs to this process, so no file can hold it.
struct HostFunction {
  std::vector<TensorType> results;  ///< At least one.
  /// Runs on the thread that calls the model, which holds no lock meanwhile. What it throws ends that call.
  std::function<std::vector<Literal>(std::span<const Literal> operands)> run;
};

/// Whether the node is a callback, or has one anywhere in its regions.
bool calls_host(const Node& node);

}  // namespace pumice

// Shape folding: arithmetic on small integer tensors is done on size expressions, and never reaches the device.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.hpp"

namespace pumice {

/// The elements of the result of `node`, whose operands are in `graph`, if they can be written as sizes.
std::optional<std::vector<Size>> fold_sizes(const Graph& graph, const Node& node);

}  // namespace pumice

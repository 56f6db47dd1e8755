// How often a loop runs, where its form tells.
#pragma once

#include <optional>

#include "graph/graph.hpp"

namespace pumice {

/// How often an op::While runs, if its condition is that a counter, which rises by one, is below a size.
std::optional<Size> count_iterations(const Graph& graph, const Node& loop);

}  // namespace pumice

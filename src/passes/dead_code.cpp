// Removes the nodes that no result depends on.
#include "graph/builder.hpp"
#include "passes/passes.hpp"

namespace pumice::passes {

Graph eliminate_dead_code(const Graph& graph, const Context& context) {
  Graph live = extract(graph, graph.results, true);
  for (Node& node : live.nodes) {
    for (Graph& region : node.regions) region = eliminate_dead_code(region, context);
  }
  return live;
}

}  // namespace pumice::passes

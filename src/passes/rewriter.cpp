// The frame of a pass: rebuilds a graph node by node, letting a rule replace any of them.
#include "passes/rewriter.hpp"

#include "base/activity.hpp"
#include "base/check.hpp"

namespace pumice::passes {

Rewriter::Rewriter(const Graph& graph, const Context& context, Pass pass)
    : graph_(graph), context_(context), pass_(pass), builder_(context.evaluator, context.guards) {}

Graph Rewriter::run(const Rule& rule) {
  const std::vector<int> old_uses = graph_.use_counts();
  std::vector<std::vector<Value>> rewritten(graph_.nodes.size());
  const auto translate = [&](const std::vector<Ref>& refs) {
    std::vector<Value> values;
    values.reserve(refs.size());
    for (const Ref ref : refs) values.push_back(rewritten[ref.node][ref.result]);
    return values;
  };

  for (uint32_t index = 0; index < graph_.nodes.size(); ++index) {
    check_cancelled();
    const Node& node = graph_.nodes[index];
    current_ = {index, 0};
    builder_.set_node_name(node.name);
    std::vector<Value>& results = rewritten[index];
    if (index < graph_.parameter_count) {
      results = {builder_.parameter(node.types[0])};
    } else {
      std::vector<Graph> regions;
      regions.reserve(node.regions.size());
      for (const Graph& region : node.regions) regions.push_back(pass_(region, context_));
      results = builder_.add(node.primitive, translate(node.operands), std::move(regions));
      if (node.regions.empty()) results[0] = rule(results[0]);
      ensure(!node.regions.empty() || results[0].type() == node.types[0], "a pass changed the type of a value");
    }
    uses_.resize(builder_.graph().nodes.size());
    for (const Value result : results) uses_[result.ref().node] += old_uses[index];
  }
  return std::move(builder_).finish(translate(graph_.results));
}

}  // namespace pumice::passes

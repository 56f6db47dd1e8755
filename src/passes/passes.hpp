// The passes, each from graph to graph, and the pipeline that runs them in order.
#pragma once

#include <vector>

#include "base/target.hpp"
#include "graph/module.hpp"

namespace pumice::passes {

struct Context {
  const Evaluator& evaluator;
  std::vector<Guard>& guards;
};

Graph eliminate_dead_code(Graph graph);
Graph eliminate_common_subexpressions(const Graph& graph, const Context& context);
Graph keep_constants_packed(const Graph& graph, const Context& context);
Graph fold_constants(const Graph& graph, const Context& context);
bool has_constant_work(const Graph& graph);
Graph simplify_concatenations(const Graph& graph, const Context& context);
Graph raise_attention(const Graph& graph, const Context& context);
Graph make_channels_last(const Graph& graph, const Context& context);
Graph fold_into_convolutions(const Graph& graph, const Context& context);
Graph split_long_reductions(const Graph& graph, const Context& context);

/// Runs the passes that are not switched off on each function. The result is verified, and has no dead nodes.
void optimize(Module& module, const Evaluator& evaluator, const FastPaths& fast_paths);

}  // namespace pumice::passes

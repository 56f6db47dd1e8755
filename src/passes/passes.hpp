// The passes, each from graph to graph, and the pipeline that runs them in order.
#pragma once

#include <vector>

#include "base/target.hpp"
#include "graph/graph.hpp"

namespace pumice::passes {

struct Context {
  const Evaluator& evaluator;
  std::vector<Guard>& guards;
};

Graph eliminate_dead_code(Graph graph);
Graph eliminate_common_subexpressions(Graph graph, const Context& context);
Graph keep_constants_packed(Graph graph, const Context& context);
Graph fold_constants(Graph graph, const Context& context);
bool has_constant_work(const Graph& graph);
Graph shrink_uniform_operands(Graph graph, const Context& context);
Graph simplify_concatenations(Graph graph, const Context& context);
Graph raise_attention(Graph graph, const Context& context);
Graph find_attention_bounds(Graph graph, const Context& context);
/// The reverse of `raise_attention`, for a device on which the fused kernels are switched off.
Graph lower_attention(Graph graph, const Context& context);
/// For a device whose back end has no kernel for op::Recurrence.
Graph lower_recurrences(Graph graph, const Context& context);
Graph drop_unused_rows(Graph graph, const Context& context);
Graph split_gated_projections(Graph graph, const Context& context);
Graph swap_transposed_matmuls(Graph graph, const Context& context);
Graph hoist_from_loops(Graph graph, const Context& context);
Graph make_channels_last(Graph graph, const Context& context);
Graph fold_into_convolutions(Graph graph, const Context& context);
Graph split_long_reductions(Graph graph, const Context& context);

/// Runs the passes that are not switched off. The result is verified, and has no dead nodes.
void optimize(Function& function, const Evaluator& evaluator, const FastPaths& fast_paths);

}  // namespace pumice::passes

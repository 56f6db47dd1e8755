// From a function to something runnable: every stage of compilation, in order.
#include "compile/pipeline.hpp"

#include <algorithm>
#include <utility>

#include "base/activity.hpp"
#include "base/parallel.hpp"
#include "base/timed_phase.hpp"
#include "graph/print.hpp"
#include "passes/passes.hpp"
#include "plan/checks.hpp"
#include "plan/fusion.hpp"
#include "plan/storage.hpp"

namespace pumice::compile {
namespace {

std::vector<std::optional<Literal>> take_constant_results(Function& function) {
  Graph& body = function.body;
  std::vector<std::optional<Literal>> constants;
  for (const Ref result : std::exchange(body.results, {})) {
    const auto* constant = body[result].as<op::Constant>();
    constants.push_back(constant ? std::optional(constant->value) : std::nullopt);
    if (!constant) body.results.push_back(result);
  }
  function.result_names.resize(body.results.size());
  body = passes::eliminate_dead_code(std::move(body));
  return constants;
}

// With no sizes to wait for, a GPU's kernels are built meanwhile. Only tuning would need the weights for that.
void upload_weights(CompiledGraph& graph) {
  Compiler& compiler = graph.compiler;
  const std::map<plan::TensorId, plan::Tensor> weights = take_weights(graph.plan);
  graph.weights.resize(graph.plan.tensors.size());
  const auto upload = [&] { compiler.weights().upload(weights, graph.weights); };
  const bool is_static = graph.plan.tensors[plan::Plan::kSymbols].elements == 0;
  if (is_static && compiler.target().compiles_kernels && !compiler.tuner().measures()) {
    run_side_by_side([&] { graph.static_kernels = graph.kernels_for({}); }, upload);
  } else {
    upload();
  }
}

}  // namespace

// What is left for a call is to choose kernels for the bucket of its sizes, which KernelSet does: refine the plan,
// generate, tune, build, and schedule.
std::vector<std::shared_ptr<CompiledGraph>> run_pipeline(Function function, Compiler& compiler,
                                                         const Evaluator& evaluator, const Options& options) {
  const Target& target = compiler.target();
  std::vector<passes::Subgraph> subgraphs =
      passes::cut_at_reads(std::move(function), evaluator, options.keeps_parameters || !options.feedback.empty());
  const std::vector<plan::Feedback> feedback = subgraphs.size() == 1 ? options.feedback : std::vector<plan::Feedback>();

  std::vector<std::shared_ptr<CompiledGraph>> compiled;
  for (passes::Subgraph& subgraph : subgraphs) {
    CompiledGraph& graph = *compiled.emplace_back(std::make_shared<CompiledGraph>(compiler, std::move(subgraph)));
    Function& part = graph.subgraph.function;
    check_cancelled();

    // Only a device that runs one dispatch at a time, however long, can take a whole layer as one.
    if (!target.is_serial || !target.fast_paths.fusion || options.goal == Options::Goal::kOptimized)
      part.body = passes::lower_recurrences(std::move(part.body), {evaluator, part.guards});
    if (options.optimizes) passes::optimize(part, evaluator, target.fast_paths);
    if (options.returns_constants) graph.constant_results = take_constant_results(part);
    graph.text = to_string(part);
    graph.outlook = {part.guards, options.limits};
    graph.outlook.limits.resize(part.symbol_count);
    if (options.goal == Options::Goal::kOptimized) continue;
    check_cancelled();

    graph.plan = (TimedPhase("fusion"), plan::fuse(part, target, feedback));
    plan::choose_storage(graph.plan, options.precision, target);
    compiler.backend().pack_weights(graph.plan);
    if (target.is_checked) plan::add_checks(graph.plan);
    if (options.goal == Options::Goal::kPlanned) continue;

    upload_weights(graph);
    part.body = {};
  }
  return compiled;
}

}  // namespace pumice::compile

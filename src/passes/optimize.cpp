// The passes in order.
#include <fmt/format.h>

#include <algorithm>

#include "base/log.hpp"
#include "base/timed_phase.hpp"
#include "graph/print.hpp"
#include "graph/verify.hpp"
#include "passes/passes.hpp"

namespace pumice::passes {
namespace {

template <typename Kind>
bool contains(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.as<Kind>() != nullptr || std::ranges::any_of(node.regions, contains<Kind>);
  });
}

bool always(const Graph& /*graph*/) { return true; }

struct Pass {
  std::string_view name;
  Graph (*run)(Graph, const Context&);
  /// A pass moves every node, which costs more than a look for what it needs.
  bool (*may_apply)(const Graph&);
  bool FastPaths::* is_on = &FastPaths::passes;
};

constexpr auto kPipeline = std::to_array<Pass>({
    {"packed constants", keep_constants_packed, contains<op::Dequantize>},
    {"constant folding", fold_constants, has_constant_work},
    {"uniform operands", shrink_uniform_operands, contains<op::MatMul>},
    {"common subexpressions", eliminate_common_subexpressions, always},  // patterns compare values by identity
    {"concatenations", simplify_concatenations, contains<op::Concat>},
    {"attention", raise_attention, contains<op::MatMul>, &FastPaths::attention},
    {"attention bounds", find_attention_bounds, contains<op::Attention>},
    {"hoisting from loops", hoist_from_loops, contains<op::While>},
    {"unused rows", drop_unused_rows, contains<op::Slice>},
    {"gated projections", split_gated_projections, contains<op::Slice>},
    {"transposed matmuls", swap_transposed_matmuls, contains<op::MatMul>},
    {"channels last", make_channels_last, contains<op::Transpose>},
    {"folding into convolutions", fold_into_convolutions, contains<op::Convolution>},
    {"long reductions", split_long_reductions, contains<op::Reduce>},
    {"constant folding", fold_constants, has_constant_work},
    {"common subexpressions", eliminate_common_subexpressions, always},
});

}  // namespace

void optimize(Function& function, const Evaluator& evaluator, const FastPaths& fast_paths) {
  const Context context{evaluator, function.guards};
  if (!fast_paths.attention) function.body = lower_attention(std::move(function.body), context);
  function.body = eliminate_dead_code(std::move(function.body));
  for (const Pass& pass : kPipeline) {
    if (!fast_paths.passes || !(fast_paths.*pass.is_on) || !pass.may_apply(function.body)) continue;
    // Passes go by use counts, so each starts from a graph with nothing dead in it.
    {
      const TimedPhase phase(pass.name);
      function.body = eliminate_dead_code(pass.run(std::move(function.body), context));
    }
    if (is_logged(LogLevel::kDebug))
      log_message(LogLevel::kDebug, fmt::format("after {}:\n{}", pass.name, to_string(function.body)));
  }
  verify(function);
}

}  // namespace pumice::passes

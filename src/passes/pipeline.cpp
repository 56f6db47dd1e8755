// The passes in order.
#include <fmt/format.h>

#include "base/log.hpp"
#include "base/timed_phase.hpp"
#include "graph/print.hpp"
#include "graph/verify.hpp"
#include "passes/passes.hpp"

namespace pumice::passes {
namespace {

struct Pass {
  std::string_view name;
  Graph (*run)(const Graph&, const Context&);
  bool FastPaths::* is_on = &FastPaths::passes;
};

constexpr auto kPipeline = std::to_array<Pass>({
    {"packed constants", keep_constants_packed},
    {"constant folding", fold_constants},
    {"common subexpressions", eliminate_common_subexpressions},  // patterns compare values by identity
    {"concatenations", simplify_concatenations},
    {"attention", raise_attention, &FastPaths::attention},
    {"channels last", make_channels_last},
    {"folding into convolutions", fold_into_convolutions},
    {"long reductions", split_long_reductions},
    {"constant folding", fold_constants},
    {"common subexpressions", eliminate_common_subexpressions},
});

}  // namespace

void optimize(Module& module, const Evaluator& evaluator, const FastPaths& fast_paths) {
  for (Function& function : module.functions) {
    const Context context{evaluator, function.guards};
    function.body = eliminate_dead_code(std::move(function.body));
    for (const Pass& pass : kPipeline) {
      if (!fast_paths.passes || !(fast_paths.*pass.is_on)) continue;
      // Passes go by use counts, so each starts from a graph with nothing dead in it.
      {
        const TimedPhase phase(pass.name);
        function.body = eliminate_dead_code(pass.run(function.body, context));
      }
      if (is_logged(LogLevel::kDebug))
        log_message(LogLevel::kDebug, fmt::format("after {}:\n{}", pass.name, to_string(function.body)));
    }
  }
  verify(module);
}

}  // namespace pumice::passes

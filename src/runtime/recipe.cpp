// Trying out what a front end outside the library builds.
#include "formats/recipe/recipe.hpp"

#include "graph/builder.hpp"
#include "runtime/cpu_evaluator.hpp"

namespace pumice::recipe {

void rehearse(const std::function<void(Draft&)>& build) {
  const runtime::CpuEvaluator evaluator;
  std::vector<Guard> guards;
  Builder builder(evaluator, guards);
  Draft draft(builder);
  build(draft);
}

}  // namespace pumice::recipe

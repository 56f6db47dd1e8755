// Trying out what a front end outside the library builds.
#include "formats/recipe/recipe.hpp"

#include "execute/cpu_evaluator.hpp"
#include "graph/builder.hpp"

namespace pumice::recipe {

void rehearse(const std::function<void(Draft&)>& build) {
  const execute::CpuEvaluator evaluator;
  std::vector<Guard> guards;
  Builder builder(evaluator, guards);
  Draft draft(builder);
  build(draft);
}

}  // namespace pumice::recipe

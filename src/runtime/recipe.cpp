// Compiling what a front end outside the library builds.
#include "formats/recipe/recipe.hpp"

#include "graph/builder.hpp"
#include "runtime/cpu_evaluator.hpp"
#include "runtime/loaded_model.hpp"

namespace pumice::recipe {

Model load(Recipe recipe, const LoadOptions& options) {
  return Model(runtime::LoadedModel::load(Bundle::of(open(std::move(recipe))), options));
}

void rehearse(const std::function<void(Draft&)>& build) {
  const runtime::CpuEvaluator evaluator;
  std::vector<Guard> guards;
  Builder builder(evaluator, guards);
  Draft draft(builder);
  build(draft);
}

}  // namespace pumice::recipe

// Evaluates constant graphs at load, on the CPU back end.
#include "execute/cpu_evaluator.hpp"

#include "compile/pipeline.hpp"
#include "execute/executable.hpp"
#include "pumice/errors.hpp"

namespace pumice::execute {

std::vector<Literal> CpuEvaluator::evaluate(const Graph& graph) const {
  compile::Compiler compiler(get_device("cpu"));
  const Function function{.result_names = std::vector<std::string>(graph.results.size()), .body = graph};
  std::vector<Literal> literals;
  try {
    Executable executable(compile::run_pipeline(function, compiler, *this, {.optimizes = false}).at(0));
    for (const Array& result : executable.run({})) {
      literals.emplace_back(result.dtype(), result.shape(), result.host_view().bytes,
                            std::make_shared<const Array>(result));
    }
  } catch (const InputError& error) {  // here the bad data is the model's own
    throw ModelError(error.what());
  }
  return literals;
}

}  // namespace pumice::execute

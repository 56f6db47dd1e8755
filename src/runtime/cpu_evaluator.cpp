// Evaluates constant graphs at load, on the CPU back end.
#include "runtime/cpu_evaluator.hpp"

#include "pumice/errors.hpp"
#include "runtime/executable.hpp"

namespace pumice::runtime {

std::vector<Literal> CpuEvaluator::evaluate(const Graph& graph) const {
  Compiler compiler(get_device("cpu"));
  std::vector<Literal> literals;
  try {
    for (const Array& result : Executable(compiler, graph, Precision::kModel).run({})) {
      literals.emplace_back(result.dtype(), result.shape(), result.host_view().bytes,
                            std::make_shared<const Array>(result));
    }
  } catch (const InputError& error) {  // here the bad data is the model's own
    throw ModelError(error.what());
  }
  return literals;
}

}  // namespace pumice::runtime

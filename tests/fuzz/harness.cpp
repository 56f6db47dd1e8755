// What libFuzzer calls, for any front end. Any bytes give a valid module, a ModelError or an UnsupportedError.
#include "harness.hpp"

#include <vector>

#include "base/check.hpp"
#include "graph/verify.hpp"

namespace pumice {
namespace {

/// Small numbers that the file's length picks, which as sizes and axes are right often enough to get further.
Literal made_up(const TensorType& type, size_t seed) {
  const std::vector<int64_t> shape = to_constants(type.shape);
  const int64_t count = element_count(type.shape).constant();
  require<UnsupportedError>(count >= 0 && count <= 4096, "too large to make up");
  std::vector<int64_t> values(count);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int64_t>((seed + i) % 4);
  return Literal::of_integers(type.dtype, shape, values);
}

/// The importer must cope with any constant, so there is no need to link a back end that computes the right one.
class MadeUpEvaluator final : public Evaluator {
 public:
  explicit MadeUpEvaluator(size_t seed) : seed_(seed) {}

  std::vector<Literal> evaluate(const Graph& graph) const override {
    std::vector<Literal> literals;
    literals.reserve(graph.results.size());
    for (const Ref result : graph.results) literals.push_back(made_up(graph.type(result), seed_));
    return literals;
  }

 private:
  size_t seed_;
};

std::vector<Argument> arguments_for(const Source& source, bool has_symbols) {
  std::vector<Argument> arguments;
  int symbols = 0;
  for (const TensorInfo& input : source.inputs()) {
    Shape& shape = arguments.emplace_back(Argument{{input.dtype, {}}, std::nullopt}).type.shape;
    for (const Dimension& dimension : input.shape.value_or(std::vector<Dimension>())) {
      const auto* fixed = std::get_if<int64_t>(&dimension);
      if (fixed != nullptr) shape.emplace_back(*fixed);
      if (fixed == nullptr) shape.push_back(has_symbols ? Size::symbol(symbols++) : Size(2));
    }
  }
  return arguments;
}

/// With open sizes first, and then with what the importer asks for, as a loaded model does.
void try_imports(const Source& source, size_t seed) {
  std::vector<Argument> arguments = arguments_for(source, true);
  for (int attempt = 0; attempt < 5; ++attempt) {
    try {
      verify(pumice::import(source, arguments, MadeUpEvaluator(seed), Reading::kComputed));
      return;
    } catch (const NeedsHost&) {
      return;
    } catch (const NeedsSpecialization& needs) {
      if (attempt == 0) arguments = arguments_for(source, false);
      for (const int input : needs.values_of) arguments[input].value = made_up(arguments[input].type, seed / 4 + input);
    }
  }
}

}  // namespace
}  // namespace pumice

// NOLINTBEGIN(readability-identifier-naming, bugprone-empty-catch)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const pumice::Bundle bundle = pumice::open_for_fuzzing(std::as_bytes(std::span(data, size)));
    for (const pumice::Bundle::Function& function : bundle.functions) pumice::try_imports(*function.source, size);
  } catch (const pumice::ModelError&) {
  } catch (const pumice::UnsupportedError&) {
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming, bugprone-empty-catch)

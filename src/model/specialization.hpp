// One compilation of a function, and the calls that it serves.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "execute/executable.hpp"
#include "model/generalizer.hpp"

namespace pumice::model {

/// Thrown when sizes that data has decided break a guard. A source that has a script may still serve the call.
class SizesRefused : public InputError {
 public:
  using InputError::InputError;
};

struct Specialization {
  /// Where a call has a symbol's value: among an input's sizes, or its elements.
  struct SymbolPlace {
    size_t input = 0;
    size_t index = 0;
    int64_t sign = 1;
  };

  Specialization(std::vector<Argument> arguments, std::span<const std::shared_ptr<compile::CompiledGraph>> compiled);

  /// The symbols' values, if the call is one that this was compiled for. Those that data decides are 1 for now.
  std::optional<std::vector<int64_t>> bind(std::span<const CallInput> inputs) const;

  std::vector<Argument> arguments;
  std::vector<SymbolPlace> symbol_places;
  std::vector<std::shared_ptr<execute::Executable>> subgraphs;
};

/// Runs the subgraphs in turn, and reads the sizes between them. The call has all of the function's parameters.
std::vector<Array> run_subgraphs(const Specialization& compiled, const execute::Call& call);

}  // namespace pumice::model

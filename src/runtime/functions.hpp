// What a model shares with its clones: its functions, each with its compilations, and how their state starts.
#pragma once

#include <memory>
#include <vector>

#include "base/fork.hpp"
#include "graph/bundle.hpp"
#include "runtime/specializer.hpp"
#include "runtime/state.hpp"

namespace pumice::runtime {

struct Functions {
  /// Compiles nothing yet. Throws InputError for an option that does not fit the model.
  Functions(Bundle whole, const LoadOptions& options);

  /// Throws InputError if there is none of this name.
  size_t find(std::string_view name) const;

  Bundle bundle;                                           ///< With the options `function` and `weights` applied.
  std::vector<std::shared_ptr<Specializer>> specializers;  ///< For each function. They share weights and kernels.
  std::vector<TensorInfo> states;                          ///< The variables, and then what the options make state.
  mutable ForkCheck fork_check;
};

}  // namespace pumice::runtime

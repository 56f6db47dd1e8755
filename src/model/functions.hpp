// What a model shares with its clones: its functions, each with its compilations, and how their state starts.
#pragma once

#include <deque>
#include <vector>

#include "base/fork.hpp"
#include "graph/bundle.hpp"
#include "model/script_runner.hpp"
#include "model/specialization_cache.hpp"

namespace pumice::model {

struct LoadedFunction {
  LoadedFunction(const Source& source, Interface given, compile::Compiler& compiler, Precision precision)
      : source(source),
        interface(std::move(given)),
        cache(*interface.source, &interface, compiler, precision),
        script(*interface.source, interface.results, compiler, precision) {}

  const Source& source;
  const Interface interface;
  SpecializationCache cache;
  ScriptRunner script;  ///< Once it is active, it serves every call in the cache's place.
};

struct Functions {
  /// Compiles nothing yet. Throws InputError for an option that does not fit the model.
  Functions(Bundle whole, const LoadOptions& options);

  /// Adds a function that has options of its own for dimensions and state, and shares any state of the same name. No
  /// model may have been made of these functions yet.
  void add(Bundle::Function function, const LoadOptions& options);

  /// Throws InputError if there is none of this name.
  size_t find(std::string_view name) const;

  Bundle bundle;  ///< With the options `function` and `weights` applied.
  Precision precision;
  compile::Compiler compiler;  ///< Through which the functions share weights and kernels.
  std::deque<LoadedFunction> loaded;
  std::vector<TensorInfo> states;  ///< The variables, and then what the options make state.
  ForkCheck fork_check;

 private:
  void load(const std::shared_ptr<const Source>& source, const LoadOptions& options);
};

}  // namespace pumice::model

// What the bindings use to make models from a framework's functions, and to call them. Not public.
#pragma once

#include <vector>

#include "graph/bundle.hpp"

namespace pumice::model {

/// A model of these functions, with variables that start from copies of these values.
PUMICE_API Model assemble(std::vector<Bundle::Function> functions, const std::vector<Input>& variables,
                          const LoadOptions& options);

/// How Python nests the arguments and results of the model's function.
PUMICE_API const std::string& nesting_of(const Model& model);

/// Starts the model, for results that the host is about to read and drop. See Destination::kMapped.
PUMICE_API Outputs start_mapped(const Model& model, const std::vector<Input>& inputs);

/// Starts the model, for a caller whose donated inputs are its only copy of something. Once the call has begun to
/// overwrite them it cannot be cancelled, so the caller is left with either its inputs or its results.
/// With a `profile` to fill, the launches run one at a time.
PUMICE_API Outputs start_updating(const Model& model, const std::vector<Input>& inputs, Profile* profile = nullptr);

}  // namespace pumice::model

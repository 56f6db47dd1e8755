// What the bindings use to make models from a framework's functions. Not public.
#pragma once

#include <vector>

#include "graph/bundle.hpp"

namespace pumice::runtime {

/// A model of these functions, with variables that start from copies of these values.
PUMICE_API Model assemble(std::vector<Bundle::Function> functions, const std::vector<Input>& variables,
                          const LoadOptions& options);

}  // namespace pumice::runtime

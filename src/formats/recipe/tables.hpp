// What the indices that a recipe hands out stand for.
#pragma once

#include <optional>
#include <vector>

#include "graph/builder.hpp"
#include "graph/source.hpp"

namespace pumice::recipe {

struct Tables {
  Builder& builder;
  std::vector<Value> values;
  std::vector<Size> sizes;
  /// Only errors can pass through the front end's own frames, so this request waits here.
  std::optional<NeedsSpecialization> needs;
  /// The same for an error, which the runtime tells by its class.
  std::optional<ModelError> refusal;
};

}  // namespace pumice::recipe

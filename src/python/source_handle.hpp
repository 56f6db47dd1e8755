// A function that a front end has prepared, as Python holds it until it is part of a model.
#pragma once

#include <memory>

#include "graph/source.hpp"

namespace pumice::python {

/// `_native.Source`. Any thread may let go of the source.
struct SourceHandle {
  std::shared_ptr<const Source> source;
};

}  // namespace pumice::python

// A function that a front end has prepared, as Python holds it until it is part of a model.
#pragma once

#include <memory>

#include "graph/source.hpp"

namespace pumice::python {

/// `_native.Source`. The source itself holds no Python object, so any thread may let go of it.
struct SourceHandle {
  std::shared_ptr<const Source> source;
};

}  // namespace pumice::python

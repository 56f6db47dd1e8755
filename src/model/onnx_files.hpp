// What `pumice.ort` needs of a model that was loaded from an ONNX file. Not public.
#pragma once

#include <set>
#include <string>

#include "pumice/model.hpp"

namespace pumice::model {

/// JSON with the file's metadata and overridable initializers. The object is empty for a model of another format.
PUMICE_API std::string onnx_description_of(const Model& model);

/// The model compiled again, on the same device, with these initializers as inputs.
PUMICE_API Model with_initializers_as_inputs(const Model& model, const std::set<std::string>& names);

}  // namespace pumice::model

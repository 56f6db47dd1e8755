// A model's inputs, from files or made up.
#pragma once

#include <string>
#include <vector>

#include "formats/tensors/tensor.hpp"
#include "pumice/model.hpp"

namespace pumice::cli {

/// The FILE of an --input option.
std::string file_in(const std::string& option, const Model& model);

/// The tensors that the --input options name, in the model's element types. Running the model checks the rest.
std::vector<formats::Tensor> read_inputs(const Model& model, const std::vector<std::string>& options);

/// The same, with the other inputs made up: random floats, and ones, which suit indices and masks. A dimension that no
/// given input decides has size 1.
std::vector<formats::Tensor> all_inputs(const Model& model, const std::vector<std::string>& options);

/// Borrows from `tensors`.
std::vector<Input> as_inputs(const std::vector<formats::Tensor>& tensors);

}  // namespace pumice::cli

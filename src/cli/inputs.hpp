// A model's inputs, from files or made up.
#pragma once

#include <string>
#include <vector>

#include "formats/tensors/tensor.hpp"
#include "pumice/model.hpp"

namespace pumice::cli {

/// The tensors that the --input options name, in the model's element types. Running the model checks the rest.
std::vector<formats::Tensor> read_inputs(const Model& model, const std::vector<std::string>& options);

/// Adds the inputs that `tensors` lacks: random floats, and ones, which suit indices and masks. A dimension that no
/// other input decides has size 1.
void make_up_inputs(const Model& model, std::vector<formats::Tensor>& tensors);

/// Both of the above.
std::vector<formats::Tensor> all_inputs(const Model& model, const std::vector<std::string>& options);

/// Borrows from `tensors`.
std::vector<Input> as_inputs(const std::vector<formats::Tensor>& tensors);

}  // namespace pumice::cli

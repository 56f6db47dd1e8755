// Turning a loaded model into a module file, and loading one that is already in memory. Not public.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "pumice/model.hpp"

namespace pumice::model {

/// The bytes stay where they are, and must outlive the model and its clones.
Model load_in_place(std::span<const std::byte> bytes, const LoadOptions& options);

/// A module that does all that a model does now, and the options of loading that it leaves open.
struct Pickle {
  size_t size = 0;
  std::function<void(std::byte*)> copy_to;  ///< Writes the module's `size` bytes.
  Precision precision = Precision::kModel;
  std::map<std::string, int64_t> max_dims = {};
};

PUMICE_API Pickle pickle(const Model& model);

}  // namespace pumice::model

// Turning a loaded model into a module file, and loading one that is already in memory. Not public.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "pumice/model.hpp"

namespace pumice::runtime {

/// The bytes stay where they are, and must outlive the model and its clones.
Model load_in_place(std::span<const std::byte> bytes, const LoadOptions& options);

/// A module that does all that a model does now, and the options of loading that it leaves open.
struct Pickle {
  std::vector<std::span<const std::byte>> parts;
  std::shared_ptr<const void> owner;  ///< Of the parts.
  Precision precision = Precision::kModel;
  std::map<std::string, int64_t> max_dims = {};
};

PUMICE_API Pickle pickle(const Model& model);

}  // namespace pumice::runtime

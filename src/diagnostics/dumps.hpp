// What a model looks like on its way to the device, for people to read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "base/target.hpp"
#include "pumice/model.hpp"

namespace pumice::diagnostics {

/// The fused steps, and what passes between them.
struct Diagram {
  enum class Kind : uint8_t { kPort, kAnchor, kOther };
  struct Box {
    Kind kind = Kind::kOther;
    std::string title;
    std::string detail;
    std::set<size_t> sources;  ///< Earlier boxes.
  };
  std::vector<Box> boxes;
};

// These two show what was compiled last, and are empty for a model that waits for its first call.

/// The optimised graph and the plan.
PUMICE_API std::string text_of(const Model& model);
PUMICE_API Diagram diagram_of(const Model& model);

/// The optimised function as StableHLO text. Inputs with open sizes need `shapes`, which has one for each input.
PUMICE_API std::string stablehlo_of(const Model& model, const std::vector<std::vector<int64_t>>& shapes);

/// The model's own file, and those of its external data.
PUMICE_API std::vector<std::filesystem::path> files_of(const Model& model);

/// The size of the weights as the model stores them, whether or not any has reached the device yet.
PUMICE_API uint64_t stored_weight_bytes(const Model& model);

struct KernelCode {
  std::string name;
  std::string code;
};

/// The distinct kernels for inputs of these shapes, in the order that they run. They are for the model's device if it
/// is of this kind, and else for one that has no optional feature.
PUMICE_API std::vector<KernelCode> kernels_of(const Model& model, const std::vector<std::vector<int64_t>>& shapes,
                                              Target::Kind kind);

}  // namespace pumice::diagnostics

// Running a model on two devices, to find the first node whose results part.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "pumice/model.hpp"

namespace pumice::diagnostics {

/// Between one result on the device and the same on the reference.
struct Difference {
  std::string name;  ///< Of the output, or of the node that made the value.
  /// For floats the relative L2 error, which is infinite if a NaN, an infinity or a size is on one side only. For other
  /// types the share of elements that differ.
  double error = 0;
  bool is_tolerated = true;
  std::string worst;  ///< "f32[2,3] has 4 at [1, 0], where 3 is expected". Empty if all elements are equal.
};

struct Parting {
  std::string node;
  size_t position = 0;  ///< From 1.
  size_t nodes = 0;     ///< Those that depend on an input. The rest is constant.
  Difference difference;
};

struct Comparison {
  double tolerance = 0;
  std::vector<Difference> outputs;
  /// Set if any output is beyond the tolerance, unless the model has state or data decides its sizes.
  std::optional<Parting> parting;
};

/// Floats are tolerated up to that relative L2 error, and other types only if they are equal.
Difference compare(std::string name, const HostView& found, const HostView& expected, double tolerance);

/// The default tolerance suits the narrowest float type that the model or the precision has.
PUMICE_API Comparison compare_devices(const std::filesystem::path& path, const LoadOptions& options,
                                      const Device& reference, const std::vector<Input>& inputs,
                                      std::optional<double> tolerance);

}  // namespace pumice::diagnostics

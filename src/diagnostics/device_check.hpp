// Testing a device with no model: each family of kernel against a reference, and then its speed.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "pumice/device.hpp"

namespace pumice::diagnostics {

struct CheckedCase {
  std::string family;
  std::string name;
  double error = 0;                       ///< The largest of its outputs', as in Difference.
  std::string fault = {};                 ///< What differs, or what was thrown. Empty if it is right.
  std::vector<std::string> kernels = {};  ///< Those that it ran, if it is wrong.
};

struct MeasuredRate {
  std::string name;  ///< "f16 GEMM"
  std::string size;
  double billions_per_second = 0;
  std::string unit;  ///< "GFLOP/s"
};

struct DeviceReport {
  std::string architecture;  ///< For people: "nvidia, 132 cores, subgroups of 32, fragments of 16x16x16".
  std::vector<std::string> fast_paths;
  std::vector<std::string> switched_off;  ///< Those that failed when the device was opened.
  std::vector<CheckedCase> cases;
  std::vector<MeasuredRate> rates;
};

struct DeviceCheckOptions {
  std::vector<std::string> families = {};  ///< If there are any, only these are run. One of them may be "rates".
  std::optional<double> tolerance = {};    ///< By default as suits each case's types.
  std::function<void(const CheckedCase& next)> progress = {};
};

/// A case that fails is reported, and not thrown. If the device is lost, that case is the last. Throws InputError for a
/// family that does not exist.
PUMICE_API DeviceReport check_device(const Device& device, const Device& reference, const DeviceCheckOptions& options);

}  // namespace pumice::diagnostics

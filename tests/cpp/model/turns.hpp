// The model tests/models/turns.txtpb, and the check of its answers, for the tests of the runtime.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>

#include "pumice/pumice.hpp"

namespace pumice::testing {

/// A test that runs on each driver, on a device of its own.
class OnEachDriver : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  const Device& device() const { return *device_; }  // NOLINT(bugprone-unchecked-optional-access)

 private:
  std::optional<Device> device_;
};

/// For INSTANTIATE_TEST_SUITE_P: the CPU, and how the names of the software GPUs start.
inline auto drivers() { return ::testing::Values("cpu", "llvmpipe", "SwiftShader", "cpu-"); }

Model load_turns(const LoadOptions& options);

enum class Way : uint8_t { kWaiting, kThroughArrays };

/// Runs the model on data made from `seed`, and fails the test if an answer is wrong. Errors pass through.
void check_turns(const Model& model, int64_t rows, int64_t turns, Way way, int seed = 0);

}  // namespace pumice::testing

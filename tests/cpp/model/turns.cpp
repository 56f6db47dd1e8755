// The model tests/models/turns.txtpb, and the check of its answers, for the tests of the runtime.
#include "turns.hpp"

#include <cstdlib>
#include <vector>

namespace pumice::testing {

void OnEachDriver::SetUp() {
  if (GetParam() == "cpu") {
    device_ = get_device("cpu://?threads=3", false);
    return;
  }
  const Driver driver = get_driver(GetParam() == "cpu-" ? "opencl" : "vulkan");
  for (const DeviceInfo& info : driver.query_available_devices()) {
    if (info.name.starts_with(GetParam())) device_ = driver.create_device(info.device_id);
  }
  if (!device_ && GetParam() == "SwiftShader" && std::getenv("CI") == nullptr) GTEST_SKIP() << "SwiftShader is missing";
  ASSERT_TRUE(device_) << GetParam() << " is missing; `./dev test` and `./dev exec` put it in reach";
}

Model load_turns(const LoadOptions& options) { return load(PUMICE_TEST_MODELS "/turns.onnx", options); }

void check_turns(const Model& model, int64_t rows, int64_t turns, Way way, int seed) {
  constexpr int64_t kColumns = 16;
  std::vector<float> x(rows * kColumns);
  std::vector<float> shifted(x.size());
  std::vector<float> totals(rows, static_cast<float>(turns));
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] = static_cast<float>((i * 7 + seed) % 101);
    if (i % kColumns == kColumns - 1) continue;
    shifted[i + 1] = x[i];
    totals[i / kColumns] += x[i];
  }
  const HostView view(std::span<const float>(x), {rows, kColumns});
  std::vector<Input> inputs = {{"x", view}, {"turns", HostView(std::span<const int64_t>(&turns, 1), {})}};
  if (way != Way::kWaiting) inputs[0] = {"x", asarray(view, model.device())};
  const Outputs outputs = way == Way::kWaiting ? model.run(inputs) : model(inputs);
  EXPECT_EQ(outputs.at("shifted").to_vector<float>(), shifted);
  EXPECT_EQ(outputs.at("totals").to_vector<float>(), totals);
}

}  // namespace pumice::testing

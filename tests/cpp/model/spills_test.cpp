// A kernel that spills registers gives way to another, on a device that makes its statistics up.
#include <algorithm>
#include <vector>

#include "compile/kernel_set.hpp"
#include "hal/forwarding_device.hpp"
#include "turns.hpp"

namespace pumice::testing {
namespace {

class SpillingDevice final : public hal::ForwardingDevice {
 public:
  /// The programs have these spills in the order of their building.
  SpillingDevice(std::shared_ptr<hal::Device> inner, std::vector<int> spills)
      : ForwardingDevice(std::move(inner)), spills_(std::move(spills)) {}

  std::shared_ptr<hal::Program> build(ProgramSource /*source*/) override {
    return std::make_shared<Program>(spills_.at(built++));
  }

  size_t built = 0;

 private:
  class Program final : public hal::Program {
   public:
    explicit Program(int spills) : spills_(spills) {}
    hal::ProgramStatistics statistics() const override { return {spills_, {}}; }

   private:
    int spills_;
  };

  std::vector<int> spills_;
};

// Sums of rows, for which there are more candidates than are tried.
plan::Plan plan_of_sums() {
  constexpr int64_t kRows = 64;
  constexpr int64_t kColumns = 2048;
  using Role = plan::Tensor::Role;
  const plan::Step step{.name = "sum",
                        .rows = kRows,
                        .columns = kColumns,
                        .body = {{plan::body::Load{{1, plan::Layout::dense({kRows, kColumns})}}},
                                 {plan::body::Reduce{ScalarOp::kAdd, 0}}},
                        .stores = {{1, {2, plan::Layout::dense({kRows, 1})}, true}}};
  plan::Plan plan{.tensors = {{Role::kInput, DType::kI64},
                              {Role::kInput, DType::kF32, kRows * kColumns},
                              {Role::kOutput, DType::kF32, kRows}}};
  plan.segments = {{step}};
  return plan;
}

using Spills = OnEachDriver;

TEST_P(Spills, TheFirstCandidateWithTheFewestIsKeptAndNoMoreAreBuiltThanNeeded) {
  const plan::Plan plan = plan_of_sums();
  for (const std::vector<int>& spills :
       std::vector<std::vector<int>>{{0}, {7, 0}, {7, 9, 0}, {7, 9, 2, 5, 3}, {1, 2, 3, 4, 5}}) {
    const auto spilling = std::make_shared<SpillingDevice>(hal_of(device()), spills);
    compile::Compiler compiler{Device(spilling)};
    const compile::KernelSet set(compiler, {plan, {}, {}, {}});
    EXPECT_EQ(set.kernels->at(0).at(0).launches.at(0).program->statistics().spills, std::ranges::min(spills));
    EXPECT_EQ(spilling->built, spills.size());
  }
}

INSTANTIATE_TEST_SUITE_P(Gpus, Spills, ::testing::Values("llvmpipe"));

}  // namespace
}  // namespace pumice::testing

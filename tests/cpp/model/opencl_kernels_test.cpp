// The kernels that OpenCL GPUs get and PoCL does not, on PoCL described as such a GPU.
#include <atomic>

#include "gpu/fast_paths.hpp"
#include "hal/retargeted_device.hpp"
#include "turns.hpp"

namespace pumice::testing {
namespace {

/// PoCL has no dot products, so they are defined ahead of each kernel, as their extensions specify them.
class WithDotProducts final : public hal::RetargetedDevice {
 public:
  using RetargetedDevice::RetargetedDevice;

  std::string type_of_unsigned_bytes = "uchar4";

  std::shared_ptr<hal::Program> build(ProgramSource source) override {
    std::get<OpenClKernel>(source.code)
        .text.insert(0, R"(
      int sum_of(int4 x) { return x.x + x.y + x.z + x.w; }
      #define arm_dot(a, b) sum_of(convert_int4(a) * convert_int4(b))
      #define dot_4x8packed_ss_int(a, b) arm_dot(as_char4(a), as_char4(b))
      #define dot_4x8packed_us_int(a, b) arm_dot(as_)" +
                            type_of_unsigned_bytes + "(a), as_char4(b))\n");
    return RetargetedDevice::build(std::move(source));
  }
};

class WithSmallWorkgroups final : public hal::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  std::atomic<int> rejected = 0;

  std::shared_ptr<hal::Program> build(ProgramSource source) override {
    if (std::get<OpenClKernel>(source.code).threads <= 64) return ForwardingDevice::build(std::move(source));
    ++rejected;
    throw UnsupportedError("it gets workgroups of 64 threads");
  }
};

class OpenClKernels : public OnEachDriver {
 protected:
  std::shared_ptr<WithDotProducts> describe_as(OpenClDialect shuffles, OpenClDialect dots) const {
    Target target = hal_of(device())->target();
    target.subgroup_size = 16;
    target.shuffle_dialect = shuffles;
    target.dots = {.signed_bytes = true, .mixed_bytes = dots == OpenClDialect::kKhronos};
    target.dot_dialect = dots;
    return std::make_shared<WithDotProducts>(hal_of(device()), target);
  }
};

TEST_P(OpenClKernels, ShufflesAndDotProductsAreRightInEachDialect) {
  using enum OpenClDialect;
  for (const auto& [shuffles, dots] : {std::pair(kKhronos, kKhronos), std::pair(kIntel, kArm)})
    EXPECT_EQ(gpu::find_faulty_fast_paths(*describe_as(shuffles, dots)), std::vector<std::string>());
}

TEST_P(OpenClKernels, AWrongDotProductIsFoundAndNothingElse) {
  const auto faulty = describe_as(OpenClDialect::kIntel, OpenClDialect::kKhronos);
  faulty->type_of_unsigned_bytes = "char4";
  EXPECT_EQ(gpu::find_faulty_fast_paths(*faulty), std::vector<std::string>{"u8 by i8 dot products"});
}

TEST_P(OpenClKernels, AKernelWithALowerLimitThanTheDevicesGetsSmallerWorkgroups) {
  const auto limited = std::make_shared<WithSmallWorkgroups>(hal_of(device()));
  const Model model = load_turns({.device = Device(limited)});
  check_turns(model, 40, 2, Way::kWaiting);
  EXPECT_GT(limited->rejected, 0);
  EXPECT_EQ(model.stats().cpu_fallbacks, std::vector<std::string>());
}

INSTANTIATE_TEST_SUITE_P(Pocl, OpenClKernels, ::testing::Values("cpu-"));

}  // namespace
}  // namespace pumice::testing

// The tuner, with a back end whose candidates are wrong in known ways.
#include "compile/tuner.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <random>

#include "../environment.hpp"
#include "gpu/backend.hpp"
#include "turns.hpp"

namespace pumice::testing {
namespace {

using Verdict = TunedStep::Verdict;

constexpr int64_t kElements = 512;
constexpr size_t kSlowLaunches = 100;

// No test of the runtime may touch the user's cache.
[[gnu::constructor]] void switch_cache_off() { set_environment_variable("PUMICE_CACHE_MB", "0"); }

class TemporaryCache {
 public:
  TemporaryCache() {
    set_environment_variable("PUMICE_CACHE_DIR", folder_.string());
    set_environment_variable("PUMICE_CACHE_MB", "1");
  }
  ~TemporaryCache() {
    switch_cache_off();
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }
  TemporaryCache(const TemporaryCache&) = delete;
  TemporaryCache& operator=(const TemporaryCache&) = delete;

 private:
  std::filesystem::path folder_ = ::testing::TempDir() + "pumice-cache-" + std::to_string(std::random_device()());
};

plan::Step map_step(ScalarOp op, int64_t elements) {
  const plan::Layout layout = plan::Layout::dense({1, elements});
  return {.name = "node",
          .rows = 1,
          .columns = elements,
          .body = {{plan::body::Load{{1, layout}}}, {plan::body::Apply{op, {0}}}},
          .stores = {{1, {2, layout}}}};
}

/// Its default is right and slow. The other choices are the kernels of `others`, and last one that cannot be made.
class RiggedBackend final : public plan::Backend {
 public:
  RiggedBackend(hal::Device& device, std::vector<plan::Step> others)
      : real_(gpu::create_backend(device)), others_(std::move(others)) {}

  void pack_weights(plan::Plan& /*plan*/) const override {}

  plan::Kernel compile(const plan::Plan& plan, const plan::Step& step, plan::Capacity capacity,
                       plan::Variant variant) const override {
    if (variant.choice > std::ssize(others_)) throw UnsupportedError("it needs too much");
    plan::Kernel kernel = real_->compile(plan, variant.choice == 0 ? step : others_[variant.choice - 1], capacity, {});
    if (variant.choice == 0) kernel.launches.resize(kSlowLaunches, plan::Launch(kernel.launches[0]));
    kernel.choices = static_cast<int>(others_.size()) + 2;
    return kernel;
  }

 private:
  std::unique_ptr<plan::Backend> real_;
  std::vector<plan::Step> others_;
};

using Tuning = OnEachDriver;

TEST_P(Tuning, OnlyACandidateThatWasCheckedReplacesTheDefault) {
  const TemporaryCache cache;
  hal::Device& hal = *hal_of(device());
  const plan::Step right = map_step(ScalarOp::kNeg, kElements);
  const plan::Step wrong = map_step(ScalarOp::kAbs, kElements);
  const plan::Step partial = map_step(ScalarOp::kNeg, kElements - 4);
  const plan::Plan plan{.tensors = {{.dtype = DType::kI64}, {.elements = kElements}, {.elements = kElements}}};
  const std::vector<hal::BufferRange> weights(plan.tensors.size());
  const auto launches_chosen = [&](compile::Tuner& tuner, const plan::Backend& backend) {
    plan::Kernel kernel = backend.compile(plan, right, {}, {});
    tuner.improve({plan, {}, {}, weights}, std::array{compile::DraftStep{&right, &kernel}});
    return kernel.launches.size();
  };

  const RiggedBackend backend(hal, {wrong, right, partial});
  compile::Tuner tuner(hal, backend, TuneOptions());
  const size_t launches = launches_chosen(tuner, backend);
  const TunedStep step = tuner.measured().at(0);
  std::vector<Verdict> verdicts;
  std::ranges::transform(step.candidates, std::back_inserter(verdicts), &TunedStep::Candidate::verdict);
  EXPECT_EQ(verdicts,
            std::vector({Verdict::kRight, Verdict::kWrong, Verdict::kRight, Verdict::kWrong, Verdict::kRefused}));
  EXPECT_EQ(step.candidates.at(step.winner).verdict, Verdict::kRight);
  EXPECT_EQ(step.candidates.at(step.winner).launches.size(), launches);

  compile::Tuner later(hal, backend, std::nullopt);
  EXPECT_EQ(launches_chosen(later, backend), launches);
  const RiggedBackend reordered(hal, {right, wrong, partial});
  compile::Tuner misled(hal, reordered, std::nullopt);
  EXPECT_EQ(launches_chosen(misled, reordered), kSlowLaunches);
}

INSTANTIATE_TEST_SUITE_P(Gpus, Tuning, ::testing::Values("llvmpipe"));

}  // namespace
}  // namespace pumice::testing

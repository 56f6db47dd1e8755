// How work is cut into submits, on a GPU that runs nothing and has a made-up clock.
#include "hal/pacing.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "hal/forwarding_device.hpp"

namespace pumice::hal::testing {
namespace {

constexpr int kCores = 8;
constexpr double kGuessedRate = kCores * 16e9;  // for the generic architecture
constexpr double kSubmitSeconds = 0.1;

class ImaginaryGpu final : public ForwardingDevice {
 public:
  using Cost = std::function<double(uint64_t workgroup)>;
  struct List : CommandList {
    std::vector<Command> commands;
  };

  ImaginaryGpu() : ForwardingDevice(nullptr) {}

  Target description{.kind = Target::Kind::kVulkan, .cores = kCores};
  std::vector<double> submits;  ///< The seconds of each.

  /// A dispatch of that many operations, whose workgroups take what `cost` says.
  Task add_kernel(Grid grid, double operations, Cost cost) {
    const auto kernel = std::make_shared<Kernel>();
    kernel->width = grid[0];
    kernel->cost = std::move(cost);
    kernel->runs.resize(size_t{grid[0]} * grid[1]);
    return {Dispatch{kernel, {}, grid}, operations};
  }
  /// The same, at `speed` times the rate that is first guessed.
  Task add_kernel(Grid grid, double operations, double speed) {
    const double each = operations / (speed * kGuessedRate * grid[0] * grid[1]);
    return add_kernel(grid, operations, [each](uint64_t) { return each; });
  }

  /// Runs them as a recording does, and checks that each workgroup ran once.
  void run(const PacedCommands& paced, std::span<const Task> tasks) {
    submits.clear();
    if (const PacedCommands::Lists* lists = paced.lists()) {
      for (const auto& list : *lists) time_dispatches(dynamic_cast<const List&>(*list).commands);
    } else {
      paced.run_and_measure(tasks, {});
    }
    for (const Task& task : tasks) {
      const auto* dispatch = std::get_if<Dispatch>(&task.command);
      if (dispatch == nullptr) continue;
      std::vector<int>& runs = dynamic_cast<Kernel&>(*dispatch->program).runs;
      EXPECT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
      std::ranges::fill(runs, 0);
    }
  }

  const DeviceInfo& info() const override { return info_; }
  const Target& target() const override { return description; }

  std::shared_ptr<CommandList> record(std::vector<Command> commands) override {
    const auto list = std::make_shared<List>();
    list->commands = std::move(commands);
    return list;
  }

  std::vector<double> time_dispatches(const std::vector<Command>& commands) override {
    std::vector<double> seconds;
    submits.push_back(0);
    for (const Command& command : commands) {
      const auto* dispatch = std::get_if<Dispatch>(&command);
      if (dispatch == nullptr) continue;
      seconds.push_back(dynamic_cast<Kernel&>(*dispatch->program).run(dispatch->first_workgroup, dispatch->workgroups));
      submits.back() += seconds.back();
    }
    return seconds;
  }

 private:
  struct Kernel : Program {
    uint64_t width = 0;
    Cost cost;
    std::vector<int> runs;  // by workgroup

    double run(Grid first, Grid count) {
      double seconds = 0;
      for (uint64_t y = first[1]; y < first[1] + count[1]; ++y) {
        for (uint64_t x = first[0]; x < first[0] + count[0]; ++x) {
          EXPECT_LT(x, width);
          ++runs.at(y * width + x);
          seconds += cost(y * width + x);
        }
      }
      return seconds;
    }
  };

  DeviceInfo info_{.type = "integrated"};
};

TEST(Pacing, ShortWorkIsRecordedWholeAndNeverMeasured) {
  ImaginaryGpu gpu;
  const std::vector tasks = {gpu.add_kernel({64, 1, 1}, 1e8, 1), {Barrier{}}, gpu.add_kernel({64, 1, 1}, 1e8, 1)};
  const PacedCommands paced(gpu, tasks);
  ASSERT_NE(paced.lists(), nullptr);
  EXPECT_EQ(paced.lists()->size(), 1U);
  EXPECT_TRUE(gpu.submits.empty());
}

TEST(Pacing, ALongDispatchStaysWithinItsTimeWhateverTheDevicesSpeed) {
  for (const double speed : {0.2, 1.0, 5.0}) {
    SCOPED_TRACE(speed);
    ImaginaryGpu gpu;
    const std::vector tasks = {gpu.add_kernel({997, 11, 1}, 3e11, speed)};
    const double seconds = 3e11 / (speed * kGuessedRate);
    const PacedCommands paced(gpu, tasks);
    for (int run = 0; run < 3; ++run) {
      gpu.run(paced, tasks);
      EXPECT_LT(std::ranges::max(gpu.submits), 1.3 * kSubmitSeconds);
      EXPECT_LT(gpu.submits.size(), 1.2 * seconds / kSubmitSeconds + 4);
    }
    EXPECT_NE(paced.lists(), nullptr);
  }
}

TEST(Pacing, AFastDeviceGetsOneSubmitOnceItsRateIsKnown) {
  ImaginaryGpu gpu;
  std::vector<Task> tasks;
  for (int layer = 0; layer < 10; ++layer)
    tasks.insert(tasks.end(), {gpu.add_kernel({999, 1, 1}, 5e10, 100), {Barrier{}}});
  const PacedCommands paced(gpu, tasks);
  gpu.run(paced, tasks);
  EXPECT_GT(gpu.submits.size(), 1U);
  ASSERT_NE(paced.lists(), nullptr);
  gpu.run(paced, tasks);
  EXPECT_EQ(gpu.submits.size(), 1U);

  const std::vector later = {gpu.add_kernel({999, 1, 1}, 5e10, 100)};
  gpu.run(PacedCommands(gpu, later), later);
  EXPECT_EQ(gpu.submits.size(), 1U);
}

TEST(Pacing, ASlowDeviceGetsFewerDispatchesInEachSubmitAfterTheFirst) {
  ImaginaryGpu gpu;
  std::vector<Task> tasks;
  tasks.reserve(200);
  for (int layer = 0; layer < 200; ++layer) tasks.push_back(gpu.add_kernel({4, 1, 1}, 5e8, 0.25));
  gpu.run(PacedCommands(gpu, tasks), tasks);
  EXPECT_GT(gpu.submits[0], 3 * kSubmitSeconds);
  EXPECT_LE(*std::max_element(gpu.submits.begin() + 1, gpu.submits.end()), 1.01 * kSubmitSeconds);
}

// As those of causal attention do, over several heads.
TEST(Pacing, WorkgroupsMayDifferInCost) {
  for (const bool rises : {false, true}) {
    ImaginaryGpu gpu;
    const auto cost = [&](uint64_t index) {
      return 4e-6 * static_cast<double>(rises ? index % 512 : 511 - index % 512);
    };
    const std::vector tasks = {gpu.add_kernel({4096, 1, 1}, 1e12, cost)};
    const PacedCommands paced(gpu, tasks);
    for (int run = 0; run < 3; ++run) {
      gpu.run(paced, tasks);
      EXPECT_LT(std::ranges::max(gpu.submits), 4 * kSubmitSeconds);
    }
  }
}

TEST(Pacing, ARunAtSmallSizesLeavesTimeForTheLargest) {
  ImaginaryGpu gpu;
  double share = 0.25;
  const std::vector most = {gpu.add_kernel({1000, 1, 1}, 1e11, [&](uint64_t) { return share * 1e8 / kGuessedRate; })};
  const std::vector<Task> actual = {{most[0].command, share * most[0].operations}};
  const PacedCommands paced(gpu, most);
  while (paced.lists() == nullptr) gpu.run(paced, actual);
  share = 1;
  gpu.run(paced, most);
  EXPECT_LT(std::ranges::max(gpu.submits), 1.1 * kSubmitSeconds);
}

TEST(Pacing, ADeviceThatRunsNoRangesGetsWholeDispatches) {
  ImaginaryGpu gpu;
  gpu.description.runs_ranges = false;
  const std::vector tasks = {gpu.add_kernel({999, 1, 1}, 1e11, 1), {Barrier{}}, gpu.add_kernel({999, 1, 1}, 1e11, 1)};
  gpu.run(PacedCommands(gpu, tasks), tasks);
  EXPECT_EQ(gpu.submits.size(), 2U);
}

}  // namespace
}  // namespace pumice::hal::testing

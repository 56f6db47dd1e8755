// Models used from many threads at once, and calls that another thread cancels.
#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>
#include <vector>

#include "turns.hpp"

namespace pumice::testing {
namespace {

constexpr int kThreads = 8;

void on_each_thread(const std::function<void(int thread)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
}

using Threads = OnEachDriver;

TEST_P(Threads, ShareAModelAtSizesThatAreNewToIt) {
  const Model model = load_turns({.device = device()});
  on_each_thread([&](int thread) {
    for (int call = 0; call < 12; ++call) {
      check_turns(model, 2 + (thread + call) % 20, call % 3, call % 2 == 0 ? Way::kWaiting : Way::kThroughArrays,
                  thread);
      if (call == thread) {
        EXPECT_GT(model.stats().recordings, 0);
        device().trim();
      }
    }
  });
}

TEST_P(Threads, LoadRunAndReleaseModelsOfTheirOwn) {
  on_each_thread([&](int thread) { check_turns(load_turns({.device = device()}), 5, 1, Way::kWaiting, thread); });
  EXPECT_EQ(device().memory_stats().live_buffers, 0);
}

TEST_P(Threads, TakeTurnsAtAModelsState) {
  constexpr int kCalls = 5;
  const Model model = load(PUMICE_TEST_MODELS "/history.onnx", {.device = device(), .state = {{"present", "past"}}});
  const std::vector<float> one = {1};
  std::vector<float> totals(size_t{kThreads} * kCalls);
  on_each_thread([&](int thread) {
    for (int call = 0; call < kCalls; ++call)
      totals[thread * kCalls + call] = model({{"x", HostView(std::span(one), {1, 1})}})[0].to_vector<float>()[0];
  });
  std::ranges::sort(totals);
  for (size_t call = 0; call < totals.size(); ++call) EXPECT_EQ(totals[call], call + 1);
}

TEST_P(Threads, CancelAnEndlessRunAndTheModelGoesOn) {
  const Model model = load_turns({.device = device()});
  check_turns(model, 5, 1, Way::kWaiting);
  std::jthread runner([&](const std::stop_token& stop) {
    const std::vector<float> x(size_t{5} * 16);
    const std::vector<int64_t> turns = {INT64_MAX};
    try {
      model.run({{"x", HostView(std::span(x), {5, 16})}, {"turns", HostView(std::span(turns), {})}}, stop);
      ADD_FAILURE() << "the run ended";
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), "the call was cancelled");
    }
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  runner.request_stop();
  runner.join();
  check_turns(model, 5, 2, Way::kWaiting);
}

TEST_P(Threads, ACancelledLoadLeavesNothing) {
  std::stop_source source;  // NOLINT(misc-const-correctness)
  source.request_stop();
  EXPECT_THROW(load_turns({.device = device(), .stop = source.get_token()}), Error);
  EXPECT_EQ(device().memory_stats().live_buffers, 0);
}

INSTANTIATE_TEST_SUITE_P(Drivers, Threads, drivers());

}  // namespace
}  // namespace pumice::testing

// The order of events at exit and after fork, with a stand-in for a driver that prints what happens to it.
#include "hal/process_gate.hpp"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "fixture.hpp"

// On Windows a driver's exit handlers are in its own DLL, which this stand-in cannot mimic. tests/exit covers that
// system.
#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>

namespace pumice::hal::testing {
namespace {

constexpr int kStatus = 7;

class ProcessGateDeathTest : public ::testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }  // a new process, where nothing is loaded
};

void say(const char* event) { std::fprintf(stderr, "%s;", event); }

/// As real drivers do, it registers an exit handler as it starts, later than Pumice's first one.
void start_driver() {
  const DriverCall call(DriverCall::Kind::kSetUp);
  note_driver_loaded();
  std::atexit([] { say(DriverRelease() ? "teardown with the gate open" : "teardown"); });
  static const auto* const kDrain = new ExitDrain([] { say("drain"); });
  static_cast<void>(kDrain);
  const ExitDrain of_closed_device([] { say("stale drain"); });
}

/// Leaves a thread inside the gate until it closes.
void start_long_call() {
  static std::atomic<bool> inside = false;
  std::thread([] {
    const DriverCall call;
    inside = true;
    while (!is_gate_closed()) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    say(reason_of([] { const DriverCall next; }) ? "call ends" : "another call began");
  }).detach();
  while (!inside) std::this_thread::yield();
}

void exit_now() { std::exit(kStatus); }

TEST_F(ProcessGateDeathTest, ExitWaitsForCallsAndDrainsBeforeTheDriverTearsDown) {
  const std::vector<void (*)()> ways_to_exit = {
      exit_now,
      [] { std::jthread(exit_now).join(); },
      [] {  // from inside a call, as a log callback might
        const DriverCall call;
        exit_now();
      },
  };
  for (const auto way_to_exit : ways_to_exit) {
    EXPECT_EXIT((start_driver(), start_long_call(), way_to_exit()), ::testing::ExitedWithCode(kStatus),
                "^call ends;drain;teardown;$");
  }
}

std::mutex compiler_lock;  // the driver's, which it still holds when it gives up

void wait_for_compiler() { const std::scoped_lock lock(compiler_lock); }

TEST_F(ProcessGateDeathTest, ADriverThatExitsWhileAnotherCallWaitsForItEndsTheProcess) {
  const auto give_up_inside_a_call = [] {
    const DriverCall call;
    compiler_lock.lock();
    static std::atomic<bool> inside = false;
    std::thread([] {
      const DriverCall other;
      inside = true;
      wait_for_compiler();
    }).detach();
    while (!inside) std::this_thread::yield();
    exit_now();
  };
  EXPECT_EXIT((alarm(60), start_driver(), give_up_inside_a_call()), ::testing::ExitedWithCode(kStatus), "^$");
}

TEST_F(ProcessGateDeathTest, ADriverThatExitsOnItsOwnThreadWithWorkQueuedEndsTheProcess) {
  const auto give_up_on_own_thread = [] {
    const ExitDrain queue(wait_for_compiler);
    compiler_lock.lock();
    std::jthread(exit_now).join();
  };
  EXPECT_EXIT((alarm(60), give_up_on_own_thread()), ::testing::ExitedWithCode(kStatus), "^$");
}

TEST_F(ProcessGateDeathTest, AThreadThatHasMadeACallGetsAheadOfAHandlerRegisteredAtAnyTime) {
  const auto register_and_exit = [] {
    {
      const DriverCall call;
      std::atexit([] { say("late handler"); });
    }
    exit_now();
  };
  constexpr const char* kEvents = "^drain;late handler;teardown;$";
  EXPECT_EXIT((start_driver(), register_and_exit()), ::testing::ExitedWithCode(kStatus), kEvents);
  EXPECT_EXIT((start_driver(), std::jthread(register_and_exit).join()), ::testing::ExitedWithCode(kStatus), kEvents);
}

void fork_and_exit() {
  const pid_t child = fork();
  if (child == 0) {
    say(reason_of([] { const DriverCall call; }) ? "child is refused" : "child is admitted");
    exit_now();
  }
  int status = 0;
  waitpid(child, &status, 0);
  const DriverCall call;
  say("parent");
  std::exit(WEXITSTATUS(status));
}

TEST_F(ProcessGateDeathTest, AForkedChildLeavesTheDriverAlone) {
  EXPECT_EXIT((start_driver(), fork_and_exit()), ::testing::ExitedWithCode(kStatus),
              "^child is refused;parent;drain;teardown;$");
}

TEST_F(ProcessGateDeathTest, AChildForkedBeforeAnyDriverIsLikeAnyProcess) {
  EXPECT_EXIT((std::atexit([] { say("handler"); }), fork_and_exit()), ::testing::ExitedWithCode(kStatus),
              "^child is admitted;handler;parent;handler;$");
}

}  // namespace
}  // namespace pumice::hal::testing
#endif

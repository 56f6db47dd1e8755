// Keeps GPU drivers safe from process exit and from fork.
#include "hal/process_gate.hpp"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <iostream>
#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "base/system.hpp"
#include "pumice/errors.hpp"

namespace pumice::hal {
namespace {

// On Windows each DLL has a list of its own, which runs after the program's. Ours is then always ahead of a driver's.
constexpr bool kSharesExitHandlers = os::kSystem != os::System::kWindows;

// How long an exit that may be a driver's own waits for the calls and the work under way.
constexpr std::chrono::seconds kDrainLimit(3);

struct Gate {
  std::atomic<int> active_calls = 0;
  std::atomic<bool> closed = false;
  std::atomic<bool> driver_loaded = false;
  std::atomic<bool> forked = false;

  std::mutex tables;  // held across fork
  std::map<uint64_t, std::function<void()>> drains;
  uint64_t last_ticket = 0;
};

Gate& gate() {
  static auto* const kGate = new Gate;  // never destroyed: it is needed until the very end
  return *kGate;
}

thread_local int calls_on_this_thread = 0;

void close_and_drain() {
  gate().closed = true;
  // This thread is inside the gate itself if a driver or a log callback called exit().
  while (gate().active_calls > calls_on_this_thread) std::this_thread::sleep_for(std::chrono::microseconds(200));
  std::map<uint64_t, std::function<void()>> drains;
  {
    const auto lock = lock_process_tables();
    drains.swap(gate().drains);
  }
  for (const auto& [ticket, drain] : drains) drain();
}

[[noreturn]] void exit_without_handlers(int status) {
  std::cout.flush();
  std::clog.flush();
  static_cast<void>(std::fflush(nullptr));
  std::_Exit(status);
}

/// A driver may give up by calling exit(), as PoCL's LLVM does on a full disk. It does so inside one of our calls, or
/// with a status of failure on a thread of its own.
bool may_be_a_drivers_exit(std::optional<int> status) {
  return calls_on_this_thread > 0 || (status.value_or(EXIT_SUCCESS) != EXIT_SUCCESS && !os::is_main_thread());
}

/// A driver that exits still holds its locks, so other calls into it and its queued work may never finish.
void close_and_drain_within_limit(int status) {
  std::promise<void> drained;
  const auto watchdog = std::async(std::launch::async, [status, done = drained.get_future()] {
    if (done.wait_for(kDrainLimit) == std::future_status::timeout) exit_without_handlers(status);
  });
  close_and_drain();
  drained.set_value();
  watchdog.wait();
}

void handle_exit(std::optional<int> status) {
  if (gate().forked) {
    // The drivers' own handlers would wait for threads that the child lacks, or close the parent's device.
    if (status) exit_without_handlers(*status);
  } else if (may_be_a_drivers_exit(status)) {
    close_and_drain_within_limit(status.value_or(EXIT_FAILURE));
  } else {
    close_and_drain();
  }
}

/// Handlers run last to first, so this puts ours ahead of all that are registered by now.
void register_exit_handler() { os::at_exit(handle_exit); }

void move_exit_handler_first() {
  if (!kSharesExitHandlers) return;
  const auto lock = lock_process_tables();  // so that no child inherits the C library's lock on its handlers
  register_exit_handler();
}

/// A thread that calls exit() destroys its thread_locals before any handler runs. Only on the main thread is that
/// sure to mean the end of the process. An exit from inside a call is left to the handler, which knows its status.
struct ExitSentinel {
  ExitSentinel() = default;
  ExitSentinel(const ExitSentinel&) = delete;
  ExitSentinel& operator=(const ExitSentinel&) = delete;
  ~ExitSentinel() {
    if (os::is_main_thread() && !gate().forked && calls_on_this_thread == 0) {
      close_and_drain();
    } else {
      move_exit_handler_first();
    }
  }
};

void post_sentinel() {
  if constexpr (kSharesExitHandlers) thread_local const ExitSentinel kSentinel;
}

void before_fork() {
  gate().tables.lock();
  if (gate().driver_loaded) register_exit_handler();
}

void after_fork_in_parent() { gate().tables.unlock(); }

void after_fork_in_child() {
  if (gate().driver_loaded || gate().active_calls > 0) {
    gate().forked = true;
    gate().closed = true;
  }
  gate().tables.unlock();
}

[[gnu::constructor]] void on_library_load() {
  post_sentinel();
  register_exit_handler();
  os::at_fork(before_fork, after_fork_in_parent, after_fork_in_child);
}

bool enter() {
  if (is_gate_closed()) return false;
  post_sentinel();
  // Counted before the second look, so that the handler either sees this call or has shut it out.
  ++gate().active_calls;
  if (gate().closed) {
    --gate().active_calls;
    return false;
  }
  ++calls_on_this_thread;
  return true;
}

}  // namespace

DriverRelease::DriverRelease() noexcept : admitted_(enter()) {}

DriverRelease::~DriverRelease() {
  if (!admitted_) return;
  --calls_on_this_thread;
  --gate().active_calls;
}

DriverCall::DriverCall(Kind kind) : kind_(kind) {
  if (!pass_) require_gate_open();
}

DriverCall::~DriverCall() {
  if (kind_ == Kind::kSetUp) move_exit_handler_first();
}

void outside_gate(const std::function<void()>& run) {
  const int calls = std::exchange(calls_on_this_thread, 0);
  const auto reenter = [calls] {
    gate().active_calls += calls;
    calls_on_this_thread = calls;
  };
  gate().active_calls -= calls;
  try {
    run();
  } catch (...) {
    reenter();
    throw;
  }
  reenter();
  if (calls > 0) require_gate_open();
}

ExitDrain::ExitDrain(std::function<void()> drain) {
  const auto lock = lock_process_tables();
  ticket_ = ++gate().last_ticket;
  gate().drains.emplace(ticket_, std::move(drain));
}

ExitDrain::~ExitDrain() {
  if (const DriverRelease release; release) {
    const auto lock = lock_process_tables();
    gate().drains.erase(ticket_);
  }
}

void note_driver_loaded() { gate().driver_loaded = true; }

bool is_gate_closed() { return gate().closed || os::were_other_threads_killed(); }

void require_gate_open() {
  if (!is_gate_closed()) return;
  if (!gate().forked) {
    throw DeviceError(DeviceError::Reason::kLost, "the GPU can no longer be used, because the process is exiting");
  }
  throw DeviceError(DeviceError::Reason::kLost,
                    "a GPU cannot be used in a process forked after its driver was loaded; use the device \"cpu\" "
                    "here, or start a new process instead of forking (\"spawn\" in Python's multiprocessing)");
}

std::unique_lock<std::mutex> lock_process_tables() { return std::unique_lock(gate().tables); }

}  // namespace pumice::hal

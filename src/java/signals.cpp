// Keeps the JVM's signal handlers from being displaced by a driver's.
#include "signals.hpp"

#include <array>
#include <chrono>
#include <csignal>

namespace pumice::java {

#ifdef _WIN32

// Exception handlers there are added to a chain, and displace none.
void remember_signal_handlers() {}
void restore_signal_handlers() noexcept {}
SignalWatch::SignalWatch() = default;
SignalWatch::~SignalWatch() = default;

#else

namespace {

using Handler = void (*)(int);

constexpr int kStandardSignals = 32;
constexpr std::chrono::microseconds kWatchPeriod(10);

std::array<struct sigaction, kStandardSignals> remembered = {};
std::atomic<Handler> intruder = nullptr;

struct sigaction action_for(int signal) {
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  return action;
}

void evict_intruder() {
  for (int signal = 1; signal < kStandardSignals; ++signal) {
    // PoCL puts a handler for SIGFPE on top of LLVM's. Pumice's kernels never divide by zero, and do not need it.
    if (action_for(signal).sa_handler == intruder || signal == SIGFPE) sigaction(signal, &remembered[signal], nullptr);
  }
}

}  // namespace

void remember_signal_handlers() {
  for (int signal = 1; signal < kStandardSignals; ++signal) remembered[signal] = action_for(signal);
}

void restore_signal_handlers() noexcept {
  // A lasting handler, such as a profiler's, passes signals on to the JVM, and is left alone.
  const struct sigaction current = action_for(SIGSEGV);
  if ((current.sa_flags & SA_RESETHAND) == 0 || current.sa_handler == SIG_DFL) return;
  intruder = current.sa_handler;
  evict_intruder();
}

SignalWatch::SignalWatch()
    : watcher_([this] {
        while (!is_over_) {
          restore_signal_handlers();
          std::this_thread::sleep_for(kWatchPeriod);
        }
      }) {}

SignalWatch::~SignalWatch() {
  is_over_ = true;
  watcher_.join();
  // The watcher may have caught the driver when it had installed only some of its handlers.
  if (intruder != nullptr) evict_intruder();
}

#endif

}  // namespace pumice::java

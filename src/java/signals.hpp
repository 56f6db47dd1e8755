// Keeps the JVM's signal handlers from being displaced by a driver's.
//
// A JVM raises SIGSEGV and SIGFPE in its ordinary work: for safepoints, null checks and division by zero. LLVM, as PoCL
// uses it, takes those signals for crashes, and installs a handler that serves only once. If two Java threads meet that
// at the same time, the process dies. Nothing can keep LLVM from installing it, but it does not do so again.
#pragma once

#include <atomic>
#include <thread>

namespace pumice::java {

/// Call it before any driver is loaded.
void remember_signal_handlers();

/// Puts them back if LLVM has displaced them. Otherwise it costs one system call.
void restore_signal_handlers() noexcept;

/// Restores the handlers within microseconds, for as long as it lives. PoCL displaces them while it starts, which goes
/// on for long enough that a busy JVM would otherwise crash now and then.
class SignalWatch {
 public:
  SignalWatch();
  ~SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;

 private:
  std::atomic<bool> is_over_ = false;
  std::thread watcher_;
};

}  // namespace pumice::java

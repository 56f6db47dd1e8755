// Keeps GPU drivers safe from process exit and from fork.
//
// Drivers tear themselves down in exit handlers of their own, and crash or hang if they are called meanwhile or still
// have work queued. So every call into one passes a gate, and an exit handler that runs before theirs closes the gate,
// waits for the calls inside, and drains the queues. From then on calls throw and releases do nothing: no device or
// instance is destroyed at exit. In a forked child the gate is closed from the start, because the drivers' threads are
// gone and their connections to the kernel belong to the parent. It is closed likewise once Windows has killed the
// other threads, which ExitProcess does with no call of any handler.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>

namespace pumice::hal {

/// Held while destroying a driver's object. If it is false the gate is closed, and the object must be left alone.
class DriverRelease {
 public:
  DriverRelease() noexcept;
  ~DriverRelease();
  DriverRelease(const DriverRelease&) = delete;
  DriverRelease& operator=(const DriverRelease&) = delete;

  explicit operator bool() const { return admitted_; }

 private:
  bool admitted_;
};

/// Held during any other use of a driver or of its mapped memory, and taken before any lock, which a forked child might
/// find taken for good. Throws DeviceError if the gate is closed.
class DriverCall {
 public:
  enum class Kind : uint8_t {
    kPlain,
    kSetUp,  ///< Opens, compiles or first launches something, which is when drivers register their exit handlers.
  };

  explicit DriverCall(Kind kind = Kind::kPlain);
  ~DriverCall();
  DriverCall(const DriverCall&) = delete;
  DriverCall& operator=(const DriverCall&) = delete;

 private:
  DriverRelease pass_;
  Kind kind_;
};

/// Runs a user's code from inside a call, as if the thread had left the gate: an exit does not wait for it, since it
/// may never return. Throws DeviceError if the thread was inside, and the gate has closed meanwhile.
void outside_gate(const std::function<void()>& run);

/// While this lives, the exit handler will call `drain`, once no other call is inside the gate. Its owner may be
/// released on another thread just then, so `drain` must hold copies of what it needs.
class ExitDrain {
 public:
  explicit ExitDrain(std::function<void()> drain);
  ~ExitDrain();
  ExitDrain(const ExitDrain&) = delete;
  ExitDrain& operator=(const ExitDrain&) = delete;

 private:
  uint64_t ticket_ = 0;
};

/// Says that a driver's code is in the process. Until then, a forked child is free to load one.
void note_driver_loaded();

bool is_gate_closed();

/// Throws DeviceError if it is, saying why.
void require_gate_open();

/// A lock for brief work on process-wide tables, which a forked child always finds free. It does not nest.
std::unique_lock<std::mutex> lock_process_tables();

}  // namespace pumice::hal

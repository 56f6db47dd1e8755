// The device layer: drivers, devices, buffers, programs and command lists. It knows no operator.
//
// A command names its memory directly, or by a slot of the binding table that comes with each submit. So one list
// serves calls on different buffers, and keeps none of them alive.
//
// Ownership only points down. A buffer, program, command list or fence keeps its device alive, a device its driver,
// and a command list all that it names directly; submitted work keeps its lists and its table until it is done. So
// objects may be released in any order. Every method may be called from any thread. Failures throw DeviceError.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/integers.hpp"
#include "base/internals.hpp"
#include "base/program_source.hpp"
#include "base/target.hpp"
#include "pumice/device.hpp"

namespace pumice::hal {

enum class Memory : uint8_t {
  kDevice,    ///< The fastest for kernels. Mapped on the CPU only.
  kUpload,    ///< Mapped, for the host to write and kernels to read. Reading it on the host is slow.
  kReadback,  ///< Mapped and cached, for kernels to write and the host to read.
};

class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual uint64_t size() const = 0;
  /// The buffer in host memory, or null. Host writes are seen by later submits, and a submit's writes after its wait.
  virtual std::byte* mapped() const = 0;
};

struct BufferRange {
  std::shared_ptr<Buffer> buffer;
  uint64_t offset = 0;
  uint64_t size = 0;
  /// In a recorded command, this may stand for the buffer: the range then lies in that entry of the binding table.
  std::optional<uint32_t> slot = {};

  std::byte* mapped() const { return buffer->mapped() ? buffer->mapped() + offset : nullptr; }
};

/// By slot. A range that overruns its entry is cut at the entry's end, and one that starts beyond it gets the entry's
/// first bytes, so kernels must keep within the entries that they are given. A copy from an empty entry does nothing.
using BindingTable = std::span<const BufferRange>;

/// Every buffer is padded to a whole, non-zero number of these units, and a range may take in the padding.
inline constexpr uint64_t kPaddingUnit = 64;

inline uint64_t padded_size(uint64_t size) { return size == 0 ? kPaddingUnit : round_up(size, kPaddingUnit); }

/// What a driver says of the code that it has made. All is zero or empty where it says nothing.
struct ProgramStatistics {
  int spills = 0;  ///< How often a value goes to memory for want of registers. Drivers count in different units.
  std::map<std::string, double> reported;  ///< Every figure, under the driver's own name for it.
};

class Program {
 public:
  virtual ~Program() = default;
  /// Once, for a source whose binary was set and empty: the driver's own form of the program, if it has one.
  virtual std::vector<std::byte> take_binary() { return {}; }
  virtual ProgramStatistics statistics() const { return {}; }
};

struct Dispatch {
  std::shared_ptr<Program> program;
  std::vector<BufferRange> bindings;  ///< Not empty, and aligned as the target says.
  Grid workgroups = {1, 1, 1};        ///< Host kernels ignore it.
  /// The index that the kernel sees in the first of them. So a grid can be run in parts, with the same results.
  Grid first_workgroup = {0, 0, 0};
};

struct Copy {
  BufferRange from;
  BufferRange to;
};

/// What follows starts after all that precedes has finished, and sees its writes. Without one, commands may overlap.
struct Barrier {};

using Command = std::variant<Dispatch, Copy, Barrier>;

/// Commands recorded once, to be submitted many times. A submit is cheapest with a table that the list has had lately.
class CommandList {
 public:
  virtual ~CommandList() = default;
};

/// The end of one submit. Dropping it does not wait.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual bool is_done() = 0;
  virtual void wait() = 0;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual const Target& target() const = 0;
  /// A lost device stays lost, and all work on it throws.
  virtual bool is_lost() const = 0;

  /// The contents are undefined. A size of 0 is allowed.
  virtual std::shared_ptr<Buffer> allocate(uint64_t size, Memory memory) = 0;
  /// Host memory as a buffer for kernels to read, or null if they cannot. It must outlive the work that reads it.
  virtual std::shared_ptr<Buffer> borrow(std::span<const std::byte> /*bytes*/) { return nullptr; }
  virtual MemoryStats memory_stats() const = 0;
  /// Makes the peak in those statistics what is live now.
  virtual void reset_peak() {}
  virtual void trim() = 0;

  /// Copies from and to any buffer, after all submitted work. Both are done when they return.
  virtual void write(const BufferRange& destination, std::span<const std::byte> bytes) = 0;
  virtual void read(const BufferRange& source, std::span<std::byte> bytes) = 0;

  /// Slow on a GPU, so callers build several at once. Throws UnsupportedError if the driver rejects the code.
  virtual std::shared_ptr<Program> build(ProgramSource source) = 0;

  virtual std::shared_ptr<CommandList> record(std::vector<Command> commands) = 0;
  /// Runs the lists in order, each after all that was submitted before it. The CPU runs them before it returns.
  virtual std::shared_ptr<Fence> submit(std::span<const std::shared_ptr<CommandList>> lists,
                                        BindingTable table = {}) = 0;

  /// Runs `commands`, which name no slots, with a barrier after each dispatch. Gives the seconds that each took.
  virtual std::vector<double> time_dispatches(const std::vector<Command>& commands) = 0;

  /// The operations in a second that measuring has shown it can be trusted with, or 0 before that. See pacing.hpp.
  std::atomic<double>& trusted_rate() { return trusted_rate_; }

 private:
  std::atomic<double> trusted_rate_ = 0;
};

/// The `key=value` pairs of a device URI.
using DeviceOptions = std::map<std::string, std::string>;

class Driver {
 public:
  virtual ~Driver() = default;

  virtual std::string name() const = 0;
  virtual std::vector<DeviceInfo> devices() const = 0;
  /// Throws InputError for an option that the driver does not know, or a bad value.
  virtual std::shared_ptr<Device> open(int device_id, const DeviceOptions& options) = 0;
};

}  // namespace pumice::hal

namespace pumice {

inline const std::shared_ptr<hal::Device>& hal_of(const Device& device) { return Internals::of(device); }

}  // namespace pumice

// The driver for the host's own processor.
#include "hal/cpu/driver.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/check.hpp"
#include "base/machine.hpp"
#include "base/parallel.hpp"
#include "base/system.hpp"
#include "base/thread_pool.hpp"
#include "hal/binding_table.hpp"
#include "hal/options.hpp"
#include "hal/uri.hpp"

namespace pumice::hal::cpu {
namespace {

constexpr int kMaxThreads = 1024;

// In the order of InstructionSet.
constexpr auto kInstructionSetNames = std::to_array<std::string_view>(
    {"baseline", "neon", "neon-dot", "neon-i8mm", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16"});

void copy_bytes(std::byte* to, const std::byte* from, size_t count) {
  if (count > 0) std::memmove(to, from, count);
}

struct HostProgram final : Program {
  HostProgram(std::shared_ptr<Device> owner, HostKernel code) : device(std::move(owner)), kernel(std::move(code)) {}

  std::shared_ptr<Device> device;
  HostKernel kernel;
};

class BorrowedBuffer final : public Buffer {
 public:
  explicit BorrowedBuffer(std::span<const std::byte> bytes) : bytes_(bytes) {}

  uint64_t size() const override { return bytes_.size(); }
  std::byte* mapped() const override { return const_cast<std::byte*>(bytes_.data()); }  // kernels only read it

 private:
  std::span<const std::byte> bytes_;
};

/// As `resolve`, but it counts no references, which threads that share a buffer would contend for.
std::byte* address_of(const BufferRange& range, BindingTable table) {
  if (!range.slot) return range.mapped();
  const BufferRange& entry = entry_of(table, *range.slot);
  return entry.mapped() + (range.offset < entry.size ? range.offset : 0);
}

/// Commands run one after the other, so barriers drop out.
void execute(const Command& command, BindingTable table, std::vector<std::byte*>& addresses, ThreadPool& threads) {
  if (const auto* dispatch = std::get_if<Dispatch>(&command)) {
    addresses.resize(dispatch->bindings.size());
    for (size_t i = 0; i < addresses.size(); ++i) addresses[i] = address_of(dispatch->bindings[i], table);
    dynamic_cast<const HostProgram&>(*dispatch->program).kernel(addresses, threads);
  } else if (const auto* copy = std::get_if<Copy>(&command)) {
    const auto [from, to] = resolve(*copy, table);
    ensure(from.size <= to.size, "a copy is longer than its destination");
    if (from.size > 0) copy_bytes(to.mapped(), from.mapped(), from.size);
  }
}

struct HostCommandList final : CommandList {
  HostCommandList(std::shared_ptr<Device> owner, std::vector<Command> recorded)
      : device(std::move(owner)), commands(std::move(recorded)) {}

  std::shared_ptr<Device> device;
  std::vector<Command> commands;
};

class FinishedFence final : public Fence {
 public:
  bool is_done() override { return true; }
  void wait() override {}
};

class HostDevice final : public Device, public std::enable_shared_from_this<HostDevice> {
 public:
  HostDevice(std::shared_ptr<Driver> driver, DeviceInfo info, const Target& target)
      : driver_(std::move(driver)), info_(std::move(info)), target_(target), threads_(target.cores) {}

  const DeviceInfo& info() const override { return info_; }
  const Target& target() const override { return target_; }
  bool is_lost() const override { return false; }

  std::shared_ptr<Buffer> allocate(uint64_t size, Memory /*memory*/) override {
    // The system would grant more than it has, and kill the process once it was written.
    const uint64_t used = std::min(live_bytes_.load(), info_.memory_bytes);
    if (size > info_.memory_bytes - used) {
      throw DeviceError(DeviceError::Reason::kOutOfMemory,
                        fmt::format("{} is out of memory: {} bytes were asked for, with {} of {} in use", info_.uri,
                                    size, used, info_.memory_bytes));
    }
    return std::make_shared<HostBuffer>(shared_from_this(), size);
  }

  std::shared_ptr<Buffer> borrow(std::span<const std::byte> bytes) override {
    return bytes.size() == padded_size(bytes.size()) ? std::make_shared<BorrowedBuffer>(bytes) : nullptr;
  }

  MemoryStats memory_stats() const override {
    const uint64_t live = live_bytes_;
    return {.live_buffers = live_buffers_,
            .live_bytes = live,
            .peak_bytes = std::max(peak_bytes_.load(), live),
            .reserved_bytes = live,
            .budget_bytes = info_.memory_bytes};
  }

  void reset_peak() override { peak_bytes_ = live_bytes_.load(); }
  void trim() override { os::trim_heap(); }

  void write(const BufferRange& destination, std::span<const std::byte> bytes) override {
    ensure(bytes.size() <= destination.size, "a write is longer than its range");
    copy_bytes(destination.mapped(), bytes.data(), bytes.size());
  }

  void read(const BufferRange& source, std::span<std::byte> bytes) override {
    ensure(bytes.size() <= source.size, "a read is longer than its range");
    copy_bytes(bytes.data(), source.mapped(), bytes.size());
  }

  std::shared_ptr<Program> build(ProgramSource source) override {
    auto* kernel = std::get_if<HostKernel>(&source.code);
    if (kernel == nullptr) fail<UnsupportedError>("{} cannot run the shader \"{}\"", info_.uri, source.name);
    return std::make_shared<HostProgram>(shared_from_this(), std::move(*kernel));
  }

  std::shared_ptr<CommandList> record(std::vector<Command> commands) override {
    return std::make_shared<HostCommandList>(shared_from_this(), std::move(commands));
  }

  std::shared_ptr<Fence> submit(std::span<const std::shared_ptr<CommandList>> lists, BindingTable table) override {
    std::vector<std::byte*> addresses;
    addresses.reserve(target_.max_bindings);
    for (const auto& list : lists) {
      for (const Command& command : dynamic_cast<HostCommandList&>(*list).commands)
        execute(command, table, addresses, threads_);
    }
    return {shared_from_this(), &finished_};
  }

  std::vector<double> time_dispatches(const std::vector<Command>& commands) override {
    std::vector<double> seconds;
    std::vector<std::byte*> addresses;
    for (const Command& command : commands) {
      const auto start = std::chrono::steady_clock::now();
      execute(command, {}, addresses, threads_);
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      if (std::holds_alternative<Dispatch>(command)) seconds.push_back(taken.count());
    }
    return seconds;
  }

 private:
  class HostBuffer final : public Buffer {
   public:
    HostBuffer(std::shared_ptr<HostDevice> device, uint64_t size)
        : device_(std::move(device)), memory_(allocate_host_memory(size)), size_(size) {
      ++device_->live_buffers_;
      const uint64_t live = device_->live_bytes_ += size_;
      uint64_t peak = device_->peak_bytes_;
      while (peak < live && !device_->peak_bytes_.compare_exchange_weak(peak, live)) {
      }
    }
    ~HostBuffer() override {
      --device_->live_buffers_;
      device_->live_bytes_ -= size_;
    }
    HostBuffer(const HostBuffer&) = delete;
    HostBuffer& operator=(const HostBuffer&) = delete;

    uint64_t size() const override { return size_; }
    std::byte* mapped() const override { return memory_.get(); }

   private:
    std::shared_ptr<HostDevice> device_;
    HostMemory memory_;
    uint64_t size_;
  };

  std::shared_ptr<Driver> driver_;
  DeviceInfo info_;
  Target target_;
  ThreadPool threads_;
  FinishedFence finished_;
  std::atomic<uint64_t> live_buffers_ = 0;
  std::atomic<uint64_t> live_bytes_ = 0;
  std::atomic<uint64_t> peak_bytes_ = 0;
};

/// The best of `available` that is no better than the one named.
InstructionSet cap_instruction_set(const std::vector<InstructionSet>& available, const std::string& name) {
  const auto* found = std::ranges::find(kInstructionSetNames, name);
  require<InputError>(found != kInstructionSetNames.end(), "the cpu option isa is \"{}\", but must be one of {}", name,
                      fmt::join(kInstructionSetNames, ", "));
  const auto cap = static_cast<InstructionSet>(found - kInstructionSetNames.begin());
  return *std::prev(std::ranges::upper_bound(available, cap));
}

class HostDriver final : public Driver, public std::enable_shared_from_this<HostDriver> {
 public:
  std::string name() const override { return "cpu"; }

  std::vector<DeviceInfo> devices() const override {
    return {
        {.name = processor_.name,
         .uri = "cpu://0",
         .type = "cpu",
         .vendor = processor_.vendor,
         .memory_bytes = std::min(os::physical_memory_bytes(), container_limits().memory_bytes.value_or(UINT64_MAX))}};
  }

  std::shared_ptr<Device> open(int device_id, const DeviceOptions& options) override {
    if (device_id != 0) {
      throw DeviceError(DeviceError::Reason::kMissing,
                        fmt::format("there is no device cpu://{}; the only one is cpu://0", device_id));
    }
    Target target = {.cores = available_cores(), .instruction_set = processor_.instruction_sets.back()};
    target.compiles_kernels = false;
    target.has_host_memory = target.is_serial = target.gathers_f32_panels = target.looks_up_operands = true;
    OptionReader reader(name(), options);
    target.cores = static_cast<int>(reader.number("threads", 1, kMaxThreads).value_or(target.cores));
    if (const auto isa = reader.text("isa")) {
      target.instruction_set = cap_instruction_set(processor_.instruction_sets, *isa);
    }
    target.dots.signed_bytes = reader.flag("dot_products", true);
    read_common_options(reader, target);
    reader.finish();
    DeviceInfo info = devices().front();
    info.uri = format_uri(name(), device_id, options);
    return std::make_shared<HostDevice>(shared_from_this(), std::move(info), target);
  }

 private:
  Processor processor_ = describe_processor();
};

}  // namespace

std::shared_ptr<Driver> create_driver() { return std::make_shared<HostDriver>(); }

}  // namespace pumice::hal::cpu

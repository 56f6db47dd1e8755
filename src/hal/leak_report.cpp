// The report of the buffers that are still alive when the process ends, and of what made them.
#include "hal/leak_report.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <map>

#include "base/activity.hpp"
#include "base/system.hpp"
#include "hal/forwarding_device.hpp"
#include "hal/options.hpp"
#include "hal/process_gate.hpp"

namespace pumice::hal {
namespace {

struct Tally {
  uint64_t buffers = 0;
  uint64_t bytes = 0;
};

/// By device and origin. Guarded by `lock_process_tables`.
std::map<std::string, Tally>& ledger() {
  static auto* const kLedger = new std::map<std::string, Tally>;  // never destroyed: it is read at the very end
  return *kLedger;
}

/// The deleter of a buffer that is in the ledger.
struct Tracked {
  std::shared_ptr<Buffer> buffer;
  Tally* tally;

  void operator()(Buffer* /*same*/) {
    const std::shared_ptr<Buffer> last = std::move(buffer);  // now, since weak pointers keep a deleter alive
    const auto lock = lock_process_tables();
    --tally->buffers;
    tally->bytes -= last->size();
  }
};

void leave_ledger(BufferRange& range) {
  if (const Tracked* entry = std::get_deleter<Tracked>(range.buffer)) range.buffer = std::shared_ptr(entry->buffer);
}

class TrackedDevice final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  std::shared_ptr<Buffer> allocate(uint64_t size, Memory memory) override {
    const std::shared_ptr<Buffer> buffer = ForwardingDevice::allocate(size, memory);
    const std::string origin = fmt::format("{}: {}", info().uri, describe_activity());
    auto lock = lock_process_tables();
    Tally& tally = ledger()[origin];
    ++tally.buffers;
    tally.bytes += buffer->size();
    lock.unlock();
    return {buffer.get(), Tracked{buffer, &tally}};
  }

  /// A queue may hold finished work until the end, and that is no leak. So commands own their buffers off the ledger.
  std::shared_ptr<CommandList> record(std::vector<Command> commands) override {
    for (Command& command : commands) {
      if (auto* dispatch = std::get_if<Dispatch>(&command)) {
        for (BufferRange& binding : dispatch->bindings) leave_ledger(binding);
      } else if (auto* copy = std::get_if<Copy>(&command)) {
        leave_ledger(copy->from);
        leave_ledger(copy->to);
      }
    }
    return ForwardingDevice::record(std::move(commands));
  }

  std::shared_ptr<Fence> submit(std::span<const std::shared_ptr<CommandList>> lists, BindingTable table) override {
    std::vector<BufferRange> entries(table.begin(), table.end());
    for (BufferRange& entry : entries) leave_ledger(entry);
    return ForwardingDevice::submit(lists, entries);
  }
};

/// Runs after the program's exit handlers and static destructors, when no log callback can be trusted any more.
[[gnu::destructor]] void print_report() {
  const auto lock = lock_process_tables();
  for (const auto& [origin, tally] : ledger()) {
    if (tally.buffers == 0) continue;
    const std::string line = fmt::format("pumice: alive at exit: {} buffer{} of {} bytes on {}\n", tally.buffers,
                                         tally.buffers == 1 ? "" : "s", tally.bytes, origin);
    static_cast<void>(std::fputs(line.c_str(), stderr));
  }
}

}  // namespace

bool is_reporting_leaks() { return os::environment_variable("PUMICE_LEAK_REPORT") == "1"; }

std::shared_ptr<Device> with_leak_report(std::shared_ptr<Device> device) {
  if (!is_reporting_leaks()) return device;
  return std::make_shared<TrackedDevice>(std::move(device));
}

}  // namespace pumice::hal

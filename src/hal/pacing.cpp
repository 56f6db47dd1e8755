// Cuts commands into submits that each take a bounded time on the device at hand, to stay clear of GPU watchdogs.
#include "hal/pacing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "base/activity.hpp"
#include "base/log.hpp"
#include "hal/binding_table.hpp"

namespace pumice::hal {
namespace {

// The first guess for a GPU is this share of what its cores can do in f32 at 1 GHz.
constexpr double kGuessedEfficiency = 1.0 / 8;
constexpr double kGuessedClock = 1e9;
// Operations a second on each core. The CPU has no watchdog, and its work is cut only so that a call can be stopped.
constexpr double kSoftwareGpuRate = 1e9;
constexpr double kCpuRate = 4e10;

// Kernels on one device differ widely in their rates, so one that has not been measured is trusted with this share of
// the rate of those that have.
constexpr double kTrustedShare = 1.0 / 16;
// Tasks that should take under this share of a submit are not worth measuring, even if the guess is far off.
constexpr double kClearlyShort = 1.0 / 8;
// The first range of a dispatch is this many times shorter than a submit, and each is at most this many times the last.
constexpr double kRangeGrowth = 4;

bool is_software(const Device& device) { return device.info().type == "software"; }

double guessed_rate(const Device& device) {
  const Target& target = device.target();
  if (target.has_host_memory) return kCpuRate * target.cores;
  if (is_software(device)) return kSoftwareGpuRate * target.cores;
  return kGuessedEfficiency * kGuessedClock * 2 * target.architecture.multiply_adds_per_cycle * target.cores;
}

double trusted_rate(Device& device) {
  const double measured = device.trusted_rate();
  return measured > 0 ? measured : guessed_rate(device);
}

double estimate_seconds(Device& device, double operations) { return operations / trusted_rate(device); }

// A short submit is mostly overhead, so only one that ran too long shows that the device is slower than was thought.
// The ceiling holds where operations are counted that a kernel skips, as attention does those of hidden keys.
void correct_rate(Device& device, double operations, double seconds, bool may_lower) {
  if (device.target().has_host_memory || operations <= 0 || seconds <= 0) return;
  const double measured = operations / seconds;
  const double guess = guessed_rate(device);
  const double rate = std::min({measured, std::max(guess, kTrustedShare * measured), guess / kGuessedEfficiency});
  if (rate > trusted_rate(device) || (may_lower && seconds > device.target().submit_seconds))
    device.trusted_rate() = rate;
}

uint64_t count_workgroups(const Dispatch& dispatch) {
  return uint64_t{dispatch.workgroups[0]} * dispatch.workgroups[1];
}

/// The workgroups from `first` up to `end`, counted row by row. That may take a part of a row, whole rows, and a part.
std::vector<Command> range_of(const Dispatch& whole, uint64_t first, uint64_t end) {
  const uint32_t width = whole.workgroups[0];
  std::vector<Command> boxes;
  while (first < end) {
    const auto column = static_cast<uint32_t>(first % width);
    const auto columns = static_cast<uint32_t>(std::min<uint64_t>(width - column, end - first));
    const auto rows = static_cast<uint32_t>(columns == width ? (end - first) / width : 1);
    boxes.emplace_back(
        Dispatch{whole.program, whole.bindings, {columns, rows, 1}, {column, static_cast<uint32_t>(first / width), 0}});
    first += uint64_t{columns} * rows;
  }
  return boxes;
}

/// How many workgroups fill a submit. Fewer than one for each core would end no sooner.
uint64_t range_length(const Target& target, double seconds_per_workgroup) {
  const double rounds = target.submit_seconds / (seconds_per_workgroup * target.cores);
  return static_cast<uint64_t>(std::clamp<double>(rounds, 1, UINT32_MAX)) * target.cores;
}

/// Calls `together` with each run of tasks that fills a submit, and `in_ranges` with each dispatch that overfills one.
void cut(const Target& target, std::span<const Task> tasks, const std::function<double(size_t)>& seconds_of,
         const std::function<void(size_t first, size_t end)>& together,
         const std::function<void(size_t index, const Dispatch&)>& in_ranges) {
  for (size_t first = 0, end = 1; first < tasks.size(); first = end++) {
    if (std::holds_alternative<Barrier>(tasks[first].command)) continue;  // each submit waits for the last anyway
    double seconds = seconds_of(first);
    const auto* dispatch = std::get_if<Dispatch>(&tasks[first].command);
    if (seconds > target.submit_seconds && target.runs_ranges && !target.has_host_memory && dispatch != nullptr &&
        dispatch->workgroups[2] == 1 && std::cmp_greater(count_workgroups(*dispatch), target.cores)) {
      in_ranges(first, *dispatch);
      continue;
    }
    for (; end < tasks.size() && seconds + seconds_of(end) <= target.submit_seconds; ++end) seconds += seconds_of(end);
    together(first, end);
  }
}

/// One run of some tasks, with a wait after each submit, whose time sizes the next.
class MeasuredRun {
 public:
  /// A software driver compiles each kernel as it first runs, so there the times of a first run may be far too long.
  MeasuredRun(Device& device, std::span<const Task> tasks, BindingTable table, bool is_first)
      : device_(device),
        tasks_(tasks),
        table_(table),
        may_compile_(is_first && is_software(device)),
        seconds_(tasks.size()),
        bounds_(tasks.size()) {
    cut(
        device.target(), tasks, [&](size_t index) { return estimate_seconds(device, tasks[index].operations); },
        [&](size_t first, size_t end) { run_together(first, end); },
        [&](size_t index, const Dispatch& dispatch) { run_in_ranges(index, resolve(dispatch, table)); });
  }

  /// What each task took.
  const std::vector<double>& seconds() const { return seconds_; }
  /// What each would take if every range of it were as slow as its slowest.
  const std::vector<double>& bounds() const { return bounds_; }

 private:
  std::vector<double> submit(const std::vector<Command>& commands, double operations, bool is_reliable) {
    check_cancelled();
    std::vector<double> seconds = device_.time_dispatches(commands);
    const double total = std::accumulate(seconds.begin(), seconds.end(), 0.0);
    correct_rate(device_, operations, total, is_reliable);
    if (is_logged(LogLevel::kDebug))
      log_message(LogLevel::kDebug, fmt::format("a submit of {:.3g} operations took {:.6f} s", operations, total));
    return seconds;
  }

  void run_together(size_t first, size_t end) {
    std::vector<Command> commands;
    std::vector<size_t> dispatches;
    double operations = 0;
    for (size_t index = first; index < end; ++index) {
      const Command& command = tasks_[index].command;
      if (const auto* dispatch = std::get_if<Dispatch>(&command)) {
        commands.emplace_back(resolve(*dispatch, table_));
        dispatches.push_back(index);
      } else if (const auto* copy = std::get_if<Copy>(&command)) {
        commands.emplace_back(resolve(*copy, table_));
      } else {
        commands.push_back(command);
      }
      operations += tasks_[index].operations;
    }
    const std::vector<double> seconds = submit(commands, operations, !may_compile_);
    for (size_t i = 0; i < dispatches.size(); ++i) seconds_[dispatches[i]] = bounds_[dispatches[i]] = seconds[i];
  }

  // Workgroups may differ in cost, as those of causal attention do, so the slowest range so far sizes the next.
  void run_in_ranges(size_t index, const Dispatch& dispatch) {
    const Target& target = device_.target();
    const uint64_t count = count_workgroups(dispatch);
    const double operations_each = tasks_[index].operations / static_cast<double>(count);
    double expected = kRangeGrowth * estimate_seconds(device_, operations_each);
    double slowest = 0;
    for (uint64_t first = 0, ranges = 0; first < count; ++ranges) {
      const uint64_t length = std::min(range_length(target, expected), count - first);
      // The first range and the later ones are two kernels to a driver.
      const bool is_reliable = !may_compile_ || ranges >= 2;
      const std::vector<double> parts =
          submit(range_of(dispatch, first, first + length), operations_each * static_cast<double>(length), is_reliable);
      const double seconds = std::accumulate(parts.begin(), parts.end(), 0.0);
      seconds_[index] += seconds;
      first += length;
      if (!is_reliable) continue;
      slowest = std::max(slowest, seconds / static_cast<double>(std::max<uint64_t>(length, target.cores)));
      expected = std::max(slowest, expected / kRangeGrowth);
    }
    bounds_[index] = std::max(seconds_[index], slowest * static_cast<double>(count));
  }

  Device& device_;
  std::span<const Task> tasks_;
  BindingTable table_;
  bool may_compile_;
  std::vector<double> seconds_;
  std::vector<double> bounds_;
};

}  // namespace

std::vector<double> time_tasks(Device& device, std::span<const Task> tasks, BindingTable table) {
  return MeasuredRun(device, tasks, table, true).seconds();
}

PacedCommands::PacedCommands(Device& device, std::vector<Task> tasks) : device_(device), tasks_(std::move(tasks)) {
  std::vector<double> seconds;
  seconds.reserve(tasks_.size());
  for (const Task& task : tasks_) seconds.push_back(estimate_seconds(device, task.operations));
  const double total = std::accumulate(seconds.begin(), seconds.end(), 0.0);
  if (!device.target().has_host_memory && total > kClearlyShort * device.target().submit_seconds) return;
  record(seconds);
  tasks_ = std::vector<Task>();
}

// A first run is slowed by cold memory, a low clock or a compiler, so it settles only that one submit is enough.
void PacedCommands::run_and_measure(std::span<const Task> actual, BindingTable table) const {
  const bool is_first = !has_run_;
  std::vector<double> seconds = MeasuredRun(device_, actual, table, is_first).bounds();
  has_run_ = true;
  // Larger sizes take longer in proportion, unless these were so small that only overhead was measured.
  for (size_t index = 0; index < seconds.size(); ++index) {
    const double more = tasks_[index].operations - actual[index].operations;
    const double in_proportion = seconds[index] * more / std::max(actual[index].operations, 1.0);
    seconds[index] += std::min(in_proportion, estimate_seconds(device_, more));
  }
  const double total = std::accumulate(seconds.begin(), seconds.end(), 0.0);
  if (!is_first || total <= device_.target().submit_seconds) record(seconds);
}

void PacedCommands::record(std::span<const double> seconds) const {
  auto lists = std::make_unique<Lists>();
  const auto together = [&](size_t first, size_t end) {
    std::vector<Command> commands;
    commands.reserve(end - first);
    for (size_t index = first; index < end; ++index) commands.push_back(tasks_[index].command);
    lists->push_back(device_.record(std::move(commands)));
  };
  const auto in_ranges = [&](size_t index, const Dispatch& dispatch) {
    const uint64_t count = count_workgroups(dispatch);
    const uint64_t length = range_length(device_.target(), seconds[index] / static_cast<double>(count));
    for (uint64_t first = 0; first < count; first += length)
      lists->push_back(device_.record(range_of(dispatch, first, std::min(count, first + length))));
  };
  cut(device_.target(), tasks_, [&](size_t index) { return seconds[index]; }, together, in_ranges);
  const Lists* none = nullptr;
  if (lists_.compare_exchange_strong(none, lists.get())) std::ignore = lists.release();
}

}  // namespace pumice::hal

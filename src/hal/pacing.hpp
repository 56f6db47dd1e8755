// Cuts commands into submits that each take a bounded time on the device at hand, to stay clear of GPU watchdogs.
//
// Work is counted in operations. A device starts with a cautious guess of how many it does in a second, and measuring
// corrects that. A dispatch that is too long for one submit runs as several ranges of its grid.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "hal/hal.hpp"

namespace pumice::hal {

struct Task {
  Command command;
  double operations = 0;  ///< About how much work it is, in arithmetic. It is 0 for all but a dispatch.
};

/// Runs the tasks one at a time and waits. Gives the seconds that each took, by the device's clock.
std::vector<double> time_tasks(Device& device, std::span<const Task> tasks, BindingTable table = {});

/// Tasks that run many times. Unless they are clearly short, their first run or two are measured, and then they are
/// recorded in as few lists as their times allow. Any number of threads may use it at once.
class PacedCommands {
 public:
  using Lists = std::vector<std::shared_ptr<CommandList>>;

  /// The tasks have the most operations that any run gives them. The device must outlive it.
  PacedCommands(Device& device, std::vector<Task> tasks);
  ~PacedCommands() { delete lists_.load(); }
  PacedCommands(const PacedCommands&) = delete;
  PacedCommands& operator=(const PacedCommands&) = delete;

  /// A list for each submit, or null while the tasks still have to be measured.
  const Lists* lists() const { return lists_; }

  /// Runs the tasks and waits. `actual` are the same tasks, with the operations that they have at this run's sizes.
  void run_and_measure(std::span<const Task> actual, BindingTable table) const;

 private:
  void record(std::span<const double> seconds) const;

  Device& device_;
  std::vector<Task> tasks_;
  mutable std::atomic<bool> has_run_ = false;
  mutable std::atomic<const Lists*> lists_ = nullptr;  // set once, with no lock that a fork could leave taken
};

}  // namespace pumice::hal

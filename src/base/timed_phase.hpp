// Says where the time of a load goes, in debug messages and to whoever shows progress.
#pragma once

#include <chrono>
#include <string_view>

namespace pumice {

/// Logs how long it lived, if that was a millisecond or more.
class TimedPhase {
 public:
  explicit TimedPhase(std::string_view name);
  ~TimedPhase();
  TimedPhase(const TimedPhase&) = delete;
  TimedPhase& operator=(const TimedPhase&) = delete;

 private:
  std::string_view name_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// From now on, any thread calls `watcher` with the name of a phase that starts, and with none when one ends.
void watch_phases(void (*watcher)(std::string_view));

}  // namespace pumice

// Debug messages that say where the time of a load goes.
#pragma once

#include <chrono>
#include <string_view>

namespace pumice {

/// Logs how long it lived, if that was a millisecond or more.
class TimedPhase {
 public:
  explicit TimedPhase(std::string_view name) : name_(name) {}
  ~TimedPhase();
  TimedPhase(const TimedPhase&) = delete;
  TimedPhase& operator=(const TimedPhase&) = delete;

 private:
  std::string_view name_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace pumice

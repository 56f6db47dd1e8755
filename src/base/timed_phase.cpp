// Says where the time of a load goes, in debug messages and to whoever shows progress.
#include "base/timed_phase.hpp"

#include <fmt/format.h>

#include <atomic>

#include "base/log.hpp"

namespace pumice {
namespace {

std::atomic<void (*)(std::string_view)> phase_watcher = nullptr;

}  // namespace

void watch_phases(void (*watcher)(std::string_view)) { phase_watcher = watcher; }

TimedPhase::TimedPhase(std::string_view name) : name_(name) {
  if (const auto watcher = phase_watcher.load()) watcher(name);
}

TimedPhase::~TimedPhase() {
  if (const auto watcher = phase_watcher.load()) watcher("");
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start_;
  if (taken.count() < 1 || !is_logged(LogLevel::kDebug)) return;
  try {
    log_message(LogLevel::kDebug, fmt::format("{} took {:.1f} ms", name_, taken.count()));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a message is not worth ending the process for
  }
}

}  // namespace pumice

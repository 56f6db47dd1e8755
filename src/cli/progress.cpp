// A line on the terminal that says what a long wait is for.
#include "cli/progress.hpp"

#include <fmt/format.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <string>

#include "base/system.hpp"

namespace pumice::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPatience(500);
constexpr std::chrono::milliseconds kTick(100);

struct StatusLine {
  // Spaces wipe the old text on any terminal, even one that knows no escape sequence.
  void show(std::string text) {
    if (text == shown) return;
    std::fputs(fmt::format("\r{:{}}\r{}", "", shown.size(), text).c_str(), stderr);
    shown = std::move(text);
  }

  std::mutex mutex;
  std::string shown;
  std::string phase;
  std::string tuned;
};

// It is never destroyed, since a driver's thread may log while the process exits.
StatusLine& status_line() {
  static auto* const line = new StatusLine;
  return *line;
}

void tick(const std::stop_token& stop, const std::string& task) {
  const Clock::time_point start = Clock::now();
  StatusLine& line = status_line();
  std::condition_variable_any never_notified;
  std::unique_lock lock(line.mutex);
  for (auto wait = kPatience; !never_notified.wait_for(lock, stop, wait, [&] { return stop.stop_requested(); });
       wait = kTick) {
    const std::string& detail = line.tuned.empty() ? line.phase : line.tuned;
    line.show(fmt::format("{}{}{} ({:.0f} s)", task, detail.empty() ? "" : ": ", detail,
                          std::chrono::duration<double>(Clock::now() - start).count()));
  }
  line.show("");
}

}  // namespace

Progress::Progress(std::string_view task) {
  if (os::is_terminal(stderr)) ticker_ = std::jthread(tick, std::string(task));
}

void Progress::note_phase(std::string_view phase) {
  const std::scoped_lock lock(status_line().mutex);
  status_line().phase = phase;
}

void Progress::count_tuned(size_t done, size_t total) {
  const std::scoped_lock lock(status_line().mutex);
  status_line().tuned = done < total ? fmt::format("tuned {} of {} steps", done, total) : "";
}

void Progress::print(std::string_view lines) {
  const std::scoped_lock lock(status_line().mutex);
  status_line().show("");
  fmt::print(stderr, "{}", lines);
}

}  // namespace pumice::cli

// Sending messages to the user's log callback.
#include "base/log.hpp"

#include <memory>
#include <mutex>

#include "base/system.hpp"

namespace pumice {
namespace {

struct Sink {
  std::mutex mutex;
  std::shared_ptr<const LogCallback> callback;
  LogLevel lowest = LogLevel::kWarning;
};

Sink& sink() {
  static auto* const kSink = new Sink;  // never destroyed: other threads may log while the process exits
  return *kSink;
}

/// A forked child must find the lock free, whatever other threads were doing.
[[gnu::constructor]] void hold_lock_across_fork() {
  const auto unlock = [] { sink().mutex.unlock(); };
  os::at_fork([] { sink().mutex.lock(); }, unlock, unlock);
}

std::shared_ptr<const LogCallback> listener(LogLevel level) {
  const std::scoped_lock lock(sink().mutex);
  return level >= sink().lowest ? sink().callback : nullptr;
}

}  // namespace

void set_log_callback(LogCallback callback, LogLevel lowest) {
  auto replacement = callback ? std::make_shared<const LogCallback>(std::move(callback)) : nullptr;
  const std::scoped_lock lock(sink().mutex);
  sink().callback.swap(replacement);
  sink().lowest = lowest;
}

bool is_logged(LogLevel level) { return listener(level) != nullptr; }

void log_message(LogLevel level, std::string_view message) {
  if (const auto callback = listener(level)) (*callback)(level, message);
}

}  // namespace pumice

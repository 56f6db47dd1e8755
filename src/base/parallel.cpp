// Spreading slow, one-off work such as building pipelines or packing weights over short-lived threads.
#include "base/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <future>
#include <system_error>
#include <thread>
#include <vector>

#include "base/activity.hpp"
#include "base/machine.hpp"
#include "base/system.hpp"

namespace pumice {

int available_cores() {
  if (os::were_other_threads_killed()) return 1;
  const int cores = os::allowed_cores().value_or(static_cast<int>(std::thread::hardware_concurrency()));
  return std::max(1, std::min(cores, container_limits().cores.value_or(cores)));
}

void run_in_parallel(size_t count, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&, caller = Activity::current()] {
    const Activity helping({}, caller);
    try {
      for (size_t index = next++; index < count && !failed; index = next++) {
        check_cancelled();
        task(index);
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> helpers;
    const size_t threads = std::min(count, static_cast<size_t>(available_cores()));
    try {
      while (helpers.size() + 1 < threads) helpers.emplace_back(work);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads only take longer
    }
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

void run_side_by_side(const std::function<void()>& own, const std::function<void()>& beside) {
  constexpr std::chrono::milliseconds kLookInterval(20);
  std::stop_source abandon;
  // With no thread to be had, it runs afterwards on this one.
  using enum std::launch;
  std::future<void> other =
      std::async(os::were_other_threads_killed() ? deferred : async | deferred, [&, caller = Activity::current()] {
        const Activity helping({.stop = abandon.get_token()}, caller);
        beside();
      });
  try {
    own();
    while (other.wait_for(kLookInterval) == std::future_status::timeout) check_cancelled();
  } catch (...) {
    abandon.request_stop();
    throw;
  }
  other.get();
}

}  // namespace pumice

// Events: work that ends later, on a thread that waits for the device so that the caller's need not.
#include "pjrt/event.hpp"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/fork.hpp"
#include "base/system.hpp"
#include "pjrt/entries.hpp"
#include "pjrt/plugin.hpp"

namespace pumice::pjrt {
namespace {

// A device works in order, so one thread that does the same is never late for any event.
class Waiter {
 public:
  // Never destroyed: its thread sleeps through the end of the process.
  static Waiter& get() {
    static auto* const kWaiter = new Waiter;
    return *kWaiter;
  }

  bool is_busy() const { return has_thread() && unfinished_ > 0; }

  std::shared_future<void> run(std::function<void()> work) {
    std::packaged_task<void()> task(std::move(work));
    std::shared_future<void> outcome = task.get_future();
    if (!has_thread()) {
      task();
      return outcome;
    }
    {
      const std::scoped_lock lock(mutex_);
      if (!is_started_) std::thread([this] { serve(); }).detach();
      is_started_ = true;
      tasks_.push_back(std::move(task));
      ++unfinished_;
    }
    has_tasks_.notify_one();
    return outcome;
  }

 private:
  bool has_thread() const { return fork_depth() == fork_depth_; }

  [[noreturn]] void serve() {
    os::name_this_thread("pumice-events");
    while (true) {
      std::unique_lock lock(mutex_);
      has_tasks_.wait(lock, [&] { return !tasks_.empty(); });
      std::packaged_task<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      --unfinished_;
    }
  }

  const uint32_t fork_depth_ = fork_depth();
  std::mutex mutex_;
  std::condition_variable has_tasks_;
  std::deque<std::packaged_task<void()>> tasks_;
  bool is_started_ = false;
  std::atomic<int64_t> unfinished_ = 0;
};

bool is_ready(const Event& event) {
  return event.outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void listen_to(const api::EventOnReady& record) {
  const auto tell = [outcome = record.event->outcome, listener = record.callback, argument = record.user_arg] {
    Failure* failure = nullptr;
    try {
      outcome.get();
    } catch (...) {
      failure = current_failure();
    }
    listener(failure, argument);
  };
  if (is_ready(*record.event)) return tell();
  Waiter::get().run(tell);
}

// A failure counts as the end, and waiting then reports it.
bool has_ended(execute::Completion& completion) try { return completion.is_done(); } catch (const Error&) {
  return true;
}

}  // namespace

Event* event_now(std::function<void()> work) {
  std::packaged_task<void()> task(std::move(work));
  task();
  return new Event{task.get_future()};
}

// A future keeps its task. So the work is let go of once it has run, with the memory that it holds.
Event* event_later(std::function<void()> work) {
  return new Event{Waiter::get().run([work = std::move(work)]() mutable { std::exchange(work, nullptr)(); })};
}

Event* event_of(const std::shared_ptr<execute::Completion>& completion) {
  if (!completion) return event_now([] {});
  if (has_ended(*completion)) return event_now([&] { completion->wait(); });
  return event_later([completion] { completion->wait(); });
}

bool has_pending_events() { return Waiter::get().is_busy(); }

void wait_for_events() {
  if (has_pending_events()) Waiter::get().run([] {}).wait();
}

void offer_events(api::Table& table) {
  const auto await = [](const api::Action<Event>& action) { action.object->outcome.get(); };
  offer_to_destroy(table.event_destroy);
  answer(table.event_is_ready, [](const Event& event) { return is_ready(event); });
  offer(table.event_error, await);
  offer(table.event_await, await);
  offer(table.event_on_ready, [](const api::EventOnReady& record) { listen_to(record); });
}

}  // namespace pumice::pjrt

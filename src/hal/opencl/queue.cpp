// Submitting work, and keeping what it uses alive until it is done.
#include "hal/opencl/queue.hpp"

#include <algorithm>
#include <thread>

namespace pumice::hal::opencl {

Queue::~Queue() {
  if (const DriverRelease release; release) context_->drain();
}

uint64_t Queue::submit(std::span<const std::shared_ptr<hal::CommandList>> lists, BindingTable table) {
  const Api& api = context_->api();
  cl_command_queue queue = context_->main_queue();
  Submits released;  // outlives the lock, here and below: releasing is slow
  Submit work{.lists = {lists.begin(), lists.end()}, .table = {table.begin(), table.end()}};

  const std::scoped_lock lock(mutex_);
  released = collect();
  context_->require_not_lost();
  ShadowRanges stale;
  for (const auto& erased : lists) {
    CommandList& list = CommandList::of(erased.get(), *context_);
    list.bind(table);
    stale.add(list.used());
    work.written.add(list.written());
  }
  // Where unfinished work writes, the device is ahead of the shadow, and the host cannot have written since.
  for (const Submit& earlier : pending_) stale.remove(earlier.written);
  stale.upload(*context_, queue);
  for (const auto& list : lists) CommandList::of(list.get(), *context_).enqueue(queue, table);
  work.written.download(*context_, queue);

  cl_event end = nullptr;
  context_->check(api.enqueue_marker(queue, 0, nullptr, &end), "submit work");
  work.end = Owned<cl_event>(end, {api.release_event});
  context_->check(api.flush(queue), "submit work");
  work.serial = submitted_ + 1;
  pending_.push_back(std::move(work));
  return ++submitted_;
}

std::vector<double> Queue::time(const CommandList& list) {
  const std::scoped_lock lock(mutex_);
  const auto drain = [&] {
    context_->drain();
    context_->require_not_lost();
  };
  drain();
  std::vector<Owned<cl_event>> launches;
  list.used().upload(*context_, context_->side_queue());
  list.enqueue(context_->side_queue(), {}, &launches);
  list.written().download(*context_, context_->side_queue());
  drain();

  std::vector<double> seconds;
  for (const Owned<cl_event>& launch : launches) {
    const auto nanoseconds = [&](cl_profiling_info moment) {
      cl_ulong value = 0;
      context_->check(context_->api().get_event_time(launch.get(), moment, sizeof value, &value, nullptr), "time work");
      return value;
    };
    const cl_ulong taken = launch ? nanoseconds(CL_PROFILING_COMMAND_END) - nanoseconds(CL_PROFILING_COMMAND_START) : 0;
    seconds.push_back(static_cast<double>(taken) * 1e-9);
  }
  return seconds;
}

bool Queue::has_ended(cl_event event) {
  const Api& api = context_->api();
  cl_int status = CL_QUEUED;
  context_->note(api.get_event_info(event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, nullptr));
  if (status > CL_COMPLETE) return false;
  context_->note(status);
  context_->note(api.wait_for_events(1, &event));  // only a wait makes the work's writes visible, not the query
  return !context_->is_lost();
}

Queue::Submits Queue::collect() {
  auto first_unfinished = pending_.begin();
  for (; first_unfinished != pending_.end(); ++first_unfinished) {
    if (is_known_done(first_unfinished->serial)) continue;
    if (context_->is_lost() || !has_ended(first_unfinished->end.get())) break;
    finished_ = first_unfinished->serial;
  }
  if (context_->is_lost() && first_unfinished != pending_.end()) {
    context_->drain();  // even on a lost device, memory may be freed only after a wait
    first_unfinished = pending_.end();
  }
  Submits released;
  released.splice(released.end(), pending_, pending_.begin(), first_unfinished);
  return released;
}

void Queue::retire() {
  Submits released;
  const std::scoped_lock lock(mutex_);
  released = collect();
}

bool Queue::is_done(uint64_t serial) {
  retire();
  if (is_known_done(serial)) return true;
  context_->require_not_lost();
  return false;
}

// OpenCL has no wait with a time limit. The shortest sleep takes some 60 us, which is little after the first 4 ms.
bool Queue::wait_for(uint64_t serial, std::chrono::nanoseconds patience) {
  const auto start = std::chrono::steady_clock::now();
  while (!is_done(serial)) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > patience) return false;
    if (waited < std::chrono::milliseconds(4)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(waited / 128);
    }
  }
  return true;
}

void Queue::wait(uint64_t serial) {
  if (is_known_done(serial)) return;
  Submits released;
  std::unique_lock lock(mutex_);
  const auto work = std::ranges::find(pending_, serial, &Submit::serial);
  if (work != pending_.end() && !context_->is_lost()) {
    const auto end = work->end;
    cl_event event = end.get();
    lock.unlock();
    context_->note(context_->api().wait_for_events(1, &event));
    lock.lock();
    if (!context_->is_lost()) finished_ = std::max(finished_.load(), serial);
  }
  released = collect();
  if (!is_known_done(serial)) context_->require_not_lost();
}

}  // namespace pumice::hal::opencl

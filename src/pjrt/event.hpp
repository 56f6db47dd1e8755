// Events: work that ends later, on a thread that waits for the device so that the caller's need not.
#pragma once

#include <functional>
#include <future>
#include <memory>

#include "execute/completion.hpp"

namespace pumice::pjrt {

struct Event {
  std::shared_future<void> outcome;
};

// The caller of the plugin destroys each event. What the work throws is the event's error.

Event* event_now(std::function<void()> work);
/// The work starts once that of all earlier events has ended.
Event* event_later(std::function<void()> work);
/// The end of a call, or of nothing if `completion` is null.
Event* event_of(const std::shared_ptr<execute::Completion>& completion);

/// If not, the device has most likely finished all that it was given.
bool has_pending_events();

}  // namespace pumice::pjrt

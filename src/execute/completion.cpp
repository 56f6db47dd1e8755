// The end of one call, and what went wrong in it.
#include "execute/completion.hpp"

#include "base/activity.hpp"
#include "base/check.hpp"
#include "plan/checks.hpp"

namespace pumice::execute {

// A device works in order, so a copy of a copy need name only the call. A long chain would overflow the stack.
Completion::Completion(std::shared_ptr<hal::Fence> fence, const std::shared_ptr<Completion>& source)
    : fence_(std::move(fence)),
      faults_(std::make_shared<const std::vector<FaultSignal>>()),
      is_copy_(true),
      origin_(source && source->is_copy_ ? source->origin_ : source) {
  if (origin_) upstream_.push_back(origin_);
}

bool Completion::is_done() {
  const std::unique_lock lock(mutex_, std::try_to_lock);  // held only by a thread that is still waiting
  return lock && (!fence_ || fence_->is_done());
}

std::exception_ptr Completion::settle() {
  const std::scoped_lock lock(mutex_);
  if (!faults_) return failure_;
  try {
    if (fence_) fence_->wait();
    for (const auto& earlier : upstream_) earlier->wait();
    for (const auto& [offset, message] : *faults_) {
      const auto signal = std::to_integer<uint8_t>(signals_->mapped()[offset]);
      if (signal == 1) throw InputError(message);
      if (signal != 0) fail<Error>("{} {}", message, plan::describe_violation(signal));
    }
  } catch (const Cancelled&) {
    throw;  // only the wait was given up
  } catch (const Error&) {
    failure_ = std::current_exception();
  }
  fence_.reset();
  signals_.reset();
  faults_.reset();
  upstream_.clear();
  return failure_;
}

void Completion::wait() {
  if (const std::exception_ptr failure = settle()) std::rethrow_exception(failure);
}

}  // namespace pumice::execute

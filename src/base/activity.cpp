// What a thread is doing for the user: its name, for reports, and whether the user still wants it done.
#include "base/activity.hpp"

#include <fmt/format.h>

#include <utility>

namespace pumice {
namespace {

thread_local const Activity* innermost = nullptr;

}  // namespace

Activity::Activity(Details details, const Activity* outer)
    : details_(std::move(details)), outer_(outer), replaced_(std::exchange(innermost, this)) {}

Activity::~Activity() { innermost = replaced_; }

const Activity* Activity::current() { return innermost; }

bool can_be_cancelled() {
  for (const Activity* activity = innermost; activity != nullptr; activity = activity->outer_) {
    if (activity->details_.stop.stop_possible() || activity->details_.is_interrupted != nullptr) return true;
  }
  return false;
}

void check_cancelled() {
  for (const Activity* activity = innermost; activity != nullptr; activity = activity->outer_) {
    const Activity::Details& details = activity->details_;
    if (details.stop.stop_requested() || (details.is_interrupted != nullptr && details.is_interrupted()))
      throw Cancelled();
  }
}

std::string describe_activity() {
  std::string text;
  for (const Activity* activity = innermost; activity != nullptr; activity = activity->outer_) {
    const Activity::Details& details = activity->details_;
    if (details.what.empty()) continue;
    text += fmt::format("{}{}", text.empty() ? "" : ", ", details.what);
    if (!details.subject.empty()) text += fmt::format(" {:?}", details.subject);
  }
  return text;
}

}  // namespace pumice

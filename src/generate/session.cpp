// What stands behind a Generator: the scheduler and the engine, and how threads take turns to drive them.
#include "generate/session.hpp"

#include <chrono>

#include "base/activity.hpp"
#include "base/check.hpp"

namespace pumice::generate {
namespace {

// How often a thread that waits looks whether its call was cancelled.
constexpr std::chrono::milliseconds kWaitInterval(20);

class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<std::mutex>& lock) : lock_(lock) { lock_.unlock(); }
  ~Unlocked() { lock_.lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  std::unique_lock<std::mutex>& lock_;
};

int64_t count_gpu_layers(const Stage& last) {
  return hal_of(last.device)->target().has_host_memory ? 0 : last.end_layer - last.first_layer;
}

}  // namespace

// The right to use the engine. It is taken and given back with the mutex held.
class Session::Turn {
 public:
  explicit Turn(Session& session) : session_(session), stop_(session.driver_.emplace().get_token()) {}
  ~Turn() {
    session_.driver_.reset();
    session_.changed_.notify_all();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  const std::stop_token& stop() const { return stop_; }

 private:
  Session& session_;
  std::stop_token stop_;
};

Session::Session(const std::shared_ptr<const Decoder>& decoder, const Device& device, const Placement& placement)
    : device(device),
      limits(placement.limits),
      vocabulary(decoder->hyperparameters().vocabulary),
      layers_(decoder->hyperparameters().layers),
      gpu_layers_(count_gpu_layers(placement.stages.back())),
      scheduler_(limits),
      engine_(decoder, placement) {}

void Session::add(std::shared_ptr<Stream> stream) {
  const Entry entry(*this);
  scheduler_.add(std::move(stream));
}

std::optional<int32_t> Session::next(Stream& stream) {
  check_cancelled();
  Entry entry(*this);
  while (stream.unread() == 0 && !stream.has_ended()) {
    if (driver_ || warm_ups_waiting_ > 0) {
      wait_a_while(entry);
    } else {
      drive(entry);
    }
    if (stream.unread() > 0) break;
    const Unlocked unlocked(entry.lock);
    check_cancelled();
  }
  if (stream.unread() > 0) return stream.tokens[stream.read++];
  if (stream.failure) std::rethrow_exception(stream.failure);
  return std::nullopt;
}

void Session::wait_a_while(Entry& entry) { changed_.wait_for(entry.lock, kWaitInterval); }

// A GPU gets the next step before this one is read, so that it never waits for the host.
void Session::drive(Entry& entry) {
  const Turn turn(*this);
  try {
    const Activity activity({.stop = turn.stop()});
    if (in_flight_.empty()) start_step(entry);
    ensure(!in_flight_.empty(), "no stream can go on");
    const bool is_batch = !in_flight_.front().scheduled.step.is_chunk;
    if (engine_.runs_ahead() && in_flight_.size() == 1 && is_batch && scheduler_.is_decoding()) start_step(entry);
    finish_step(entry);
  } catch (const Cancelled&) {
    abandon_steps();  // whose streams another thread may still want
    if (!turn.stop().stop_requested()) throw;
  } catch (const std::exception&) {
    if (in_flight_.empty()) throw;
    fail_steps(std::current_exception());
  }
}

void Session::start_step(Entry& entry) {
  Scheduler::Scheduled scheduled = scheduler_.schedule();
  if (scheduled.step.spans.empty()) return;
  InFlight& step = in_flight_.emplace_back(std::move(scheduled));
  const Unlocked unlocked(entry.lock);
  step.results = engine_.start(step.scheduled.step);
}

void Session::finish_step(Entry& entry) {
  InFlight& step = in_flight_.front();
  std::vector<int32_t> drawn;
  {
    const Unlocked unlocked(entry.lock);
    drawn = std::exchange(step.results, {}).read();
  }
  scheduler_.complete(step.scheduled, drawn);
  in_flight_.pop_front();
}

void Session::fail_steps(const std::exception_ptr& failure) {
  for (const InFlight& step : in_flight_) {
    for (const auto& [stream, epoch] : step.scheduled.owners) {
      if (stream->has_ended()) continue;
      stream->failure = failure;
      scheduler_.remove(*stream);
    }
  }
  abandon_steps();
}

void Session::abandon_steps() {
  in_flight_.clear();
  scheduler_.abandon();
  engine_.recover();
}

void Session::close(Stream& stream) {
  const Entry entry(*this);
  if (stream.has_ended() && stream.unread() == 0) return;
  stream.read = std::ssize(stream.tokens);
  stream.failure = nullptr;
  stream.finish_reason = FinishReason::kCancelled;
  scheduler_.remove(stream);
  if (driver_ && scheduler_.is_idle()) driver_->request_stop();
  changed_.notify_all();
}

void Session::warm_up() {
  Entry entry(*this);
  while (driver_) {
    ++warm_ups_waiting_;  // or a thread that drives step after step would never let go
    wait_a_while(entry);
    --warm_ups_waiting_;
    if (!driver_) break;
    const Unlocked unlocked(entry.lock);
    check_cancelled();
  }
  const Turn turn(*this);
  try {
    const Unlocked unlocked(entry.lock);
    engine_.warm_up();
  } catch (const std::exception&) {
    abandon_steps();
    throw;
  }
}

std::optional<FinishReason> Session::finish_reason(const Stream& stream) {
  const Entry entry(*this);
  return stream.unread() == 0 ? stream.finish_reason : std::nullopt;
}

int64_t Session::cached_tokens(const Stream& stream) {
  const Entry entry(*this);
  return stream.cached_tokens.value_or(0);
}

GeneratorStats Session::stats() {
  const Entry entry(*this);
  GeneratorStats stats = scheduler_.stats();
  stats.layers = layers_;
  stats.gpu_layers = gpu_layers_;
  stats.recordings = engine_.recordings();
  return stats;
}

}  // namespace pumice::generate

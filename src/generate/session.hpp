// What stands behind a Generator: the scheduler and the engine, and how threads take turns to drive them.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/fork.hpp"
#include "generate/engine.hpp"
#include "generate/scheduler.hpp"

namespace pumice::generate {

/// Safe to use from several threads. It has none of its own: a caller that needs a token and finds none drives the
/// engine for one step, which serves all streams, while other callers wait. The mutex is never held during work on a
/// device, or while asking whether a call is cancelled, so all other methods return at once.
class Session {
 public:
  Session(const std::shared_ptr<const Decoder>& decoder, const Device& device, const Placement& placement);

  void add(std::shared_ptr<Stream> stream);
  std::optional<int32_t> next(Stream& stream);
  void close(Stream& stream);
  void warm_up();

  /// Empty until the stream's last token has been read.
  std::optional<FinishReason> finish_reason(const Stream& stream);
  int64_t cached_tokens(const Stream& stream);
  GeneratorStats stats();

  const Device device;
  const Limits limits;
  const int64_t vocabulary;

 private:
  /// Holds the mutex, unless a fork has left it without its thread. Then it throws.
  struct Entry {
    explicit Entry(Session& session) : use(session.fork_check_), lock(session.mutex_) {}
    ForkCheck::Use use;
    std::unique_lock<std::mutex> lock;
  };
  struct InFlight {
    Scheduler::Scheduled scheduled;
    Engine::Results results = {};
  };
  class Turn;

  void wait_a_while(Entry& entry);
  void drive(Entry& entry);
  void start_step(Entry& entry);
  void finish_step(Entry& entry);
  void fail_steps(const std::exception_ptr& failure);
  void abandon_steps();

  const int64_t layers_;
  const int64_t gpu_layers_;
  ForkCheck fork_check_;

  std::mutex mutex_;  // for these, and the streams
  std::condition_variable changed_;
  Scheduler scheduler_;
  std::optional<std::stop_source> driver_;  // set while a thread has the turn, and stopped if no stream is left
  int warm_ups_waiting_ = 0;

  // For the thread that has the turn.
  Engine engine_;
  std::deque<InFlight> in_flight_;  // the oldest first
};

}  // namespace pumice::generate

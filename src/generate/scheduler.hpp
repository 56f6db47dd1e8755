// Decides what each step computes, and which streams have the cache's pages. It knows no device.
#pragma once

#include <exception>
#include <list>
#include <memory>

#include "generate/page_pool.hpp"
#include "generate/placement.hpp"

namespace pumice::generate {

struct Stream {
  std::vector<int32_t> tokens;  ///< The prompt, and then what has been generated.
  int64_t prompt_length = 0;
  int64_t max_length = 0;  ///< Of `tokens`.
  SamplingOptions sampling;
  std::vector<int32_t> stop_tokens;  ///< In order.
  std::vector<uint32_t> seen;        ///< As in Draw.

  int64_t read = 0;  ///< The position of the next token for its reader.
  std::optional<int64_t> cached_tokens;
  std::optional<FinishReason> finish_reason;
  std::exception_ptr failure;

  // A stream that runs has a slot and pages.
  std::optional<int32_t> slot;
  std::vector<Page> pages;
  int64_t computed = 0;   ///< How many tokens' keys and values are known to be in the pages.
  int64_t scheduled = 0;  ///< The same once the steps that are in flight have run.
  uint64_t epoch = 0;     ///< Changes when those steps no longer count for it.

  int64_t unread() const { return std::ssize(tokens) - read; }
  bool has_ended() const { return finish_reason || failure; }
  void note_seen(int32_t token);
};

/// For one thread at a time. Steps must be completed in the order that they were scheduled in.
///
/// Streams get a place in the order that they came. When pages run out, the youngest gives up its place, and is
/// computed again later. A stream that is far ahead of its reader pauses, and gives up its place to any other. So the
/// oldest stream that someone waits for can always go on.
class Scheduler {
 public:
  /// Whose span a step's span is.
  struct Owner {
    std::shared_ptr<Stream> stream;
    uint64_t epoch = 0;
  };
  struct Scheduled {
    Step step;
    std::vector<Owner> owners;
  };

  explicit Scheduler(const Limits& limits);

  void add(std::shared_ptr<Stream> stream);
  /// Takes out a stream that has ended. Its pages stay in the cache.
  void remove(Stream& stream);

  /// The next step, which has no spans if there is nothing to do until a step in flight is complete.
  Scheduled schedule();
  /// `drawn` has a token for each span that asked for one, at the span's index.
  void complete(const Scheduled& scheduled, std::span<const int32_t> drawn);
  /// Gives up the steps that are in flight. What they were to compute is scheduled again.
  void abandon();

  bool is_idle() const { return streams_.empty(); }
  /// Whether a stream wants its next token, and has no prompt left.
  bool is_decoding() const;
  GeneratorStats stats() const;

 private:
  std::shared_ptr<Stream> next_prompt(Step& step);
  bool admit(Stream& stream, Step& step);
  void make_room_for_token(Stream& stream);
  bool preempt_paused();
  void preempt(Stream& stream);
  void vacate(Stream& stream);
  static void add_span(Scheduled& scheduled, const std::shared_ptr<Stream>& stream, int64_t count);
  void append(Stream& stream, int32_t token);

  Limits limits_;
  PagePool pool_;
  std::list<std::shared_ptr<Stream>> streams_;  // the oldest first
  std::vector<int32_t> free_slots_;
  bool is_turn_of_chunk_ = false;
  GeneratorStats counts_;
};

}  // namespace pumice::generate

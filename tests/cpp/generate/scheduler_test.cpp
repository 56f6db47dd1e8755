// The scheduler under random use, with a model that is only a hash of the cache's entries.
#include "generate/scheduler.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

namespace pumice::generate {
namespace {

constexpr int32_t kVocabulary = 50;

uint64_t mixed(uint64_t state, uint64_t value) { return (state ^ state >> 29 ^ value) * 0x9E3779B97F4A7C15 + 1; }
int32_t token_for(uint64_t state) { return static_cast<int32_t>((state >> 32) % kVocabulary); }

// As in a real model, an entry depends on all the entries before it. So any that is wrong changes all later tokens.
class FakeDevice {
 public:
  explicit FakeDevice(const Limits& limits) : cache_(limits.pages * kPageTokens), slots_(limits.streams) {}

  std::vector<int32_t> run(const Step& step) {
    for (const auto& [from, to] : step.copies)
      std::copy_n(cache_.begin() + from * kPageTokens, kPageTokens, cache_.begin() + to * kPageTokens);
    std::vector<int32_t> drawn;
    for (const Span& span : step.spans) {
      uint64_t state = 0;
      for (int64_t position = 0; position < span.end(); ++position) {
        uint64_t& entry = cache_[span.pages[position / kPageTokens] * kPageTokens + position % kPageTokens];
        if (position >= span.position) {
          const int32_t token = span.tokens[position - span.position];
          entry = mixed(state, token >= 0 ? token : slots_[-1 - token]);
        }
        state = mixed(state, entry);
      }
      drawn.push_back(span.draw ? slots_[span.draw->slot] = token_for(state) : kNoToken);
    }
    return drawn;
  }

 private:
  std::vector<uint64_t> cache_;
  std::vector<int32_t> slots_;
};

void expect_right(const Stream& stream) {
  uint64_t state = 0;
  for (int64_t position = 0; position < std::ssize(stream.tokens); ++position) {
    if (position >= stream.prompt_length) {
      ASSERT_EQ(stream.tokens[position], token_for(state)) << position;
    }
    state = mixed(state, mixed(state, stream.tokens[position]));
  }
}

class Simulation {
 public:
  Simulation(const Limits& limits, bool runs_ahead, uint32_t seed)
      : limits_(limits), runs_ahead_(runs_ahead), random_(seed), scheduler_(limits), device_(limits) {}

  GeneratorStats run() {
    for (int turn = 0; turn < 60; ++turn) {
      if (streams_.empty() || below(3) == 0) start();
      Stream& stream = *streams_[streams_.size() - 1 - below(std::min<int64_t>(std::ssize(streams_), 6))];
      if (below(10) > 0) {
        read(stream, below(40));
      } else if (!stream.has_ended()) {
        stream.finish_reason = FinishReason::kCancelled;
        scheduler_.remove(stream);
      }
    }
    std::ranges::shuffle(streams_, random_);
    for (const auto& stream : streams_) {
      read(*stream, limits_.context);
      expect_right(*stream);
    }
    return scheduler_.stats();
  }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  // Most prompts start as an earlier stream does.
  void start() {
    const auto stream = std::make_shared<Stream>();
    if (!streams_.empty()) stream->tokens = streams_[below(std::ssize(streams_))]->tokens;
    const int64_t length = 1 + below(limits_.context - 1);
    stream->tokens.resize(std::min(length, below(std::ssize(stream->tokens) + 1) + below(2) * limits_.context));
    while (std::ssize(stream->tokens) < length) stream->tokens.push_back(static_cast<int32_t>(below(kVocabulary)));
    stream->prompt_length = stream->read = length;
    stream->max_length = std::min(limits_.context, length + 1 + below(300));
    if (below(3) == 0) stream->stop_tokens = {0};
    scheduler_.add(streams_.emplace_back(stream));
  }

  void read(Stream& stream, int64_t count) {
    for (int64_t steps = 0; count > 0 && (stream.unread() > 0 || !stream.has_ended()); ++steps) {
      ASSERT_LT(steps, 100'000) << "the stream starves";
      if (stream.unread() == 0) {
        ASSERT_NO_FATAL_FAILURE(drive());
      } else {
        ++stream.read;
        --count;
      }
    }
  }

  void drive() {
    if (in_flight_.empty()) start_step();
    ASSERT_FALSE(in_flight_.empty()) << "no stream can go on";
    if (runs_ahead_ && in_flight_.size() == 1) start_step();
    if (below(100) == 0) {
      in_flight_.clear();
      scheduler_.abandon();
      return;
    }
    scheduler_.complete(in_flight_.front().first, in_flight_.front().second);
    in_flight_.pop_front();
  }

  void start_step() {
    const Scheduler::Scheduled scheduled = scheduler_.schedule();
    const Step& step = scheduled.step;
    int64_t tokens = 0;
    for (const Span& span : step.spans) tokens += std::ssize(span.tokens);
    EXPECT_LE(tokens, step.is_chunk ? limits_.chunk : limits_.max_rows());
    EXPECT_TRUE(!step.is_chunk || (step.spans.size() == 1 && tokens >= 2));
    EXPECT_TRUE(tokens > 0 || step.copies.empty());
    if (tokens > 0) in_flight_.emplace_back(scheduled, device_.run(step));
  }

  Limits limits_;
  bool runs_ahead_;
  std::mt19937 random_;
  Scheduler scheduler_;
  FakeDevice device_;
  std::vector<std::shared_ptr<Stream>> streams_;
  std::deque<std::pair<Scheduler::Scheduled, std::vector<int32_t>>> in_flight_;
};

TEST(Scheduler, EveryStreamEndsWithTheTokensThatItWouldGetAlone) {
  uint64_t preemptions = 0;
  for (uint32_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    const bool is_gpu = seed % 2 == 1;
    const int64_t pages = seed < 22 ? 1 + seed % 7 : 36;  // the last ones are too long to join in rows
    const Limits limits{.context = pages * kPageTokens,
                        .pages = pages * (1 + seed % 3),
                        .streams = 1 + seed % 5,
                        .chunk = 100,
                        .pads_batches = is_gpu,
                        .has_cheap_rows = is_gpu,
                        .has_lazy_memory = !is_gpu};
    const GeneratorStats stats = Simulation(limits, is_gpu, seed).run();
    EXPECT_EQ(stats.running_streams + stats.waiting_streams + stats.used_cache_tokens, 0);
    EXPECT_GT(stats.cached_tokens, 0);
    preemptions += stats.preemptions;
  }
  EXPECT_GT(preemptions, 0);
}

TEST(PagePool, MemoryThatCostsNothingUntilItIsUsedDoesNotGrowWithRequests) {
  PagePool pool(10'000, true);
  for (int32_t request = 0; request < 1000; ++request) {
    std::vector<Page> path;
    pool.extend(path);
    ASSERT_LT(path[0], 40);
    pool.record(path, std::vector{request}, 0);
    pool.release(path);
  }
  EXPECT_EQ(pool.acquire_prefix(std::vector{990, 1}).last_tokens, 1);
  EXPECT_EQ(pool.acquire_prefix(std::vector{0, 1}).last_tokens, 0);
}

}  // namespace
}  // namespace pumice::generate

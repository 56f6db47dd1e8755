// Decides what each step computes, and which streams have the cache's pages.
#include "generate/scheduler.hpp"

#include <algorithm>
#include <ranges>

#include "base/check.hpp"
#include "base/integers.hpp"

namespace pumice::generate {
namespace {

// A stream pauses once it has this many tokens that were not read.
constexpr int64_t kMaxUnread = 256;

// A prompt that joins other streams rides in the spare rows of their batches, since those read the weights anyway. But
// each row reads all its keys, so from this position on, the prompt goes in chunks between the batches.
constexpr int64_t kLastPositionInRows = 2048;

bool is_paused(const Stream& stream) { return stream.unread() >= kMaxUnread; }

// The tokens that are known and not scheduled. There are none while a token is being drawn.
int64_t backlog(const Stream& stream) { return std::max<int64_t>(0, std::ssize(stream.tokens) - stream.scheduled); }

bool has_prompt(const Stream& stream) { return stream.slot && !is_paused(stream) && backlog(stream) > 1; }

bool decodes(const Stream& stream) {
  return stream.slot && !is_paused(stream) && backlog(stream) <= 1 && stream.scheduled + 1 < stream.max_length;
}

// Whether it is under way, so that its reader would notice a long step.
bool is_flowing(const Stream& stream) { return decodes(stream) && stream.scheduled > stream.prompt_length; }

}  // namespace

void Stream::note_seen(int32_t token) {
  if (!seen.empty()) seen[token / kTokensPerWord] |= uint32_t{1} << token % kTokensPerWord;
}

Scheduler::Scheduler(const Limits& limits) : limits_(limits), pool_(limits.pages, limits.has_lazy_memory) {
  for (auto slot = static_cast<int32_t>(limits.streams); slot-- > 0;) free_slots_.push_back(slot);
}

void Scheduler::add(std::shared_ptr<Stream> stream) { streams_.push_back(std::move(stream)); }

void Scheduler::remove(Stream& stream) {
  vacate(stream);
  streams_.remove_if([&](const auto& other) { return other.get() == &stream; });
}

void Scheduler::vacate(Stream& stream) {
  if (!stream.slot) return;
  free_slots_.push_back(*stream.slot);
  stream.slot.reset();
  pool_.release(stream.pages);
  ++stream.epoch;
}

void Scheduler::preempt(Stream& stream) {
  vacate(stream);
  ++counts_.preemptions;
}

bool Scheduler::preempt_paused() {
  const auto victim = std::ranges::find_if(streams_, [](const auto& one) { return one->slot && is_paused(*one); });
  if (victim != streams_.end()) preempt(**victim);
  return victim != streams_.end();
}

bool Scheduler::is_decoding() const {
  return std::ranges::any_of(streams_, [](const auto& stream) { return decodes(*stream); });
}

Scheduler::Scheduled Scheduler::schedule() {
  Scheduled scheduled;
  Step& step = scheduled.step;
  for (const auto& stream : streams_) {
    if (decodes(*stream)) make_room_for_token(*stream);
  }
  std::shared_ptr<Stream> prompt = next_prompt(step);
  const auto can_decode = [](const auto& stream) {
    return decodes(*stream) && stream->scheduled < std::ssize(stream->pages) * kPageTokens;
  };
  const int64_t decoding = std::ranges::count_if(streams_, can_decode);
  const int64_t rows = limits_.rows_with_prompt(std::max<int64_t>(decoding, 1));

  // Streams that start together all get their first token before any goes on.
  const bool is_anyone_flowing = std::ranges::any_of(streams_, [](const auto& stream) { return is_flowing(*stream); });
  const bool is_alone = decoding == 0 || !is_anyone_flowing;
  const auto fits_in_rows = [](const Stream& stream) { return stream.scheduled < kLastPositionInRows; };
  step.is_chunk = prompt && (is_alone || (!fits_in_rows(*prompt) && is_turn_of_chunk_));
  is_turn_of_chunk_ = !step.is_chunk;
  if (step.is_chunk) {
    add_span(scheduled, prompt, std::min(backlog(*prompt), is_alone ? limits_.chunk : rows));
    return scheduled;
  }

  for (const auto& stream : streams_) {
    if (can_decode(stream)) add_span(scheduled, stream, 1);
  }
  for (int64_t spare = rows - decoding; prompt && fits_in_rows(*prompt) && spare > 0;) {
    const int64_t count = std::min(backlog(*prompt), spare);
    add_span(scheduled, prompt, count);
    spare -= count;
    prompt = spare > 0 ? next_prompt(step) : nullptr;
  }
  return scheduled;
}

// If it is itself the youngest, it keeps its pages and waits for others to end.
void Scheduler::make_room_for_token(Stream& stream) {
  if (stream.scheduled < std::ssize(stream.pages) * kPageTokens) return;
  while (pool_.available() == 0 && !preempt_paused()) {
    Stream& youngest =
        **std::ranges::find_if(streams_ | std::views::reverse, [](const auto& one) { return one->slot.has_value(); });
    if (&youngest == &stream) return;
    preempt(youngest);
  }
  pool_.extend(stream.pages);
}

// A stream is admitted only when its prompt is next, so that it finds what those before it have computed.
std::shared_ptr<Stream> Scheduler::next_prompt(Step& step) {
  const auto begun = std::ranges::find_if(streams_, [](const auto& stream) { return has_prompt(*stream); });
  if (begun != streams_.end()) return *begun;
  for (const auto& stream : streams_) {
    if (stream->slot || stream->unread() > 0) continue;
    while (!admit(*stream, step)) {
      if (!preempt_paused()) return nullptr;
    }
    if (has_prompt(*stream)) return stream;
  }
  return nullptr;
}

bool Scheduler::admit(Stream& stream, Step& step) {
  if (free_slots_.empty()) return false;
  // The last token is computed in any case, for its logits.
  PagePool::Prefix prefix = pool_.acquire_prefix(std::span(stream.tokens).first(stream.tokens.size() - 1));
  const int64_t shared = std::ssize(prefix.pages);
  const int64_t wanted = ceil_div<int64_t>(std::ssize(stream.tokens), kPageTokens);
  if (pool_.available() < wanted - shared) {
    pool_.release(prefix.pages);
    return false;
  }
  stream.slot = free_slots_.back();
  free_slots_.pop_back();
  stream.pages = std::move(prefix.pages);
  while (std::ssize(stream.pages) < wanted) pool_.extend(stream.pages);

  // The page that is copied may just have been given away, but it is not written before the step's copies are done.
  if (prefix.last_tokens > 0 && prefix.last != stream.pages[shared])
    step.copies.push_back({prefix.last, stream.pages[shared]});
  stream.computed = shared * kPageTokens;
  stream.scheduled = stream.computed + prefix.last_tokens;
  if (!stream.cached_tokens) {
    stream.cached_tokens = stream.scheduled;
    counts_.cached_tokens += stream.scheduled;
    counts_.prompt_tokens += stream.prompt_length;
  }
  return true;
}

void Scheduler::add_span(Scheduled& scheduled, const std::shared_ptr<Stream>& stream, int64_t count) {
  Span span{.position = stream->scheduled};
  if (backlog(*stream) == 0) {
    span.tokens = {token_in_slot(stream->slot.value())};
  } else {
    span.tokens.assign(stream->tokens.begin() + span.position, stream->tokens.begin() + span.position + count);
  }
  span.pages.assign(stream->pages.begin(), stream->pages.begin() + ceil_div(span.end(), kPageTokens));
  stream->scheduled = span.end();
  if (backlog(*stream) == 0) span.draw = {stream->slot.value(), stream->sampling, stream->seen};
  scheduled.step.spans.push_back(std::move(span));
  scheduled.owners.push_back({stream, stream->epoch});
}

void Scheduler::complete(const Scheduled& scheduled, std::span<const int32_t> drawn) {
  ++counts_.steps;
  for (size_t index = 0; index < scheduled.owners.size(); ++index) {
    Stream& stream = *scheduled.owners[index].stream;
    const Span& span = scheduled.step.spans[index];
    if (stream.epoch != scheduled.owners[index].epoch) continue;
    if (span.draw && drawn[index] == kNoToken) {
      stream.failure = std::make_exception_ptr(
          ModelError(fmt::format("the model's logits at position {} are NaN or infinite", span.end() - 1)));
    } else {
      pool_.record(stream.pages, std::span(stream.tokens).first(span.end()), stream.computed);
      stream.computed = span.end();
      if (span.draw) append(stream, drawn[index]);
    }
    if (stream.has_ended()) remove(stream);
  }
}

void Scheduler::append(Stream& stream, int32_t token) {
  if (std::ranges::binary_search(stream.stop_tokens, token)) {
    stream.finish_reason = FinishReason::kStop;
    return;
  }
  stream.tokens.push_back(token);
  stream.note_seen(token);
  ++counts_.generated_tokens;
  if (std::ssize(stream.tokens) == stream.max_length) stream.finish_reason = FinishReason::kLength;
}

void Scheduler::abandon() {
  for (const auto& stream : streams_) {
    stream->scheduled = stream->computed;
    ++stream->epoch;
  }
}

GeneratorStats Scheduler::stats() const {
  GeneratorStats stats = counts_;
  stats.running_streams = limits_.streams - free_slots_.size();
  stats.waiting_streams = streams_.size() - stats.running_streams;
  stats.cache_tokens = limits_.pages * kPageTokens;
  stats.used_cache_tokens = pool_.held() * kPageTokens;
  return stats;
}

}  // namespace pumice::generate

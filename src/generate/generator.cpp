// The public face of generating tokens.
#include <algorithm>
#include <cmath>
#include <random>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/files.hpp"
#include "generate/session.hpp"
#include "pumice/generate.hpp"

namespace pumice {
namespace {

// A penalty multiplies and divides logits in f32.
constexpr double kGreatestPenalty = 1e6;

void check_sampling(const SamplingOptions& options) {
  require<InputError>(options.temperature >= 0 && std::isfinite(options.temperature),
                      "temperature is {}, but must be finite, and 0 or more", options.temperature);
  require<InputError>(options.top_k >= 0, "top_k is {}, but must be 0 or more", options.top_k);
  require<InputError>(options.top_p >= 0 && options.top_p <= 1, "top_p is {}, but must be from 0 to 1", options.top_p);
  require<InputError>(options.min_p >= 0 && options.min_p <= 1, "min_p is {}, but must be from 0 to 1", options.min_p);
  require<InputError>(
      options.repetition_penalty >= 1 / kGreatestPenalty && options.repetition_penalty <= kGreatestPenalty,
      "repetition_penalty is {}, but must be from {:g} to {:g}", options.repetition_penalty, 1 / kGreatestPenalty,
      kGreatestPenalty);
}

void check_tokens(std::span<const int32_t> tokens, std::string_view what, int64_t vocabulary) {
  for (const int32_t token : tokens) {
    require<InputError>(token >= 0 && token < vocabulary, "{} has the token {}, but the model's are from 0 to {}", what,
                        token, vocabulary - 1);
  }
}

uint64_t fresh_seed() {
  std::random_device entropy;
  return uint64_t{entropy()} << 32 | entropy();
}

}  // namespace

Generator::Generator(const std::filesystem::path& path, const GeneratorOptions& options) {
  const std::string name = os::to_text(path);
  const Activity activity({.what = "loading", .subject = name, .stop = options.stop});
  const auto decoder = generate::Decoder::open(path, {.precision = options.precision, .quantize = options.quantize});
  const Device device = options.device ? *options.device : get_first_device();
  session_ = std::make_shared<generate::Session>(decoder, device, generate::place(*decoder, device, options));
}

TokenStream Generator::start(std::span<const int32_t> prompt, const StreamOptions& options) const {
  const int64_t length = std::ssize(prompt);
  require<InputError>(length > 0, "the prompt has no tokens");
  require<InputError>(length < context(), "the prompt has {} tokens, which leaves no room in a context of {}", length,
                      context());
  require<InputError>(options.max_tokens.value_or(0) >= 0, "max_tokens is {}, but must be 0 or more",
                      options.max_tokens.value_or(0));
  check_tokens(prompt, "the prompt", vocabulary_size());
  check_tokens(options.stop_tokens, "stop_tokens", vocabulary_size());
  check_sampling(options.sampling);

  const auto stream = std::make_shared<generate::Stream>();
  stream->tokens.assign(prompt.begin(), prompt.end());
  stream->prompt_length = stream->read = length;
  stream->max_length = length + std::min(options.max_tokens.value_or(context()), context() - length);
  stream->sampling = options.sampling;
  if (!options.sampling.seed) stream->sampling.seed = fresh_seed();
  stream->stop_tokens = options.stop_tokens;
  std::ranges::sort(stream->stop_tokens);
  if (options.sampling.repetition_penalty != 1)
    stream->seen.resize(ceil_div(vocabulary_size(), generate::kTokensPerWord));
  for (const int32_t token : prompt) stream->note_seen(token);

  if (stream->max_length == length) {
    stream->finish_reason = FinishReason::kLength;
  } else {
    session_->add(stream);
  }
  return {session_, stream};
}

void Generator::warm_up(const std::stop_token& stop) const {
  const Activity activity({.what = "warming a generator up", .stop = stop});
  std::shared_ptr(session_)->warm_up();
}

Device Generator::device() const { return session_->device; }
int64_t Generator::context() const { return session_->limits.context; }
int64_t Generator::vocabulary_size() const { return session_->vocabulary; }
int64_t Generator::max_streams() const { return session_->limits.streams; }
GeneratorStats Generator::stats() const { return session_->stats(); }

TokenStream& TokenStream::operator=(TokenStream&& other) noexcept {
  if (this != &other) close();
  session_ = std::exchange(other.session_, nullptr);
  stream_ = std::exchange(other.stream_, nullptr);
  return *this;
}

// The call owns the session too. So a forked child never destroys one whose locks and waiters it has inherited.
std::optional<int32_t> TokenStream::next(const std::stop_token& stop) const {
  const Activity activity({.what = "generating tokens", .stop = stop});
  try {
    return std::shared_ptr(session_)->next(*stream_);
  } catch (const Cancelled&) {
    close();
    throw;
  }
}

void TokenStream::close() const noexcept try {
  if (session_) session_->close(*stream_);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a fork has left the generator unusable anyway
}

std::optional<FinishReason> TokenStream::finish_reason() const { return session_->finish_reason(*stream_); }
int64_t TokenStream::cached_tokens() const { return session_->cached_tokens(*stream_); }

}  // namespace pumice

// What the scheduler asks the engine to compute.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "pumice/generate.hpp"

namespace pumice::generate {

/// The cache is handed out in pages, each with the keys and values of this many tokens in every layer.
inline constexpr int64_t kPageTokens = 64;
using Page = int32_t;

/// The most rows of a batch, and so the most streams that can run at once.
inline constexpr int64_t kMaxRows = 256;

/// Each running stream has a slot on the device, which holds the token that was last drawn for it. This stands for that
/// token, so a step can be queued before the host has read the one before.
constexpr int32_t token_in_slot(int32_t slot) { return -1 - slot; }

/// What is drawn from logits that are not numbers.
inline constexpr int32_t kNoToken = -1;

/// A set of tokens has a bit for each, in words of this many.
inline constexpr int64_t kTokensPerWord = 32;

/// A request for the token that follows a span.
struct Draw {
  int32_t slot = 0;
  SamplingOptions sampling;    ///< With a seed.
  std::vector<uint32_t> seen;  ///< The set of the stream's tokens, if they are penalised. It may lack the last.
};

/// Consecutive tokens of one stream.
struct Span {
  std::vector<int32_t> tokens;
  int64_t position = 0;     ///< Of the first.
  std::vector<Page> pages;  ///< The stream's, from its start up to the span's end.
  std::optional<Draw> draw = {};

  int64_t end() const { return position + std::ssize(tokens); }
};

struct PageCopy {
  Page from = 0;
  Page to = 0;
};

struct Step {
  std::vector<PageCopy> copies;  ///< These come first.
  /// A chunk is one span of two or more tokens, which read their keys together. Any other step is a batch, in which
  /// each token is a row that reads its own.
  bool is_chunk = false;
  std::vector<Span> spans;
};

}  // namespace pumice::generate

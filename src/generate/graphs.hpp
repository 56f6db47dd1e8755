// The graphs that run a stage's layers over the paged cache.
//
// Each layer's keys, and its values, are a state [shared heads, pages * kPageTokens, head size]. A call writes those of
// its tokens in place, and attention reads through each stream's page table. What no token has written may hold
// anything, since it lies beyond the causal bound.
#pragma once

#include <memory>
#include <vector>

#include "generate/placement.hpp"
#include "graph/source.hpp"

namespace pumice::generate {

using Dimensions = std::vector<Dimension>;

/// The output that becomes a state has the state's name after this. Such inputs and outputs come last.
inline constexpr std::string_view kNext = "next ";

/// A source whose last inputs are states, and whose last results are their next values.
std::shared_ptr<const Source> source_with_states(std::vector<TensorInfo> inputs, std::vector<TensorInfo> outputs,
                                                 std::span<const TensorInfo> states, BuildGraph build);

/// The keys and then the values of each of the stage's layers.
std::vector<TensorInfo> cache_states(const Decoder& decoder, const Stage& stage, const Limits& limits);
/// The state in which the last stage keeps the token of each slot.
TensorInfo slots_state(const Limits& limits);
/// The tokens themselves, where some are given by `token_in_slot`.
Value resolve_tokens(Value tokens, Value slots);

/// Runs the stage on a chunk, which is one row of "length" tokens, or on a batch, which is "rows" rows of one.
///
///   tokens     i32 [rows, length]
///   positions  i32 [rows, length]
///   places     i32 [rows, length]: where in the cache each token goes, or op::Scatter::kNowhere
///   table      i32 [rows, "pages"]
///   hidden     f32 [rows, length, hidden], unless it is the first stage
///
/// The last stage gives the logits of each row's last token, f32 [rows, vocabulary]. Any other gives `hidden`.
std::shared_ptr<const Source> layers_source(const std::shared_ptr<const Decoder>& decoder, const Stage& stage,
                                            const Limits& limits, bool is_chunk);

/// The cache's states, and then for each one of a single page. A page is copied by way of those, since a graph that
/// both read and wrote a state's pages could not update it in place.
std::vector<TensorInfo> with_spare_pages(std::vector<TensorInfo> cache);
/// Copies "page", an i32 scalar, to the spare page, or else the spare page to it.
std::shared_ptr<const Source> page_move_source(std::span<const TensorInfo> states, bool is_to_spare);

}  // namespace pumice::generate

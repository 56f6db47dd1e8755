// What the CPU's two attention routines share.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "cpu/anchors/key_rows.hpp"
#include "graph/hidden_keys.hpp"

namespace pumice::cpu {

inline Range overlap(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max<int64_t>(0, std::min(a.end(), b.end()) - begin)};
}

/// Attention's operands that have one number for each batch, and what follows from them for a query.
class QueryBounds {
 public:
  QueryBounds(const plan::Anchor& anchor, Specializer& specializer)
      : options_(std::get<op::Attention>(anchor.op)),
        keys_(specializer.value(anchor.operands[1].layout.extent(1))),
        offset_(specializer.value(options_.offset)) {
    const AttentionExtras<plan::Access> extras = anchor.attention_extras();
    skips_keys_ = skips_hidden_keys(options_, extras.bias.has_value());
    if (extras.sinks) sinks_ = specializer.view(*extras.sinks);
    if (extras.offsets) offsets_ = specializer.view(*extras.offsets);
    if (extras.lengths) lengths_ = specializer.view(*extras.lengths);
  }

  /// The keys that the window and the length let the query see.
  Range seen_keys(int64_t batch, int64_t query, Bindings bindings) const {
    constexpr int64_t kUnbounded = op::Attention::kUnbounded;
    const int64_t position = query + offset_ + (offsets_ ? *offsets_->at<int32_t>(batch, bindings) : 0);
    const int64_t first =
        options_.keys_before == kUnbounded ? 0 : std::clamp<int64_t>(position - options_.keys_before, 0, keys_);
    int64_t end = options_.keys_after == kUnbounded ? keys_ : std::min(keys_, position + options_.keys_after + 1);
    if (lengths_) end = std::min<int64_t>(end, *lengths_->at<int32_t>(batch, bindings));
    return {first, std::max<int64_t>(end - first, 0)};
  }

  /// The greatest length of runs of batches that all have the same bounds, or 0 if there is no limit.
  int64_t shared_batches() const {
    return std::gcd(offsets_ ? uniform_run(offsets_->axes[0]) : 0, lengths_ ? uniform_run(lengths_->axes[0]) : 0);
  }

  bool skips_keys() const { return skips_keys_; }

  /// The keys that take part in the softmax of any of some queries. No end of a range lies before an earlier query's.
  Range counted_keys(int64_t batch, Range queries, Bindings bindings) const {
    if (!skips_keys_) return {0, keys_};
    const int64_t first = seen_keys(batch, queries.begin, bindings).begin;
    return {first, seen_keys(batch, queries.end() - 1, bindings).end() - first};
  }

  /// The keys that take part for all of them.
  Range common_keys(int64_t batch, Range queries, Bindings bindings) const {
    if (!skips_keys_) return {0, keys_};
    return overlap(seen_keys(batch, queries.begin, bindings), seen_keys(batch, queries.end() - 1, bindings));
  }

  /// Minus infinity, which takes no weight, if there are no sinks.
  float sink(int64_t batch, Bindings bindings) const {
    return sinks_ ? *sinks_->at<float>(batch, bindings) : -INFINITY;
  }

 private:
  op::Attention options_;
  int64_t keys_;
  int64_t offset_;
  bool skips_keys_ = false;
  std::optional<View> sinks_, offsets_, lengths_;
};

/// For very few queries. Gives null for a step that it does not suit.
std::unique_ptr<Routine> make_decode_attention(const plan::Step& step, Specializer& specializer);

}  // namespace pumice::cpu

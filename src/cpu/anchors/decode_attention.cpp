// Attention for up to three queries, as in decoding. One row of scores is short enough to keep whole, so this is two
// mat-vecs around a plain softmax, with the head size in the lanes.
//
//         +-------+   +-+                                 +---------+   +-------+
//    keys |   K   | x |q|  -->  scores  --softmax-->      | weights | x |   V   | keys
//         +-------+   +-+                                 +---------+   +-------+
//
// Keys and values come a block at a time into the first-level cache, as floats, for all the heads that share them.
#include <cmath>

#include "cpu/anchors/attention.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// With more queries than this, or smaller heads, it pays to put the queries in the lanes.
constexpr int64_t kMostDecodeQueries = 3;
constexpr int64_t kLeastDecodeHeadSize = 16;

constexpr int64_t kMostHeads = 16;
// The floats of one block of keys or values.
constexpr int64_t kKeyBlockElements = 4096;

/// How many of the heads that share their keys go into one item of work.
int64_t heads_per_item(int64_t group, int64_t rows, int threads) {
  constexpr int64_t kHeadsPerFetch = 2;  // that take as long
  const auto time = [&](int64_t heads) { return ceil_div(rows / heads, threads) * (heads + kHeadsPerFetch); };
  int64_t best = 1;
  for (int64_t heads = 2; heads <= std::min(group, kMostHeads); ++heads) {
    if (group % heads == 0 && time(heads) < time(best)) best = heads;
  }
  return best;
}

/// An item of work is one query in some neighbouring heads, with all of its scores.
class DecodeAttention final : public Routine {
 public:
  DecodeAttention(const plan::Step& step, View q, Specializer& specializer)
      : simd_(specializer.simd()),
        options_(std::get<op::Attention>(step.anchor->op)),
        q_(std::move(q)),
        block_keys_(
            round_up(ceil_div(kKeyBlockElements, std::max(q_.axes[2].extent(), specializer.value(step.columns))), 4)),
        k_(*step.anchor, 1, block_keys_, specializer, workspace_),
        v_(*step.anchor, 2, block_keys_, specializer, workspace_),
        bounds_(*step.anchor, specializer),
        keys_(specializer.value(step.anchor->operands[1].layout.extent(1))),
        heads_(heads_per_item(std::gcd(std::gcd(k_.shared_batches(), v_.shared_batches()), bounds_.shared_batches()),
                              specializer.value(step.rows), specializer.threads())),
        panels_{v_.width(), simd_.panel_width},
        epilogue_(step, 1, panels_.extent, specializer, workspace_),
        key_offsets_(block_keys_),
        score_offsets_(heads_) {
    const int64_t score_stride = round_up(keys_, simd_.lanes) + kAliasPadding;
    AxisMap(block_keys_, k_.width()).write_offsets({0, block_keys_}, key_offsets_.data());
    AxisMap(heads_, score_stride).write_offsets({0, heads_}, score_offsets_.data());
    const AttentionExtras<plan::Access> extras = step.anchor->attention_extras();
    if (extras.bias) bias_ = specializer.view(*extras.bias);
    if (extras.mask) mask_ = specializer.view(*extras.mask);

    block_ = workspace_.reserve<float>(block_keys_ * std::max(k_.width(), v_.width()));
    partial_ = workspace_.reserve<float>(panels_.count() * heads_ * simd_.panel_width);
    results_ = workspace_.reserve<float>(heads_ * panels_.extent);
    scores_ = workspace_.reserve<float>(heads_ * score_stride);
    if (bias_ || mask_) row_ = workspace_.reserve<float>(keys_);
    work_ = work_of(specializer.value(step.rows) / heads_, (heads_ + 1) * keys_ * (panels_.extent / 4 + 8), workspace_);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t queries = q_.axes[1].extent(), first = item.index / queries * heads_, query = item.index % queries;
      const Range keys = bounds_.counted_keys(first, {query, 1}, bindings);
      std::array<bool, kMostHeads> are_numbers = {};
      multiply_keys(first, query, keys, bindings, item.workspace);
      for (int64_t head = 0; head < heads_ && keys.count > 0; ++head) {
        const std::span<float> scores(scores_.in(item.workspace) + score_offsets_[head], keys.count);
        finish_scores(scores, first + head, query, keys, bindings, item.workspace);
        are_numbers[head] = softmax(scores, bounds_.sink(first + head, bindings));
      }
      weigh_values(first, keys, bindings, item.workspace);
      for (int64_t head = 0; head < heads_; ++head) {
        float* results = results_.in(item.workspace) + head * panels_.extent;
        if (keys.count == 0) {  // a sink alone takes all the weight, and with none the softmax is 0 / 0
          const bool has_sink = std::isfinite(bounds_.sink(first + head, bindings));
          std::fill_n(results, panels_.extent, options_.zero_nan_rows || has_sink ? 0.0f : NAN);
        } else if (!are_numbers[head] && options_.zero_nan_rows) {
          std::fill_n(results, panels_.extent, 0.0f);
        }
        epilogue_.run({{(first + head) * queries + query, 1}, {0, panels_.extent}}, results, bindings, item.workspace);
      }
    });
  }

 private:
  void update(std::span<float> scores, ScalarOp op, const Operand& other) const {
    simd_.find_loop(op, DType::kF32)({1, std::ssize(scores), {Operand{scores.data()}, other}, scores.data()});
  }

  float reduce(std::span<const float> scores, ScalarOp op) const {
    float total = 0;
    simd_.find_reduction(op, DType::kF32,
                         Direction::kAlongLines)({1, std::ssize(scores), {Operand{scores.data()}}, &total});
    return total;
  }

  /// `visit` gets each block of the keys, counted from the first, while its rows are in `block_`.
  template <typename Visit>
  void for_each_block(const KeyRows& rows, int64_t batch, Range keys, Bindings bindings, std::byte* workspace,
                      const Visit& visit) const {
    for (int64_t done = 0; done < keys.count; done += block_keys_) {
      const Range block = overlap({keys.begin + done, block_keys_}, keys);
      rows.copy(batch, block, bindings, workspace, block_.in(workspace));
      rows.prefetch(batch, overlap({block.end(), block_keys_}, keys), bindings);
      visit(Range{done, block.count});
    }
  }

  void multiply_keys(int64_t first, int64_t query, Range keys, Bindings bindings, std::byte* workspace) const {
    for_each_block(k_, first, keys, bindings, workspace, [&](Range block) {
      for (int64_t head = 0; head < heads_; ++head) {
        simd_.dot_products({.rows = block.count,
                            .k = k_.width(),
                            .vector = q_.at<float>(first + head, bindings) + q_.axes[1].offset(query),
                            .matrix = block_.in(workspace),
                            .row_offsets = key_offsets_.data(),
                            .out = scores_.in(workspace) + score_offsets_[head] + block.begin});
      }
    });
  }

  /// Scales, masks and biases the products.
  void finish_scores(std::span<float> scores, int64_t batch, int64_t query, Range keys, Bindings bindings,
                     std::byte* workspace) const {
    const float factor = options_.softcap > 0 ? options_.scale / options_.softcap : options_.scale;
    update(scores, ScalarOp::kMul, {.data = &factor, .is_splat = true});
    if (options_.softcap > 0) {
      update(scores, ScalarOp::kTanh, {});
      update(scores, ScalarOp::kMul, {.data = &options_.softcap, .is_splat = true});
    }
    const auto row_of = [&]<typename T>(const View& view, T /*element*/) {
      gather_block(simd_, sizeof(T), view.at<T>(batch, bindings), view.axes[1], view.axes[2], {{query, 1}, keys},
                   row_.in(workspace), keys_);
      return Operand{row_.in(workspace)};
    };
    if (bias_ && options_.bias_first) update(scores, ScalarOp::kAdd, row_of(*bias_, float{}));
    if (mask_) {
      const Operand fill = {.data = &options_.fill, .is_splat = true};
      simd_.find_loop(ScalarOp::kSelect,
                      DType::kF32)({1, keys.count, {row_of(*mask_, uint8_t{}), {scores.data()}, fill}, scores.data()});
    }
    if (!bounds_.skips_keys()) {
      const Range seen = bounds_.seen_keys(batch, query, bindings);
      std::ranges::fill(scores.first(seen.begin), options_.fill);
      std::ranges::fill(scores.subspan(seen.end()), options_.fill);
    }
    if (bias_ && !options_.bias_first) update(scores, ScalarOp::kAdd, row_of(*bias_, float{}));
  }

  /// Says whether the weights are numbers.
  bool softmax(std::span<float> scores, float sink) const {
    const float largest = std::max(reduce(scores, ScalarOp::kMax), sink);
    update(scores, ScalarOp::kSub, {.data = &largest, .is_splat = true});
    update(scores, ScalarOp::kExp, {});
    const float sum = reduce(scores, ScalarOp::kAdd) + std::exp(sink - largest);
    update(scores, ScalarOp::kDiv, {.data = &sum, .is_splat = true});
    return !std::isnan(sum);
  }

  void weigh_values(int64_t first, Range keys, Bindings bindings, std::byte* workspace) const {
    for_each_block(v_, first, keys, bindings, workspace, [&](Range block) {
      for (int64_t index = 0, count = panels_.count(); index < count; ++index) {
        const Range panel = panels_[index];
        float* partial = partial_.in(workspace) + heads_ * panel.begin;
        simd_.multiply({.rows = heads_,
                        .columns = panel.count,
                        .k = block.count,
                        .a = scores_.in(workspace) + block.begin,
                        .row_offsets = score_offsets_.data(),
                        .b = block_.in(workspace) + panel.begin,
                        .b_stride = panels_.extent,
                        .partial = block.begin == 0 ? nullptr : partial,
                        .out = block.end() < keys.count
                                   ? Output{partial, simd_.panel_width}
                                   : Output{results_.in(workspace) + panel.begin, panels_.extent}});
      }
    });
  }

  const Simd& simd_;
  op::Attention options_;
  WorkspaceLayout workspace_;
  View q_;
  int64_t block_keys_;
  KeyRows k_, v_;
  QueryBounds bounds_;
  std::optional<View> bias_, mask_;
  int64_t keys_;
  int64_t heads_;  // of an item
  Cuts panels_;    // of the values' head size
  Epilogue epilogue_;
  Place<float> block_, partial_, results_, scores_, row_;
  std::vector<int64_t> key_offsets_;    // in a block
  std::vector<int64_t> score_offsets_;  // of each head
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_decode_attention(const plan::Step& step, Specializer& specializer) {
  if (std::get<op::Attention>(step.anchor->op).gives_statistics) return nullptr;
  View q = specializer.view(step.anchor->operands[0]);
  const int64_t value_size = specializer.value(step.columns);
  const bool suits = q.axes[1].extent() <= kMostDecodeQueries && q.axes[2].stride() == 1 &&
                     specializer.value(step.anchor->operands[1].layout.extent(1)) > 0 &&
                     std::min(q.axes[2].extent(), value_size) >= kLeastDecodeHeadSize &&
                     value_size % specializer.simd().lanes == 0;
  return suits ? std::make_unique<DecodeAttention>(step, std::move(q), specializer) : nullptr;
}

}  // namespace pumice::cpu

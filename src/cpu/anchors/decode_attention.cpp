// Attention for up to three queries, as in decoding. One row of scores is short enough to keep whole, so this is two
// mat-vecs around a plain softmax, with the head size in the lanes.
//
//         +-------+   +-+                                 +---------+   +-------+
//    keys |   K   | x |q|  -->  scores  --softmax-->      | weights | x |   V   | keys
//         +-------+   +-+                                 +---------+   +-------+
#include <cmath>

#include "cpu/anchors/attention.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// With more queries than this, or smaller heads, it pays to put the queries in the lanes.
constexpr int64_t kMostDecodeQueries = 3;
constexpr int64_t kLeastDecodeHeadSize = 16;

/// An item of work is one query, with all of its scores.
class DecodeAttention final : public Routine {
 public:
  DecodeAttention(const plan::Step& step, std::vector<View> operands, Specializer& specializer)
      : simd_(specializer.simd()),
        options_(std::get<op::Attention>(step.anchor->op)),
        operands_(std::move(operands)),
        bounds_(*step.anchor, specializer),
        keys_(operands_[1].axes[1].extent()),
        panels_{operands_[2].axes[2].extent(), simd_.panel_width},
        epilogue_(step, 1, panels_.extent, specializer, workspace_),
        scores_(workspace_.reserve<float>(keys_)),
        row_(workspace_.reserve<float>(keys_)),
        results_(workspace_.reserve<float>(panels_.extent)),
        key_offsets_(keys_),
        work_(work_of(specializer.value(step.rows), keys_ * (panels_.extent / 4 + 8), workspace_)) {
    operands_[1].axes[1].write_offsets({0, keys_}, key_offsets_.data());
    const AttentionExtras<plan::Access> extras = step.anchor->attention_extras();
    if (extras.bias) bias_ = specializer.view(*extras.bias);
    if (extras.mask) mask_ = specializer.view(*extras.mask);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t queries = operands_[0].axes[1].extent(), batch = item.index / queries;
      float* results = results_.in(item.workspace);
      const int64_t query = item.index % queries;
      const Range keys = bounds_.counted_keys(batch, {query, 1}, bindings);
      const float sink = bounds_.sink(batch, bindings);
      if (keys.count == 0) {  // a sink alone takes all the weight, and with none the softmax is 0 / 0
        std::fill_n(results, panels_.extent, options_.zero_nan_rows || std::isfinite(sink) ? 0.0f : NAN);
      } else {
        const std::span weights = score(batch, query, keys, bindings, item.workspace);
        if (softmax(weights, sink) || !options_.zero_nan_rows) {
          weigh(weights.data(), batch, keys, bindings, results);
        } else {
          std::fill_n(results, panels_.extent, 0.0f);
        }
      }
      epilogue_.run({{item.index, 1}, {0, panels_.extent}}, results, bindings, item.workspace);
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

  std::span<float> score(int64_t batch, int64_t query, Range keys, Bindings bindings, std::byte* workspace) const {
    const View& q = operands_[0];
    const std::span<float> scores(scores_.in(workspace), keys.count);
    simd_.dot_products({.rows = keys.count,
                        .k = q.axes[2].extent(),
                        .vector = q.at<float>(batch, bindings) + q.axes[1].offset(query),
                        .matrix = operands_[1].at<float>(batch, bindings),
                        .row_offsets = key_offsets_.data() + keys.begin,
                        .out = scores.data()});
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
    return scores;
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

  void weigh(const float* weights, int64_t batch, Range keys, Bindings bindings, float* results) const {
    constexpr int64_t kFirstRow = 0;
    for (int64_t panel = 0; panel < panels_.count(); ++panel) {
      simd_.multiply({.rows = 1,
                      .columns = panels_[panel].count,
                      .k = keys.count,
                      .a = weights,
                      .row_offsets = &kFirstRow,
                      .b = operands_[2].at<float>(batch, bindings) + operands_[2].axes[1].offset(keys.begin) +
                           panels_[panel].begin,
                      .b_stride = operands_[2].axes[1].stride(),
                      .out = {results + panels_[panel].begin}});
    }
  }

  const Simd& simd_;
  op::Attention options_;
  std::vector<View> operands_;
  QueryBounds bounds_;
  std::optional<View> bias_, mask_;
  int64_t keys_;
  Cuts panels_;  // of the values' head size
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  Place<float> scores_, row_, results_;
  std::vector<int64_t> key_offsets_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_decode_attention(const plan::Step& step, Specializer& specializer) {
  std::vector<View> operands;
  for (const plan::Access& operand : std::span(step.anchor->operands).first(3))
    operands.push_back(specializer.view(operand));
  const auto has_wide_heads = [](const View& view) {
    return view.axes[2].stride() == 1 && view.axes[2].extent() >= kLeastDecodeHeadSize;
  };
  const View &q = operands[0], &k = operands[1], &v = operands[2];
  const bool suits = q.axes[1].extent() <= kMostDecodeQueries && k.axes[1].extent() > 0 &&
                     std::ranges::all_of(operands, has_wide_heads) &&
                     v.axes[2].extent() % specializer.simd().lanes == 0;
  return suits ? std::make_unique<DecodeAttention>(step, std::move(operands), specializer) : nullptr;
}

}  // namespace pumice::cpu

// Matrix-vector products, and attention for a query or two, as in decoding. The depth fills the lanes.
#include <cmath>

#include "cpu/anchors/anchors.hpp"
#include "cpu/anchors/panels.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// With more vectors than this, or less depth, it pays to transpose them into a panel.
constexpr int64_t kMostVectors = 3;
constexpr int64_t kLeastDepth = 16;
// The rows of the matrix in one item of work.
constexpr int64_t kBlockRows = 64;

bool has_deep_rows(const View& view) { return view.axes[2].stride() == 1 && view.axes[2].extent() >= kLeastDepth; }

/// Both views have the axes [batch, rows, depth]. The result has a row for each row of A, which may be either.
class ThinMatMul final : public Routine {
 public:
  ThinMatMul(const plan::Step& step, View matrix, View vectors, bool matrix_is_a, Specializer& specializer)
      : simd_(specializer.simd()),
        matrix_(std::move(matrix)),
        vectors_(std::move(vectors)),
        matrix_is_a_(matrix_is_a),
        count_(vectors_.axes[1].extent()),
        depth_(vectors_.axes[2].extent()),
        blocks_{matrix_.axes[1].extent(), kBlockRows},
        epilogue_(step, matrix_is_a ? kBlockRows : count_, matrix_is_a ? count_ : kBlockRows, specializer, workspace_),
        copies_(workspace_.reserve<float>(count_ * depth_)),
        work_(work_of(matrix_.axes[0].extent() * blocks_.count(), blocks_[0].count * count_ * (depth_ / 4 + 8),
                      workspace_)) {
    matrix_.axes[1].write_offsets({0, kBlockRows}, row_offsets_.data());
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t batch = item.index / blocks_.count();
      const Range rows = blocks_[item.index % blocks_.count()];
      float* copies = copies_.in(item.workspace);
      if (item.previous < 0 || item.previous / blocks_.count() != batch) {
        gather_block(simd_, sizeof(float), vectors_.at<float>(batch, bindings), vectors_.axes[1], vectors_.axes[2],
                     {{0, count_}, {0, depth_}}, copies, depth_);
      }
      std::array<float, kBlockRows * kMostVectors> sums;
      for (int64_t vector = 0; vector < count_; ++vector) {
        simd_.dot_products({.rows = rows.count,
                            .depth = depth_,
                            .vector = copies + vector * depth_,
                            .matrix = matrix_.at<float>(batch, bindings) + matrix_.axes[1].offset(rows.begin),
                            .row_offsets = row_offsets_.data(),
                            .out = &sums[matrix_is_a_ ? vector : vector * rows.count],
                            .out_stride = matrix_is_a_ ? count_ : 1});
      }
      const Block tile = matrix_is_a_ ? Block{{batch * blocks_.extent + rows.begin, rows.count}, {0, count_}}
                                      : Block{{batch * count_, count_}, rows};
      epilogue_.run(tile, sums.data(), bindings, item.workspace);
    });
  }

 private:
  const Simd& simd_;
  View matrix_;
  View vectors_;
  bool matrix_is_a_;
  int64_t count_;  // of the vectors
  int64_t depth_;
  Cuts blocks_;
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  Place<float> copies_;
  std::array<int64_t, kBlockRows> row_offsets_ = {};
  ThreadPool::Work work_;
};

/// A row or two times weights that are narrower than f32. An item of work is one panel.
class NarrowMatVec final : public Routine {
 public:
  static constexpr int64_t kMostRows = 2;

  NarrowMatVec(const plan::Step& step, View a, const View& b, Specializer& specializer)
      : simd_(specializer.simd()),
        a_(std::move(a)),
        weights_(step.anchor->operands[1], b, specializer),
        count_(specializer.value(step.rows)),
        depth_(round_up(a_.axes[2].extent(), kNarrowDepthUnit)),
        panels_{b.axes[2].extent(), simd_.panel_width},
        epilogue_(step, count_, simd_.panel_width, specializer, workspace_),
        copies_(workspace_.reserve<float>(count_ * depth_)),
        sums_(workspace_.reserve<float>(count_ * simd_.panel_width)),
        work_(work_of(panels_.count(), count_ * depth_ * 2 * simd_.panel_width / simd_.lanes, workspace_)) {
    a_.axes[0].append(a_.axes[1]);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      float* copies = copies_.in(item.workspace);
      if (item.previous < 0) {
        std::fill_n(copies, count_ * depth_, 0.0f);
        gather_block(simd_, sizeof(float), a_.origin<float>(bindings), a_.axes[0], a_.axes[2],
                     {{0, count_}, {0, a_.axes[2].extent()}}, copies, depth_);
      }
      const Range columns = panels_[item.index];
      const NarrowPanel panel = weights_.panel(0, columns, bindings);
      float* sums = sums_.in(item.workspace);
      for (int64_t row = 0; row < count_; ++row)
        weights_.kernels().multiply(panel, copies + row * depth_, depth_, sums + row * columns.count);
      epilogue_.run({{0, count_}, columns}, sums, bindings, item.workspace);
    });
  }

 private:
  const Simd& simd_;
  View a_;
  NarrowWeights weights_;
  int64_t count_;
  int64_t depth_;
  Cuts panels_;
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  Place<float> copies_, sums_;
  ThreadPool::Work work_;
};

/// An item of work is one query, with all of its scores.
class ThinAttention final : public Routine {
 public:
  ThinAttention(const plan::Step& step, std::vector<View> operands, Specializer& specializer)
      : simd_(specializer.simd()),
        options_(std::get<op::Attention>(step.anchor->op)),
        operands_(std::move(operands)),
        keys_(operands_[1].axes[1].extent()),
        panels_{operands_[2].axes[2].extent(), simd_.panel_width},
        epilogue_(step, 1, panels_.extent, specializer, workspace_),
        scores_(workspace_.reserve<float>(keys_)),
        row_(workspace_.reserve<float>(keys_)),
        results_(workspace_.reserve<float>(panels_.extent)),
        key_offsets_(keys_),
        work_(work_of(specializer.value(step.rows), keys_ * (panels_.extent / 4 + 8), workspace_)) {
    operands_[1].axes[1].write_offsets({0, keys_}, key_offsets_.data());
    const auto [bias, mask, sinks, offsets, lengths] = step.anchor->attention_extras();
    if (bias) bias_ = specializer.view(*bias);
    if (mask) mask_ = specializer.view(*mask);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t queries = operands_[0].axes[1].extent(), batch = item.index / queries;
      float* weights = scores_.in(item.workspace);
      float* results = results_.in(item.workspace);
      score(batch, item.index % queries, bindings, item.workspace);
      if (softmax(weights) || !options_.zero_nan_rows) {
        weigh(weights, batch, bindings, results);
      } else {
        std::fill_n(results, panels_.extent, 0.0f);
      }
      epilogue_.run({{item.index, 1}, {0, panels_.extent}}, results, bindings, item.workspace);
    });
  }

 private:
  void update(float* scores, ScalarOp op, const Operand& other) const {
    simd_.find_loop(op, DType::kF32)({1, keys_, {Operand{scores}, other}, scores});
  }

  float reduce(const float* scores, ScalarOp op) const {
    float total = 0;
    simd_.find_reduction(op, DType::kF32, Direction::kAlongLines)({1, keys_, {Operand{scores}}, &total});
    return total;
  }

  void score(int64_t batch, int64_t query, Bindings bindings, std::byte* workspace) const {
    const View& q = operands_[0];
    float* scores = scores_.in(workspace);
    simd_.dot_products({.rows = keys_,
                        .depth = q.axes[2].extent(),
                        .vector = q.at<float>(batch, bindings) + q.axes[1].offset(query),
                        .matrix = operands_[1].at<float>(batch, bindings),
                        .row_offsets = key_offsets_.data(),
                        .out = scores});
    update(scores, ScalarOp::kMul, {.data = &options_.scale, .is_splat = true});
    const auto row_of = [&]<typename T>(const View& view, T /*element*/) {
      gather_block(simd_, sizeof(T), view.at<T>(batch, bindings), view.axes[1], view.axes[2], {{query, 1}, {0, keys_}},
                   row_.in(workspace), keys_);
      return Operand{row_.in(workspace)};
    };
    if (mask_) {
      const Operand fill = {.data = &options_.fill, .is_splat = true};
      simd_.find_loop(ScalarOp::kSelect, DType::kF32)({1, keys_, {row_of(*mask_, uint8_t{}), {scores}, fill}, scores});
    }
    if (bias_) update(scores, ScalarOp::kAdd, row_of(*bias_, float{}));
  }

  /// Says whether the weights are numbers.
  bool softmax(float* scores) const {
    const float largest = reduce(scores, ScalarOp::kMax);
    update(scores, ScalarOp::kSub, {.data = &largest, .is_splat = true});
    update(scores, ScalarOp::kExp, {});
    const float sum = reduce(scores, ScalarOp::kAdd);
    update(scores, ScalarOp::kDiv, {.data = &sum, .is_splat = true});
    return !std::isnan(sum);
  }

  void weigh(const float* weights, int64_t batch, Bindings bindings, float* results) const {
    constexpr int64_t kFirstRow = 0;
    for (int64_t panel = 0; panel < panels_.count(); ++panel) {
      simd_.multiply({.rows = 1,
                      .columns = panels_[panel].count,
                      .depth = keys_,
                      .a = weights,
                      .row_offsets = &kFirstRow,
                      .b = operands_[2].at<float>(batch, bindings) + panels_[panel].begin,
                      .b_stride = operands_[2].axes[1].stride(),
                      .out = {results + panels_[panel].begin}});
    }
  }

  const Simd& simd_;
  op::Attention options_;
  std::vector<View> operands_;
  std::optional<View> bias_, mask_;
  int64_t keys_;
  Cuts panels_;  // of the values' depth
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  Place<float> scores_, row_, results_;
  std::vector<int64_t> key_offsets_;
  ThreadPool::Work work_;
};

}  // namespace

bool has_few_columns(const plan::Anchor& anchor) {
  return is_at_most(anchor.operands[1].layout.extent(2), kMostVectors);
}

std::unique_ptr<Routine> make_thin_matmul(const plan::Step& step, Specializer& specializer) {
  View a = specializer.view(step.anchor->operands[0]);
  View b = specializer.view(step.anchor->operands[1]);
  const plan::Tensor& weights = specializer.tensor(step.anchor->operands[1].tensor);
  if (NarrowWeights::is_narrow(weights) && specializer.value(step.rows) <= NarrowMatVec::kMostRows)
    return std::make_unique<NarrowMatVec>(step, std::move(a), b, specializer);
  if (weights.pack || !is_float(b.dtype)) return nullptr;
  std::swap(b.axes[1], b.axes[2]);
  if (b.axes[1].extent() <= kMostVectors && has_deep_rows(a)) {
    return std::make_unique<ThinMatMul>(step, std::move(a), std::move(b), true, specializer);
  }
  if (a.axes[1].extent() <= kMostVectors && has_deep_rows(b)) {
    return std::make_unique<ThinMatMul>(step, std::move(b), std::move(a), false, specializer);
  }
  return nullptr;
}

std::unique_ptr<Routine> make_thin_attention(const plan::Step& step, Specializer& specializer) {
  std::vector<View> operands;
  for (const plan::Access& operand : step.anchor->operands) operands.push_back(specializer.view(operand));
  const View &q = operands[0], &k = operands[1], &v = operands[2];
  const bool suits = q.axes[1].extent() <= kMostVectors && k.axes[1].extent() > 0 && has_deep_rows(q) &&
                     has_deep_rows(k) && has_deep_rows(v) && v.axes[2].extent() % specializer.simd().lanes == 0;
  return suits ? std::make_unique<ThinAttention>(step, std::move(operands), specializer) : nullptr;
}

}  // namespace pumice::cpu

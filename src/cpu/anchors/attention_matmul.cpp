// A matmul by attention's weights, which are computed for one panel of rows and one block of columns at a time.
//
// As in flash attention, everything is transposed, with a row in each lane.
//
//                       rows        rows                                rows        rows
//             +---+    +-----+    +------+               +---------+  +-------+   +-------+
//    block of | B |  x | A^T |  = |scores|  --weigh-->   | right^T |x |weights| = |results|
//    columns  +---+    +-----+    +------+               +---------+  +-------+   +-------+
#include "graph/attention_matmul.hpp"

#include <numeric>

#include "cpu/anchors/anchors.hpp"
#include "cpu/body/epilogue.hpp"
#include "cpu/body/loops.hpp"

namespace pumice::cpu {
namespace {

// With these, the few arrays of a block stay in the first-level cache.
constexpr int64_t kMostBlockColumns = 48;
// The rows of one item of work, which share the cost of fetching each block.
constexpr int64_t kMostSetRows = 128;

template <typename T>
Operand splat(const T& value) {
  return {.data = &value, .is_splat = true};
}

class AttentionMatMul final : public Routine {
 public:
  AttentionMatMul(const plan::Step& step, Specializer& specializer)
      : simd_(specializer.simd()),
        options_(std::get<op::AttentionMatMul>(step.anchor->op)),
        in_(views_of(*step.anchor, specializer)),
        panels_{in_.a.axes[1].extent(), stride_},
        panel_sets_(Cuts::even(panels_.count(), std::max<int64_t>(1, kMostSetRows / stride_))),
        columns_(Cuts::even(in_.b.axes[1].extent(), kMostBlockColumns, kTileRows)),
        scores_(factors_of(in_.a, in_.b)),
        epilogue_(step, panels_[0].count, width_, specializer, workspace_),
        result_offsets_(width_) {
    if (in_.c) of_weights_ = factors_of(*in_.c, *in_.d);
    std::iota(result_offsets_.begin(), result_offsets_.end(), 0);
    right_ = workspace_.reserve<float>(columns_.size * width_);
    results_ = workspace_.reserve<float>(panel_sets_.size * width_ * stride_);
    for (Place<float>* place : {&weights_, &terms_, &hashes_, &spare_})
      *place = workspace_.reserve<float>(std::max(columns_.size, width_) * stride_);
    const int64_t vectors = panel_sets_.size * ceil_div(panels_[0].count, simd_.lanes);
    work_ = work_of(in_.a.axes[0].extent() * panel_sets_.count(), vectors * (columns_.extent + 4) * (3 * width_ + 30),
                    workspace_);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const Task task = {item.index / panel_sets_.count(), bindings, item.workspace};
      const Range panel_set = panel_sets_[item.index % panel_sets_.count()];
      const auto for_each_panel = [&](const auto& visit) {
        for (int64_t index = 0; index < panel_set.count; ++index)
          visit(Panel{task, index, panels_[panel_set.begin + index]});
      };
      for_each_panel([&](const Panel& panel) { start(panel); });
      const int64_t first_row = panels_[panel_set.begin].begin;
      const Range rows = {first_row, panels_[panel_set.end() - 1].end() - first_row};
      for (int64_t index = 0; index < columns_.count(); ++index) {
        const Range block = columns_[index];
        if (!sees(rows, block)) continue;
        fetch(in_.b, task, block, scores_.block);
        if (of_weights_) fetch(*in_.d, task, block, of_weights_->block);
        fetch(in_.right, task, block, right_);
        for_each_panel([&](const Panel& panel) {
          if (sees(panel.rows, block)) add_block(panel, block);
        });
      }
      for_each_panel([&](const Panel& panel) { write_results(panel); });
    });
  }

 private:
  using Views = AttentionMatMulOperands<View>;

  struct Task {
    int64_t batch;
    Bindings bindings;
    std::byte* workspace;
  };

  struct Panel : Task {
    int64_t index;  ///< In its set.
    Range rows;
  };

  /// The workspace of a b^T or c d^T.
  struct Factors {
    int64_t k;
    Place<float> panels;
    Place<float> block;
    std::vector<int64_t> offsets;
  };

  static Views views_of(const plan::Anchor& anchor, Specializer& specializer) {
    std::vector<View> views;
    views.reserve(anchor.operands.size());
    for (const plan::Access& operand : anchor.operands) views.push_back(specializer.view(operand));
    return Views::of(std::get<op::AttentionMatMul>(anchor.op), views);
  }

  Factors factors_of(const View& left, const View& right) {
    const int64_t k = left.axes[2].extent();
    Factors factors = {k, workspace_.reserve<float>(panel_sets_.size * k * stride_),
                       workspace_.reserve<float>(columns_.size * right.axes[2].extent()),
                       std::vector<int64_t>(columns_.size)};
    AxisMap(columns_.size, k).write_offsets({0, columns_.size}, factors.offsets.data());
    return factors;
  }

  bool sees(Range rows, Range columns) const {
    return columns.count > 0 && columns.end() > rows.begin - options_.columns_before &&
           columns.begin < rows.end() + options_.columns_after;
  }

  float* results_of(const Panel& panel) const { return results_.in(panel.workspace) + panel.index * width_ * stride_; }
  float* panel_of(const Factors& factors, const Panel& panel) const {
    return factors.panels.in(panel.workspace) + panel.index * factors.k * stride_;
  }

  /// Some columns of an operand's matrix, each as a line of the panel's rows. All its elements have four bytes.
  void transpose(const View& view, const Panel& panel, Range columns, float* to) const {
    if (panel.rows.count % simd_.lanes != 0) std::fill_n(to, columns.count * stride_, 0.0f);
    gather_block(simd_, sizeof(float), view.at<float>(panel.batch, panel.bindings), view.axes[2], view.axes[1],
                 {columns, panel.rows}, to, stride_);
  }

  void fetch(const View& view, const Task& task, Range block, Place<float> to) const {
    const int64_t width = view.axes[2].extent();
    gather_block(simd_, sizeof(float), view.at<float>(task.batch, task.bindings), view.axes[1], view.axes[2],
                 {block, {0, width}}, to.in(task.workspace), width);
  }

  void start(const Panel& panel) const {
    transpose(in_.a, panel, {0, scores_.k}, panel_of(scores_, panel));
    if (of_weights_) transpose(*in_.c, panel, {0, of_weights_->k}, panel_of(*of_weights_, panel));
    std::fill_n(results_of(panel), width_ * stride_, 0.0f);
  }

  /// An operand of m by n over the block. It may lie in the spare array, until that is next used.
  Operand lines(const View& view, const Panel& panel, Range block) const {
    const AxisMap& across = view.axes[2];
    if (view.axes[1].is_uniform())
      return {view.at<float>(panel.batch, panel.bindings) + across.offset(block.begin), across.stride(), true};
    transpose(view, panel, across.is_uniform() ? Range{0, 1} : block, spare_.in(panel.workspace));
    return {spare_.in(panel.workspace), across.is_uniform() ? 0 : stride_};
  }

  void multiply(const Factors& factors, const Panel& panel, Range block, float* to) const {
    simd_.multiply({.rows = block.count,
                    .columns = round_up(panel.rows.count, simd_.lanes),
                    .k = factors.k,
                    .a = factors.block.in(panel.workspace),
                    .row_offsets = factors.offsets.data(),
                    .b = panel_of(factors, panel),
                    .b_stride = stride_,
                    .out = {to, stride_}});
  }

  void drop_out(float* values, const Panel& panel, Range block) const {
    static constexpr float kZero = 0;
    float* hashes = hashes_.in(panel.workspace);
    float* spare = spare_.in(panel.workspace);
    const auto apply = [&](ScalarOp op, Operand x, Operand y, float* to) {
      find_loop(simd_, op, DType::kU32)({block.count, panel.rows.count, {x, y, x}, to, stride_});
      return Operand{to, stride_};
    };
    Operand hash = apply(ScalarOp::kOr, lines(*in_.row_seeds, panel, block), splat(kZero), hashes);
    apply(ScalarOp::kAdd, hash, lines(*in_.column_seeds, panel, block), hashes);
    for (const HashRound& round : kDropoutHash) {
      apply(ScalarOp::kXor, hash, apply(ScalarOp::kShiftRight, hash, splat(round.shift), spare), hashes);
      apply(ScalarOp::kMul, hash, splat(round.factor), hashes);
    }
    const Operand is_dropped = apply(ScalarOp::kLess, hash, splat(threshold_), spare);
    find_loop(simd_, ScalarOp::kSelect, DType::kF32)(
        {block.count, panel.rows.count, {is_dropped, splat(kZero), Operand{values, stride_}}, values, stride_});
  }

  void weigh(float* weights, const Panel& panel, Range block) const {
    const auto update = [&](float* values, ScalarOp op, Operand other) {
      const Operand own = {values, stride_};
      find_loop(simd_, op, DType::kF32)({block.count, panel.rows.count, {own, other, own}, values, stride_});
    };
    multiply(scores_, panel, block, weights);
    update(weights, ScalarOp::kMul, splat(options_.scale));
    if (in_.bias) update(weights, ScalarOp::kAdd, lines(*in_.bias, panel, block));
    update(weights, ScalarOp::kSub, lines(in_.maxima, panel, block));
    update(weights, ScalarOp::kExp, {weights, stride_});
    update(weights, ScalarOp::kMul, lines(in_.factors, panel, block));

    float* terms = of_weights_ ? terms_.in(panel.workspace) : weights;
    if (of_weights_) multiply(*of_weights_, panel, block, terms);
    if (in_.row_seeds) drop_out(terms, panel, block);
    if (of_weights_) {
      update(terms, ScalarOp::kSub, lines(*in_.deltas, panel, block));
      update(weights, ScalarOp::kMul, {terms, stride_});
    }
  }

  void hide(float* weights, Range rows, Range block) const {
    for (int64_t column = block.begin; column < block.end(); ++column, weights += stride_) {
      const auto lane_of = [&](int64_t row) { return weights + std::clamp<int64_t>(row - rows.begin, 0, rows.count); };
      std::fill(weights, lane_of(column - options_.columns_after), 0.0f);
      std::fill(lane_of(column + options_.columns_before + 1), weights + rows.count, 0.0f);
    }
  }

  void add_block(const Panel& panel, Range block) const {
    float* weights = weights_.in(panel.workspace);
    weigh(weights, panel, block);
    hide(weights, panel.rows, block);
    simd_.multiply({.rows = width_,
                    .columns = round_up(panel.rows.count, simd_.lanes),
                    .k = block.count,
                    .a = right_.in(panel.workspace),
                    .row_offsets = result_offsets_.data(),
                    .k_stride = width_,
                    .b = weights,
                    .b_stride = stride_,
                    .partial = results_of(panel),
                    .out = {results_of(panel), stride_}});
  }

  void write_results(const Panel& panel) const {
    float* upright = weights_.in(panel.workspace);
    simd_.transpose(width_, panel.rows.count, results_of(panel), stride_, upright, width_);
    const Block tile = {{panel.batch * panels_.extent + panel.rows.begin, panel.rows.count}, {0, width_}};
    epilogue_.run(tile, upright, panel.bindings, panel.workspace);
  }

  const Simd& simd_;
  op::AttentionMatMul options_;
  Views in_;
  int64_t stride_ = simd_.panel_width;
  int64_t width_ = in_.right.axes[2].extent();
  uint32_t threshold_ = dropout_threshold(options_);
  WorkspaceLayout workspace_;
  Cuts panels_;      // of the rows
  Cuts panel_sets_;  // of the panels
  Cuts columns_;
  Factors scores_;
  std::optional<Factors> of_weights_;
  Epilogue epilogue_;
  std::vector<int64_t> result_offsets_;
  Place<float> right_, results_, weights_, terms_, hashes_, spare_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_attention_matmul(const plan::Step& step, Specializer& specializer) {
  return std::make_unique<AttentionMatMul>(step, specializer);
}

}  // namespace pumice::cpu

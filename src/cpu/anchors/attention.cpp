// Attention, one panel of queries and one block of keys at a time.
//
// Everything is transposed, with a query in each lane: scores = K Q^T, and results = V^T weights. K and V are then
// the left operands of products, which are read where they lie, and the softmax needs no sum across a vector.
#include <limits>

#include "cpu/anchors/anchors.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// The scores of a block, and the queries or the results, fit the first-level cache together.
constexpr int64_t kMostKeys = 66;

constexpr float kNoBias = 0;

class Attention final : public Routine {
 public:
  Attention(const plan::Step& step, Specializer& specializer)
      : simd_(specializer.simd()),
        options_(std::get<op::Attention>(step.anchor->op)),
        q_(specializer.view(step.anchor->operands[0])),
        k_(specializer.view(step.anchor->operands[1])),
        v_(specializer.view(step.anchor->operands[2])),
        depth_(q_.axes[2].extent()),
        result_depth_(v_.axes[2].extent()),
        queries_{q_.axes[1].extent(), simd_.panel_width},
        keys_(Cuts::even(k_.axes[1].extent(), kMostKeys, kTileRows)),
        epilogue_(step, std::min(queries_.extent, queries_.size), result_depth_, specializer, workspace_),
        key_offsets_(keys_.size),
        result_offsets_(result_depth_) {
    if (step.anchor->operands.size() > 3) bias_ = specializer.view(step.anchor->operands[3]);
    k_.axes[1].write_offsets({0, keys_.size}, key_offsets_.data());
    v_.axes[2].write_offsets({0, result_depth_}, result_offsets_.data());

    const auto reserve_panel = [&](int64_t rows) { return workspace_.reserve<float>(rows * simd_.panel_width); };
    query_panel_ = reserve_panel(depth_);
    scores_ = reserve_panel(std::max(keys_.size, result_depth_));
    results_ = reserve_panel(result_depth_);
    maxima_ = reserve_panel(1);
    sums_ = reserve_panel(1);
    bias_panel_ = reserve_panel(bias_ ? keys_.size : 0);
    const int64_t vectors = ceil_div(std::min(queries_.extent, queries_.size), simd_.lanes);
    work_ = work_of(q_.axes[0].extent() * queries_.count(),
                    vectors * (keys_.extent + 4) * (depth_ + result_depth_ + 20), workspace_);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const Panel panel = {item.index / queries_.count(), queries_[item.index % queries_.count()], bindings,
                           item.workspace};
      transpose_into(query_panel_, q_, {0, depth_}, panel);
      // With a finite maximum, a block of minus infinities gives weights of 0 and not NaN.
      std::fill_n(maxima_.in(item.workspace), simd_.panel_width, std::numeric_limits<float>::lowest());
      std::fill_n(sums_.in(item.workspace), simd_.panel_width, 0.0f);
      for (int64_t block = 0; block < keys_.count(); ++block) attend(panel, keys_[block]);
      write_results(panel);
    });
  }

 private:
  struct Panel {
    int64_t batch;
    Range queries;
    Bindings bindings;
    std::byte* workspace;

    const float* matrix(const View& view) const { return view.origin<float>(bindings) + view.axes[0].offset(batch); }
  };

  /// Fills a panel from a view with the axes [batch, queries, rows].
  void transpose_into(Place<float> place, const View& view, Range rows, const Panel& panel) const {
    float* to = place.in(panel.workspace);
    if (panel.queries.count % simd_.lanes != 0) std::fill_n(to, rows.count * simd_.panel_width, 0.0f);
    gather_block(simd_, sizeof(float), panel.matrix(view), view.axes[2], view.axes[1], {rows, panel.queries}, to,
                 simd_.panel_width);
  }

  Operand bias(const Panel& panel, Range keys) const {
    if (!bias_ || keys.count == 0) return {.data = &kNoBias, .is_splat = true};
    const AxisMap& by_key = bias_->axes[2];
    if (bias_->axes[1].is_uniform()) return {panel.matrix(*bias_) + by_key.offset(keys.begin), by_key.stride(), true};
    transpose_into(bias_panel_, *bias_, keys, panel);
    return {bias_panel_.in(panel.workspace), simd_.panel_width};
  }

  void attend(const Panel& panel, Range keys) const {
    const int64_t width = round_up(panel.queries.count, simd_.lanes), stride = simd_.panel_width;
    float* scores = scores_.in(panel.workspace);
    float* results = results_.in(panel.workspace);
    const bool is_first = keys.begin == 0;
    simd_.multiply({.rows = keys.count,
                    .columns = width,
                    .depth = depth_,
                    .a = panel.matrix(k_) + k_.axes[1].offset(keys.begin),
                    .row_offsets = key_offsets_.data(),
                    .depth_stride = k_.axes[2].stride(),
                    .b = query_panel_.in(panel.workspace),
                    .b_stride = stride,
                    .out = {scores, stride}});
    simd_.softmax_step({.keys = keys.count,
                        .queries = width,
                        .scores = scores,
                        .scale = options_.scale,
                        .bias = bias(panel, keys),
                        .maxima = maxima_.in(panel.workspace),
                        .sums = sums_.in(panel.workspace),
                        .results = results,
                        .result_rows = is_first ? 0 : result_depth_});
    simd_.multiply({.rows = result_depth_,
                    .columns = width,
                    .depth = keys.count,
                    .a = panel.matrix(v_) + v_.axes[1].offset(keys.begin),
                    .row_offsets = result_offsets_.data(),
                    .depth_stride = v_.axes[1].stride(),
                    .b = scores,
                    .b_stride = stride,
                    .partial = is_first ? nullptr : results,
                    .out = {results, stride}});
  }

  void write_results(const Panel& panel) const {
    const int64_t count = panel.queries.count, stride = simd_.panel_width;
    float* results = results_.in(panel.workspace);
    float* sums = sums_.in(panel.workspace);
    // A sum is at least 1, unless all scores are minus infinity or one is NaN. With no keys there is nothing to weigh.
    for (int64_t query = 0; query < count; ++query) {
      const bool gives_zeros = !(sums[query] > 0) && (options_.zero_nan_rows || keys_.extent == 0);
      for (int64_t row = 0; gives_zeros && row < result_depth_; ++row) results[row * stride + query] = 0;
      sums[query] = gives_zeros ? 0 : 1 / sums[query];
    }
    simd_.find_loop(ScalarOp::kMul,
                    DType::kF32)({result_depth_, count, {Operand{results, stride}, Operand{sums}}, results, stride});

    float* upright = scores_.in(panel.workspace);
    simd_.transpose(result_depth_, count, results, stride, upright, result_depth_);
    const Block tile = {{panel.batch * queries_.extent + panel.queries.begin, count}, {0, result_depth_}};
    epilogue_.run(tile, upright, panel.bindings, panel.workspace);
  }

  const Simd& simd_;
  op::Attention options_;
  View q_, k_, v_;
  std::optional<View> bias_;
  int64_t depth_;
  int64_t result_depth_;
  Cuts queries_;
  Cuts keys_;
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  std::vector<int64_t> key_offsets_;
  std::vector<int64_t> result_offsets_;
  Place<float> query_panel_, scores_, results_, maxima_, sums_, bias_panel_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_attention(const plan::Step& step, Specializer& specializer) {
  if (std::unique_ptr<Routine> thin = make_thin_attention(step, specializer)) return thin;
  return std::make_unique<Attention>(step, specializer);
}

}  // namespace pumice::cpu

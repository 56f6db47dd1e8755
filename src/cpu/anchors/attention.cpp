// Attention, one panel of queries and one block of keys at a time.
//
// Everything is transposed, with a query in each lane: scores = K Q^T, and results = V^T weights. K and V are then
// the left operands of products, which need no packing, and the softmax needs no sum across a vector.
#include <limits>
#include <numeric>

#include "cpu/anchors/anchors.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// A block's scores are about the size of the first-level cache. Each block rescales the results, so few are better.
constexpr int64_t kMostKeys = 132;
// These share the cost of fetching a block.
constexpr int64_t kMostQueries = 256;
// The elements of a transposed bias that can wait in the second-level cache for the next head.
constexpr int64_t kMostKeptBias = 64 << 10;

constexpr float kNoBias = 0;

/// Groups of panels with up to kMostQueries, or with fewer if that leaves no thread idle at the end.
Cuts group_panels(const Cuts& panels, int64_t batches, int threads) {
  constexpr int64_t kQueriesPerFetch = 8;  // that take as long
  const auto time = [&](const Cuts& groups) {
    return ceil_div(batches * groups.count(), threads) * (groups.size * panels.size + kQueriesPerFetch);
  };
  Cuts best = Cuts::even(panels.count(), kMostQueries / panels.size);
  for (int64_t most = best.size - 1; most > 0; --most) {
    if (const Cuts groups = Cuts::even(panels.count(), most); time(groups) < time(best)) best = groups;
  }
  return best;
}

/// An item of work is a group of panels, which take each block of keys in turn while it is in the cache.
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
        panels_{q_.axes[1].extent(), simd_.panel_width},
        groups_(group_panels(panels_, q_.axes[0].extent(), specializer.threads())),
        keys_(Cuts::even(k_.axes[1].extent(), kMostKeys, kTileRows)),
        epilogue_(step, panels_[0].count, result_depth_, specializer, workspace_),
        key_offsets_(keys_.size),
        result_offsets_(result_depth_) {
    if (step.anchor->operands.size() > 3) bias_ = specializer.view(step.anchor->operands[3]);
    keeps_bias_ = keys_.extent * groups_.size * simd_.panel_width <= kMostKeptBias;
    AxisMap(keys_.size, depth_).write_offsets({0, keys_.size}, key_offsets_.data());
    std::iota(result_offsets_.begin(), result_offsets_.end(), 0);

    const auto reserve_panel = [&](int64_t rows) { return workspace_.reserve<float>(rows * simd_.panel_width); };
    const int64_t bias_rows = !bias_ ? 0 : keeps_bias_ ? keys_.extent : keys_.size;
    for (int64_t panel = 0; panel < groups_.size; ++panel) {
      places_.push_back({reserve_panel(depth_), reserve_panel(result_depth_), reserve_panel(1), reserve_panel(1),
                         reserve_panel(bias_rows)});
    }
    scores_ = reserve_panel(std::max(keys_.size, result_depth_));
    key_block_ = workspace_.reserve<float>(keys_.size * depth_);
    value_block_ = workspace_.reserve<float>(keys_.size * result_depth_);
    const int64_t vectors = groups_.size * ceil_div(panels_[0].count, simd_.lanes);
    work_ = work_of(q_.axes[0].extent() * groups_.count(), vectors * (keys_.extent + 4) * (depth_ + result_depth_ + 20),
                    workspace_);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const Call call = {item.index / groups_.count(), has_bias_in_place(item), bindings, item.workspace};
      const Range group = groups_[item.index % groups_.count()];
      const auto for_each_panel = [&](const auto& visit) {
        for (int64_t index = 0; index < group.count; ++index)
          visit(Panel{call, places_[index], panels_[group.begin + index]});
      };
      for_each_panel([&](const Panel& panel) { start(panel); });
      for (int64_t block = 0; block < keys_.count(); ++block) {
        copy_rows(k_, keys_[block], key_block_, call);
        copy_rows(v_, keys_[block], value_block_, call);
        for_each_panel([&](const Panel& panel) { attend(panel, keys_[block]); });
      }
      for_each_panel([&](const Panel& panel) { write_results(panel); });
    });
  }

 private:
  struct Call {
    int64_t batch;
    bool has_bias;  ///< It is already transposed, in the workspace.
    Bindings bindings;
    std::byte* workspace;

    const float* matrix(const View& view) const { return view.at<float>(batch, bindings); }
  };

  /// Each has a column for every query of a panel.
  struct Places {
    Place<float> factors, results, maxima, sums, bias;
  };

  struct Panel : Call, Places {
    Range queries;
  };

  /// Heads often share their mask.
  bool has_bias_in_place(const ThreadPool::Item& item) const {
    const int64_t groups = groups_.count();
    return bias_ && keeps_bias_ && item.previous >= 0 && item.previous % groups == item.index % groups &&
           bias_->axes[0].offset(item.previous / groups) == bias_->axes[0].offset(item.index / groups);
  }

  /// A head's rows usually lie far apart, at a stride that maps them all to a few sets of the cache.
  void copy_rows(const View& view, Range rows, Place<float> to, const Call& call) const {
    const int64_t width = view.axes[2].extent();
    gather_block(simd_, sizeof(float), call.matrix(view), view.axes[1], view.axes[2], {rows, {0, width}},
                 to.in(call.workspace), width);
  }

  /// Fills rows of a panel from a view with the axes [batch, queries, rows].
  void transpose(const View& view, Range rows, const Panel& panel, float* to) const {
    if (panel.queries.count % simd_.lanes != 0) std::fill_n(to, rows.count * simd_.panel_width, 0.0f);
    gather_block(simd_, sizeof(float), panel.matrix(view), view.axes[2], view.axes[1], {rows, panel.queries}, to,
                 simd_.panel_width);
  }

  void start(const Panel& panel) const {
    transpose(q_, {0, depth_}, panel, panel.factors.in(panel.workspace));
    // With a finite maximum, a block of minus infinities gives weights of 0 and not NaN.
    std::fill_n(panel.maxima.in(panel.workspace), simd_.panel_width, std::numeric_limits<float>::lowest());
    std::fill_n(panel.sums.in(panel.workspace), simd_.panel_width, 0.0f);
  }

  Operand bias(const Panel& panel, Range keys) const {
    if (!bias_ || keys.count == 0) return {.data = &kNoBias, .is_splat = true};
    const AxisMap& by_key = bias_->axes[2];
    if (bias_->axes[1].is_uniform()) return {panel.matrix(*bias_) + by_key.offset(keys.begin), by_key.stride(), true};
    float* transposed = panel.bias.in(panel.workspace) + (keeps_bias_ ? keys.begin * simd_.panel_width : 0);
    if (!panel.has_bias) transpose(*bias_, keys, panel, transposed);
    return {transposed, simd_.panel_width};
  }

  void attend(const Panel& panel, Range keys) const {
    const int64_t width = round_up(panel.queries.count, simd_.lanes), stride = simd_.panel_width;
    float* scores = scores_.in(panel.workspace);
    float* results = panel.results.in(panel.workspace);
    const bool is_first = keys.begin == 0;
    simd_.multiply({.rows = keys.count,
                    .columns = width,
                    .depth = depth_,
                    .a = key_block_.in(panel.workspace),
                    .row_offsets = key_offsets_.data(),
                    .b = panel.factors.in(panel.workspace),
                    .b_stride = stride,
                    .out = {scores, stride}});
    simd_.softmax_step({.keys = keys.count,
                        .queries = width,
                        .scores = scores,
                        .scale = options_.scale,
                        .bias = bias(panel, keys),
                        .maxima = panel.maxima.in(panel.workspace),
                        .sums = panel.sums.in(panel.workspace),
                        .results = results,
                        .result_rows = is_first ? 0 : result_depth_});
    simd_.multiply({.rows = result_depth_,
                    .columns = width,
                    .depth = keys.count,
                    .a = value_block_.in(panel.workspace),
                    .row_offsets = result_offsets_.data(),
                    .depth_stride = result_depth_,
                    .b = scores,
                    .b_stride = stride,
                    .partial = is_first ? nullptr : results,
                    .out = {results, stride}});
  }

  void write_results(const Panel& panel) const {
    const int64_t count = panel.queries.count, stride = simd_.panel_width;
    float* results = panel.results.in(panel.workspace);
    float* sums = panel.sums.in(panel.workspace);
    // A sum is at least 1, unless all scores are minus infinity, one is NaN, or there are no keys.
    for (int64_t query = 0; query < count; ++query) {
      const bool gives_zeros = !(sums[query] > 0) && (options_.zero_nan_rows || keys_.extent == 0);
      for (int64_t row = 0; gives_zeros && row < result_depth_; ++row) results[row * stride + query] = 0;
      sums[query] = gives_zeros ? 0 : 1 / sums[query];
    }
    simd_.find_loop(ScalarOp::kMul,
                    DType::kF32)({result_depth_, count, {Operand{results, stride}, Operand{sums}}, results, stride});

    float* upright = scores_.in(panel.workspace);
    simd_.transpose(result_depth_, count, results, stride, upright, result_depth_);
    const Block tile = {{panel.batch * panels_.extent + panel.queries.begin, count}, {0, result_depth_}};
    epilogue_.run(tile, upright, panel.bindings, panel.workspace);
  }

  const Simd& simd_;
  op::Attention options_;
  View q_, k_, v_;
  std::optional<View> bias_;
  bool keeps_bias_ = false;  // for all keys, and not one block at a time
  int64_t depth_;
  int64_t result_depth_;
  Cuts panels_;  // of the queries
  Cuts groups_;  // of the panels
  Cuts keys_;
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  std::vector<int64_t> key_offsets_;
  std::vector<int64_t> result_offsets_;
  std::vector<Places> places_;  // for each panel of a group
  Place<float> scores_, key_block_, value_block_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_attention(const plan::Step& step, Specializer& specializer) {
  if (std::unique_ptr<Routine> thin = make_thin_attention(step, specializer)) return thin;
  return std::make_unique<Attention>(step, specializer);
}

}  // namespace pumice::cpu

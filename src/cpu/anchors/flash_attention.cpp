// Flash attention: an online softmax over one panel of queries and one block of keys at a time.
//
// Everything is transposed, with a query in each lane. K and V are then the left operands of the two GEMMs, which need
// no packing, and the softmax needs no sum across a vector.
//
//                     queries     queries                             queries     queries
//           +---+     +-----+    +------+                 +-----+    +-------+   +-------+
//    block  | K |  x  | Q^T |  = |scores|  --softmax-->   | V^T |  x |weights| = |results|
//    of keys+---+     +-----+    +------+                 +-----+    +-------+   +-------+
#include <limits>
#include <numeric>

#include "cpu/anchors/anchors.hpp"
#include "cpu/anchors/attention.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// A block's scores are about the size of the first-level cache. Each block rescales the results, so few are better.
constexpr int64_t kMostKeys = 132;
// The queries of one item of work, which share the cost of fetching each block of keys.
constexpr int64_t kMostQueries = 256;
// The bytes of a transposed bias or mask that can wait in the second-level cache for the next head.
constexpr int64_t kMostKeptBytes = 256 << 10;

constexpr float kZero = 0;
constexpr Operand kNoBias = {.data = &kZero, .is_splat = true};

/// Sets of panels with up to kMostQueries, or with fewer if that leaves no thread idle at the end.
Cuts cut_into_sets(const Cuts& panels, int64_t batches, int threads) {
  constexpr int64_t kQueriesPerFetch = 8;  // that take as long
  const auto time = [&](const Cuts& panel_sets) {
    return ceil_div(batches * panel_sets.count(), threads) * (panel_sets.size * panels.size + kQueriesPerFetch);
  };
  Cuts best = Cuts::even(panels.count(), kMostQueries / panels.size);
  for (int64_t most = best.size - 1; most > 0; --most) {
    if (const Cuts panel_sets = Cuts::even(panels.count(), most); time(panel_sets) < time(best)) best = panel_sets;
  }
  return best;
}

/// Fills rows of a panel from a matrix whose axes are [queries, rows].
template <typename T>
void transpose_into_panel(const Simd& simd, const View& view, const T* matrix, Range rows, Range queries, T* to) {
  if (queries.count % simd.lanes != 0) std::fill_n(to, rows.count * simd.panel_width, T{});
  gather_block(simd, sizeof(T), matrix, view.axes[2], view.axes[1], {rows, queries}, to, simd.panel_width);
}

/// A bias or a mask, which the softmax wants with a line for each key.
template <typename T>
class ScoreOperand {
 public:
  /// `is_steady` says that each head visits the same keys.
  ScoreOperand(const Simd& simd, View view, const Cuts& keys, const Cuts& panel_sets, bool is_steady,
               WorkspaceLayout& workspace)
      : simd_(simd),
        view_(std::move(view)),
        panel_sets_(panel_sets.count()),
        is_kept_(is_steady && keys.extent * panel_sets.size * simd.panel_width * int64_t{sizeof(T)} <= kMostKeptBytes) {
    for (int64_t panel = 0; panel < panel_sets.size; ++panel)
      places_.push_back(workspace.reserve<T>((is_kept_ ? keys.extent : keys.size) * simd.panel_width));
  }

  /// The part for some keys, and for the queries of one panel of the item's set.
  Operand lines(Range keys, Range queries, int64_t panel, const ThreadPool::Item& item, Bindings bindings) const {
    const T* matrix = view_.at<T>(item.index / panel_sets_, bindings);
    const AxisMap& by_key = view_.axes[2];
    if (view_.axes[1].is_uniform()) return {matrix + by_key.offset(keys.begin), by_key.stride(), true};
    T* transposed = places_[panel].in(item.workspace) + (is_kept_ ? keys.begin * simd_.panel_width : 0);
    if (!is_in_place(item)) transpose_into_panel(simd_, view_, matrix, keys, queries, transposed);
    return {transposed, simd_.panel_width};
  }

 private:
  /// Heads often share their mask, and then the thread's last item has left it in the workspace.
  bool is_in_place(const ThreadPool::Item& item) const {
    return is_kept_ && item.previous >= 0 && item.previous % panel_sets_ == item.index % panel_sets_ &&
           view_.axes[0].offset(item.previous / panel_sets_) == view_.axes[0].offset(item.index / panel_sets_);
  }

  const Simd& simd_;
  View view_;
  int64_t panel_sets_;
  bool is_kept_;                  // for all keys, and not one block at a time
  std::vector<Place<T>> places_;  // for each panel of a set
};

/// An item of work is a set of panels, which take each block of keys in turn while it is in the cache.
class FlashAttention final : public Routine {
 public:
  FlashAttention(const plan::Step& step, Specializer& specializer)
      : simd_(specializer.simd()),
        options_(std::get<op::Attention>(step.anchor->op)),
        q_(specializer.view(step.anchor->operands[0])),
        k_(*step.anchor, 1, kMostKeys, specializer, workspace_),
        v_(*step.anchor, 2, kMostKeys, specializer, workspace_),
        bounds_(*step.anchor, specializer),
        head_size_(q_.axes[2].extent()),
        value_size_(v_.width()),
        panels_{q_.axes[1].extent(), simd_.panel_width},
        panel_sets_(cut_into_sets(panels_, q_.axes[0].extent(), specializer.threads())),
        keys_(Cuts::even(specializer.value(step.anchor->operands[1].layout.extent(1)), kMostKeys, kTileRows)),
        epilogue_(step, panels_[0].count, value_size_, specializer, workspace_),
        key_offsets_(keys_.size),
        result_offsets_(value_size_) {
    if (const AttentionExtras<plan::Access> extras = step.anchor->attention_extras(); keys_.extent > 0) {
      const bool is_steady = !bounds_.skips_keys() || (!extras.offsets && !extras.lengths);
      if (extras.bias) bias_.emplace(simd_, specializer.view(*extras.bias), keys_, panel_sets_, is_steady, workspace_);
      if (extras.mask) mask_.emplace(simd_, specializer.view(*extras.mask), keys_, panel_sets_, is_steady, workspace_);
    }
    AxisMap(keys_.size, head_size_).write_offsets({0, keys_.size}, key_offsets_.data());
    std::iota(result_offsets_.begin(), result_offsets_.end(), 0);

    const auto reserve_panel = [&](int64_t rows) { return workspace_.reserve<float>(rows * simd_.panel_width); };
    const auto reserve_keys = [&] { return workspace_.reserve<int32_t>(simd_.panel_width); };
    for (int64_t panel = 0; panel < panel_sets_.size; ++panel) {
      places_.push_back({reserve_panel(head_size_), reserve_panel(value_size_), reserve_panel(1), reserve_panel(1),
                         reserve_keys(), reserve_keys()});
    }
    scores_ = reserve_panel(std::max(keys_.size, value_size_));
    key_block_ = workspace_.reserve<float>(keys_.size * head_size_);
    value_block_ = workspace_.reserve<float>(keys_.size * value_size_);
    const int64_t vectors = panel_sets_.size * ceil_div(panels_[0].count, simd_.lanes);
    work_ = work_of(q_.axes[0].extent() * panel_sets_.count(),
                    vectors * (keys_.extent + 4) * (head_size_ + value_size_ + 20), workspace_);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const Task task = {item.index / panel_sets_.count(), &item, bindings, item.workspace};
      // Under a causal bound the last queries take the longest, so they go first.
      const Range panel_set = panel_sets_[panel_sets_.count() - 1 - item.index % panel_sets_.count()];
      const auto for_each_panel = [&](const auto& visit) {
        for (int64_t index = 0; index < panel_set.count; ++index)
          visit(Panel{task, places_[index], index, panels_[panel_set.begin + index]});
      };
      for_each_panel([&](const Panel& panel) { start(panel); });
      const int64_t first_query = panels_[panel_set.begin].begin;
      const Range queries = {first_query, panels_[panel_set.end() - 1].end() - first_query};
      const Range counted = bounds_.counted_keys(task.batch, queries, bindings);
      const Range common = bounds_.common_keys(task.batch, queries, bindings);
      for (int64_t index = counted.begin / keys_.size; counted.count > 0 && index * keys_.size < counted.end();
           ++index) {
        const Range block = overlap(keys_[index], counted);
        // A head's rows usually lie far apart, at a stride that maps them all to a few sets of the cache.
        k_.copy(task.batch, block, bindings, item.workspace, key_block_.in(item.workspace));
        v_.copy(task.batch, block, bindings, item.workspace, value_block_.in(item.workspace));
        const bool has_withheld = overlap(block, common).count < block.count && withhold_values(block, task);
        for_each_panel([&](const Panel& panel) {
          attend(panel, block);
          if (has_withheld) restore_values(panel, block);
        });
      }
      for_each_panel([&](const Panel& panel) { write_results(panel); });
    });
  }

 private:
  struct Task {
    int64_t batch;
    const ThreadPool::Item* item;
    Bindings bindings;
    std::byte* workspace;

    const float* matrix(const View& view) const { return view.at<float>(batch, bindings); }
  };

  /// Each has a column for every query of a panel.
  struct Places {
    Place<float> factors, results, maxima, sums;
    Place<int32_t> first_keys, key_ends;
  };

  struct Panel : Task, Places {
    int64_t index;  ///< In its set.
    Range queries;
  };

  void start(const Panel& panel) const {
    transpose_into_panel(simd_, q_, panel.matrix(q_), {0, head_size_}, panel.queries,
                         panel.factors.in(panel.workspace));
    // The sink is the first score of each row. With a finite maximum, a block of minus infinities gives weights of 0
    // and not NaN.
    const float sink = bounds_.sink(panel.batch, panel.bindings);
    const float maximum = std::max(std::numeric_limits<float>::lowest(), sink);
    std::fill_n(panel.maxima.in(panel.workspace), simd_.panel_width, maximum);
    std::fill_n(panel.sums.in(panel.workspace), simd_.panel_width, std::exp(sink - maximum));
    if (bounds_.counted_keys(panel.batch, panel.queries, panel.bindings).count == 0)
      std::fill_n(panel.results.in(panel.workspace), value_size_ * simd_.panel_width, 0.0f);
    for (int64_t lane = 0; options_.has_bounds() && lane < simd_.panel_width; ++lane) {
      const Range seen = bounds_.seen_keys(panel.batch, panel.queries.begin + lane, panel.bindings);
      panel.first_keys.in(panel.workspace)[lane] = static_cast<int32_t>(seen.begin);
      panel.key_ends.in(panel.workspace)[lane] = static_cast<int32_t>(seen.end());
    }
  }

  /// A weight of 0 does not hide a NaN or an infinity, so those leave a block that not all queries see. Says if any
  /// did.
  bool withhold_values(Range block, const Task& task) const {
    const std::span values(value_block_.in(task.workspace), block.count * value_size_);
    int found = 0;  // a sum, which compilers vectorise
    for (const float value : values) found += std::isfinite(value) ? 0 : 1;
    if (found > 0) std::ranges::replace_if(values, [](float value) { return !std::isfinite(value); }, 0.0f);
    return found > 0;
  }

  /// Gives what was withheld to the queries that see it.
  void restore_values(const Panel& panel, Range block) const {
    float* values = scores_.in(panel.workspace);  // which are no longer needed
    const int32_t* first_keys = panel.first_keys.in(panel.workspace);
    const int32_t* key_ends = panel.key_ends.in(panel.workspace);
    for (int64_t key = block.begin; key < block.end(); ++key) {
      v_.copy(panel.batch, {key, 1}, panel.bindings, panel.workspace, values);
      for (int64_t column = 0; column < value_size_; ++column) {
        const float value = values[column];
        if (std::isfinite(value)) continue;
        float* results = panel.results.in(panel.workspace) + column * simd_.panel_width;
        for (int64_t lane = 0; lane < panel.queries.count; ++lane)
          results[lane] += first_keys[lane] <= key && key < key_ends[lane] ? value : 0;
      }
    }
  }

  /// `block` has the keys and values that are in the workspace.
  void attend(const Panel& panel, Range block) const {
    const Range counted = bounds_.counted_keys(panel.batch, panel.queries, panel.bindings);
    const Range keys = overlap(block, counted);
    if (keys.count == 0) return;
    const bool needs_bounds =
        bounds_.skips_keys()
            ? overlap(keys, bounds_.common_keys(panel.batch, panel.queries, panel.bindings)).count < keys.count
            : options_.has_bounds();
    const int64_t width = round_up(panel.queries.count, simd_.lanes), stride = simd_.panel_width;
    float* scores = scores_.in(panel.workspace);
    float* results = panel.results.in(panel.workspace);
    const bool is_first = keys.begin == counted.begin;
    const auto lines = [&](const auto& operand) {
      return operand.lines(keys, panel.queries, panel.index, *panel.item, panel.bindings);
    };
    simd_.multiply({.rows = keys.count,
                    .columns = width,
                    .k = head_size_,
                    .a = key_block_.in(panel.workspace) + (keys.begin - block.begin) * head_size_,
                    .row_offsets = key_offsets_.data(),
                    .b = panel.factors.in(panel.workspace),
                    .b_stride = stride,
                    .out = {scores, stride}});
    simd_.softmax_step({.keys = keys.count,
                        .queries = width,
                        .scores = scores,
                        .scale = options_.scale,
                        .softcap = options_.softcap,
                        .bias = bias_ ? lines(*bias_) : kNoBias,
                        .mask = mask_ ? lines(*mask_) : Operand{},
                        .first_keys = needs_bounds ? panel.first_keys.in(panel.workspace) : nullptr,
                        .key_ends = panel.key_ends.in(panel.workspace),
                        .block_start = keys.begin,
                        .fill = options_.fill,
                        .bias_first = options_.bias_first,
                        .maxima = panel.maxima.in(panel.workspace),
                        .sums = panel.sums.in(panel.workspace),
                        .results = results,
                        .result_rows = is_first ? 0 : value_size_});
    simd_.multiply({.rows = value_size_,
                    .columns = width,
                    .k = keys.count,
                    .a = value_block_.in(panel.workspace) + (keys.begin - block.begin) * value_size_,
                    .row_offsets = result_offsets_.data(),
                    .k_stride = value_size_,
                    .b = scores,
                    .b_stride = stride,
                    .partial = is_first ? nullptr : results,
                    .out = {results, stride}});
  }

  void normalize(const Panel& panel) const {
    const int64_t count = panel.queries.count, stride = simd_.panel_width;
    float* results = panel.results.in(panel.workspace);
    float* sums = panel.sums.in(panel.workspace);
    // A sum is at least 1, unless all scores are minus infinity, one is NaN, or there are no keys.
    for (int64_t query = 0; query < count; ++query) {
      const bool gives_zeros = !(sums[query] > 0) && (options_.zero_nan_rows || keys_.extent == 0);
      for (int64_t row = 0; gives_zeros && row < value_size_; ++row) results[row * stride + query] = 0;
      sums[query] = gives_zeros ? 0 : 1 / sums[query];
    }
    simd_.find_loop(ScalarOp::kMul,
                    DType::kF32)({value_size_, count, {Operand{results, stride}, Operand{sums}}, results, stride});
  }

  void give_statistics(const Panel& panel) const {
    for (int64_t row = 0; row < value_size_; ++row) {
      std::copy_n((row % 2 == 0 ? panel.maxima : panel.sums).in(panel.workspace), simd_.panel_width,
                  panel.results.in(panel.workspace) + row * simd_.panel_width);
    }
  }

  void write_results(const Panel& panel) const {
    options_.gives_statistics ? give_statistics(panel) : normalize(panel);
    const int64_t count = panel.queries.count, stride = simd_.panel_width;
    const float* results = panel.results.in(panel.workspace);
    float* upright = scores_.in(panel.workspace);
    simd_.transpose(value_size_, count, results, stride, upright, value_size_);
    const Block tile = {{panel.batch * panels_.extent + panel.queries.begin, count}, {0, value_size_}};
    epilogue_.run(tile, upright, panel.bindings, panel.workspace);
  }

  const Simd& simd_;
  op::Attention options_;
  WorkspaceLayout workspace_;
  View q_;
  KeyRows k_, v_;
  QueryBounds bounds_;
  std::optional<ScoreOperand<float>> bias_;
  std::optional<ScoreOperand<uint8_t>> mask_;
  int64_t head_size_;
  int64_t value_size_;
  Cuts panels_;      // of the queries
  Cuts panel_sets_;  // of the panels
  Cuts keys_;
  Epilogue epilogue_;
  std::vector<int64_t> key_offsets_;
  std::vector<int64_t> result_offsets_;
  std::vector<Places> places_;  // for each panel of a set
  Place<float> scores_, key_block_, value_block_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_attention(const plan::Step& step, Specializer& specializer) {
  if (std::unique_ptr<Routine> decode = make_decode_attention(step, specializer)) return decode;
  return std::make_unique<FlashAttention>(step, specializer);
}

}  // namespace pumice::cpu

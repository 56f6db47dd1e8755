// A matmul whose rows are gathered, a tile at a time, into each thread's workspace. It serves all that cannot read the
// rows where they lie: activations that are rounded to bytes, a mat-vec with narrow weights, and a mixture of experts,
// whose rows are sorted so that each expert is read once.
//
//     rows       tiles, each of one matrix         a set of panels
//     +-----+    +-----+                           +---+---+---+ - - +
//     | e1  | -> | e0  |                           |   |   |   |     |
//     | e0  |    +-----+                     x     |   |   |   |     |
//     | e1  | -> | e1  |                           +---+---+---+ - - +
//     +-----+    | e1  |
//                +-----+
//
// An item of work is one tile times one set of panels. Each thread has a run of the items, and so few tiles to gather.
#include <numeric>

#include "cpu/anchors/anchors.hpp"
#include "cpu/anchors/lookup.hpp"
#include "cpu/anchors/panels.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// Up to this many rows, narrow weights are decoded again for each. That is sooner done than widening them.
constexpr int64_t kMostStreamedRows = 2;
// Each tile reads and decodes all the weights, so it should be tall. But it has to stay in the second-level cache.
constexpr int64_t kShortestTile = 16;
constexpr int64_t kTallestTile = 64;
constexpr int64_t kTileBytes = 256 << 10;
// The columns of a set share one run of the epilogue.
constexpr int64_t kSetColumns = 128;

/// How a tile is kept, and multiplied.
class TileProduct {
 public:
  virtual ~TileProduct() = default;

  virtual int64_t row_bytes() const = 0;
  /// Called once, with the most rows that a tile will have.
  virtual void reserve(int64_t rows, WorkspaceLayout& workspace) = 0;
  /// Where one row is to be put, with space to pad it to whole units. `keep` is called when it is there.
  virtual float* place(int64_t row, std::byte* workspace) const = 0;
  virtual void keep(int64_t /*row*/, int64_t /*rows*/, std::byte* /*workspace*/) const {}
  /// Writes whole vectors to `sums`, which has no Finish.
  virtual void multiply(int64_t matrix, int64_t rows, Range panel, const Output& sums, Bindings bindings,
                        std::byte* workspace) const = 0;
};

class RoundedTile final : public TileProduct {
 public:
  RoundedTile(const NarrowWeights& weights, int64_t k) : weights_(weights), k_(round_up(k, kNarrowKUnit)) {}

  int64_t row_bytes() const override { return k_ / kNarrowKUnit * int64_t{sizeof(RoundedUnit)}; }
  void reserve(int64_t rows, WorkspaceLayout& workspace) override {
    row_ = workspace.reserve<float>(k_);
    units_ = workspace.reserve<RoundedUnit>(rows * k_ / kNarrowKUnit);
  }
  float* place(int64_t /*row*/, std::byte* workspace) const override { return row_.in(workspace); }
  void keep(int64_t row, int64_t rows, std::byte* workspace) const override {
    weights_.rounded_kernels()->round(row_.in(workspace), k_, weights_.centre(), units_.in(workspace) + row, rows);
  }
  void multiply(int64_t matrix, int64_t rows, Range panel, const Output& sums, Bindings bindings,
                std::byte* workspace) const override {
    weights_.rounded_kernels()->multiply(weights_.panel(matrix, panel, bindings),
                                         {rows, k_, units_.in(workspace), sums.data, sums.stride});
  }

 private:
  NarrowWeights weights_;
  int64_t k_;
  Place<float> row_;
  Place<RoundedUnit> units_;
};

class FloatTile final : public TileProduct {
 public:
  FloatTile(const plan::Access& operand, const View& b, const std::optional<NarrowWeights>& narrow,
            Specializer& specializer)
      : simd_(specializer.simd()),
        narrow_(narrow),
        panels_(make_panels(operand, b, /*in_pairs=*/false, specializer)),
        k_tiles_(Cuts::even(b.axes[1].extent(), kTileK)),
        padded_k_(round_up(k_tiles_.extent, kNarrowKUnit)) {}

  int64_t row_bytes() const override { return k_tiles_.size * int64_t{sizeof(float)}; }
  void reserve(int64_t rows, WorkspaceLayout& workspace) override {
    row_offsets_.resize(rows);
    AxisMap(rows, padded_k_ + kAliasPadding).write_offsets({0, rows}, row_offsets_.data());
    rows_ = workspace.reserve<float>(rows * (padded_k_ + kAliasPadding));
    if (is_streamed(rows)) return;
    partial_ = workspace.reserve<float>(rows * simd_.panel_width);
    panels_->reserve(k_tiles_.size, workspace);
  }
  float* place(int64_t row, std::byte* workspace) const override { return rows_.in(workspace) + row_offsets_[row]; }

  void multiply(int64_t matrix, int64_t rows, Range panel, const Output& sums, Bindings bindings,
                std::byte* workspace) const override {
    if (narrow_ && is_streamed(rows)) {
      const NarrowPanel weights = narrow_->panel(matrix, panel, bindings);
      for (int64_t row = 0; row < rows; ++row)
        narrow_->kernels().multiply(weights, place(row, workspace), padded_k_, sums.data + row * sums.stride);
      return;
    }
    float* partial = partial_.in(workspace);
    for (int64_t index = 0; index < k_tiles_.count(); ++index) {
      panels_->multiply(matrix, {k_tiles_[index], panel}, bindings, workspace,
                        {.rows = rows,
                         .columns = round_up(panel.count, simd_.lanes),
                         .k = k_tiles_[index].count,
                         .a = rows_.in(workspace) + k_tiles_[index].begin,
                         .row_offsets = row_offsets_.data(),
                         .partial = index == 0 ? nullptr : partial,
                         .out = index + 1 == k_tiles_.count() ? sums : Output{partial, simd_.panel_width}});
    }
  }

 private:
  bool is_streamed(int64_t rows) const { return narrow_ && rows <= kMostStreamedRows; }

  const Simd& simd_;
  std::optional<NarrowWeights> narrow_;
  std::unique_ptr<PanelSource> panels_;
  Cuts k_tiles_;
  int64_t padded_k_;
  std::vector<int64_t> row_offsets_;
  Place<float> rows_, partial_;
};

/// The step's rows in the order that they are multiplied, cut into tiles.
struct Schedule {
  struct Tile {
    int64_t matrix;
    Range places;  ///< In `order`.
  };
  std::vector<int64_t> order;
  std::vector<Tile> tiles;

  /// `matrices` has that of each row.
  Schedule(std::span<const int64_t> matrices, int64_t tallest) : order(matrices.size()) {
    const auto matrix_of = [&](int64_t row) { return matrices[row]; };
    std::iota(order.begin(), order.end(), 0);
    if (!std::ranges::is_sorted(matrices)) std::ranges::stable_sort(order, {}, matrix_of);
    for (auto first = order.begin(); first != order.end();) {
      const auto last = std::ranges::upper_bound(first, order.end(), matrix_of(*first), {}, matrix_of);
      const Cuts cuts = Cuts::even(last - first, tallest);
      for (int64_t index = 0; index < cuts.count(); ++index)
        tiles.push_back({matrix_of(*first), {first - order.begin() + cuts[index].begin, cuts[index].count}});
      first = last;
    }
  }
};

class GatheredMatMul final : public Routine {
 public:
  /// `choice` gives the matrix of each batch, as `product` counts them.
  using Choice = std::function<int64_t(int64_t batch, Bindings bindings)>;

  GatheredMatMul(const plan::Step& step, std::unique_ptr<TileProduct> product, Choice choice, Specializer& specializer)
      : simd_(specializer.simd()),
        a_(specializer.view(step.anchor->operands[0])),
        product_(std::move(product)),
        choice_(std::move(choice)),
        rows_(specializer.value(step.rows)),
        tallest_(choose_height(specializer.threads())),
        sets_(cut_columns(specializer.value(step.columns), specializer.threads())),
        sums_stride_(round_up(sets_.size, simd_.lanes) + kAliasPadding),
        epilogue_(step, tallest_, sets_.size, specializer, workspace_),
        sums_(workspace_.reserve<float>(tallest_ * sums_stride_)) {
    product_->reserve(tallest_, workspace_);
    if (!choice_) fixed_.emplace(std::vector<int64_t>(rows_), tallest_);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    if (fixed_) return run(*fixed_, bindings, threads);
    const int64_t each = a_.axes[1].extent();
    std::vector<int64_t> matrices(rows_);
    for (int64_t batch = 0; batch * each < rows_; ++batch)
      std::fill_n(&matrices[batch * each], each, choice_(batch, bindings));
    run(Schedule(matrices, tallest_), bindings, threads);
  }

 private:
  int64_t choose_height(int threads) const {
    const int64_t cached = kTileBytes / std::max<int64_t>(product_->row_bytes(), 1);
    // Threads that share a tile all gather it.
    const int64_t own = choice_ ? rows_ : ceil_div(rows_, threads);
    return std::min(rows_, std::clamp(std::min(cached, own), kShortestTile, kTallestTile));
  }

  Cuts cut_columns(int64_t columns, int threads) const {
    constexpr int64_t kItemsPerThread = 8;  // so that they end at about the same time
    const int64_t sets = threads == 1 ? 1 : ceil_div(kItemsPerThread * threads, ceil_div(rows_, tallest_));
    return Cuts::even(columns, std::min(kSetColumns, columns / sets), simd_.panel_width);
  }

  void run(const Schedule& schedule, Bindings bindings, ThreadPool& threads) const {
    const int64_t sets = sets_.count(), tiles = std::ssize(schedule.tiles);
    constexpr int64_t kRowsPerDecoding = 2;  // that take as long as reading and decoding the weights
    const int64_t cycles = (rows_ / tiles + kRowsPerDecoding) * a_.axes[2].extent() * sets_.size / (4 * simd_.lanes);
    threads.parallel_for(work_of(tiles * sets, cycles, workspace_), [&](const ThreadPool::Item& item) {
      const auto& [matrix, places] = schedule.tiles[item.index / sets];
      const auto rows = std::span(schedule.order).subspan(places.begin, places.count);
      if (item.previous < 0 || item.previous / sets != item.index / sets) gather(rows, bindings, item.workspace);
      const Range columns = sets_[item.index % sets];
      const Cuts panels = {columns.count, simd_.panel_width};
      for (int64_t index = 0, count = panels.count(); index < count; ++index) {
        const Range panel = panels[index];
        product_->multiply(matrix, places.count, {columns.begin + panel.begin, panel.count},
                           {sums_.in(item.workspace) + panel.begin, sums_stride_}, bindings, item.workspace);
      }
      finish(rows, columns, bindings, item.workspace);
    });
  }

  void gather(std::span<const int64_t> rows, Bindings bindings, std::byte* workspace) const {
    const int64_t each = a_.axes[1].extent(), k = a_.axes[2].extent();
    for (int64_t index = 0; index < std::ssize(rows); ++index) {
      float* place = product_->place(index, workspace);
      gather_block(simd_, sizeof(float), a_.at<float>(rows[index] / each, bindings), a_.axes[1], a_.axes[2],
                   {{rows[index] % each, 1}, {0, k}}, place, k);
      std::fill(place + k, place + round_up(k, kNarrowKUnit), 0.0f);
      product_->keep(index, std::ssize(rows), workspace);
    }
  }

  /// Runs the epilogue on each run of neighbouring rows.
  void finish(std::span<const int64_t> rows, Range columns, Bindings bindings, std::byte* workspace) const {
    for (Range run; run.end() < std::ssize(rows);) {
      run = {run.end(), 1};
      while (run.end() < std::ssize(rows) && rows[run.end()] == rows[run.begin] + run.count) ++run.count;
      const Output output = epilogue_.output(rows[run.begin], columns.begin, bindings, workspace);
      simd_.finish(run.count, columns.count, sums_.in(workspace) + run.begin * sums_stride_, sums_stride_, output);
      epilogue_.complete({{rows[run.begin], run.count}, columns}, output, bindings, workspace);
    }
  }

  const Simd& simd_;
  View a_;
  std::unique_ptr<TileProduct> product_;
  Choice choice_;
  int64_t rows_;
  int64_t tallest_;  // of the tiles
  Cuts sets_;        // of the columns
  int64_t sums_stride_;
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  Place<float> sums_;
  std::optional<Schedule> fixed_;  // where there is no choice
};

/// Makes the first axis of `b` run over all the matrices that there are to choose from.
GatheredMatMul::Choice choose_among(const Lookup& lookup, View& b, bool is_packed) {
  if (is_packed) {
    b.axes[0] = {lookup.extent, 1};
    return [lookup](int64_t batch, Bindings bindings) { return lookup.index(batch, 0, bindings); };
  }
  // Any element may start a matrix.
  return [lookup, batches = std::exchange(b.axes[0], {INT32_MAX, 1})](int64_t batch, Bindings bindings) {
    return batches.offset(batch) + lookup.index(batch, 0, bindings) * lookup.stride;
  };
}

}  // namespace

std::unique_ptr<Routine> make_gathered_matmul(const plan::Step& step, Specializer& specializer) {
  const plan::Access& operand = step.anchor->operands[1];
  const std::optional<Lookup> lookup = Lookup::of(*step.anchor, 1, specializer);
  View b = specializer.view(operand);
  const GatheredMatMul::Choice choice = lookup ? choose_among(*lookup, b, specializer.is_packed(operand)) : nullptr;
  std::optional<NarrowWeights> narrow;
  if (NarrowWeights::is_narrow(specializer.tensor(operand.tensor))) narrow.emplace(operand, b, specializer);

  std::unique_ptr<TileProduct> product;
  if (narrow && narrow->rounded_kernels() != nullptr) {
    product = std::make_unique<RoundedTile>(*narrow, b.axes[1].extent());
  } else if (lookup || (narrow && specializer.value(step.rows) <= kMostStreamedRows)) {
    product = std::make_unique<FloatTile>(operand, b, narrow, specializer);
  }
  return product ? std::make_unique<GatheredMatMul>(step, std::move(product), choice, specializer) : nullptr;
}

}  // namespace pumice::cpu

// The packed GEMM that serves matmul and convolution. It has the cache blocking of Goto and van de Geijn: B lies in
// panels, and a micro-kernel (simd/multiply-inl.hpp) keeps 6 rows of a panel's sums in registers. A is not packed.
//
//                             B  +-----+-----+-----+
//                                |#####|     |     |  K tile, streamed from the second-level cache
//                                |     |     |     |
//                                +-----+-----+-----+
//             A                   panel
//             +-----+-------+    +-----+-----+-----+
//    block of |#####|  -->  |    |=====|     |     |  = is the micro-kernel's tile
//    rows     |#####|       |    |     |     |     |
//             +-----+-------+    +-----+-----+-----+
//             K tile
//
// A thread's item of work is one block of rows, times one set of panels.
#include "cpu/anchors/gemm.hpp"

#include "cpu/anchors/anchors.hpp"
#include "cpu/anchors/panels.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// Each block of rows reads all of B, so there should be few blocks. Their partial sums must stay in the cache.
constexpr int64_t kMostRows = 264;
// An A with more elements than this does not stay in the second-level cache. It is cut into blocks of half as many, or
// where K is long, of half the most rows.
constexpr int64_t kCachedElements = kMostRows * kTileK;
// Each block also packs a B that is not a constant, which costs far more.
constexpr int64_t kMostRowsWhenPacking = 4 * kMostRows;
// A B of this many elements stays in the second-level cache. Short blocks then keep A in the first.
constexpr int64_t kResidentElements = 64 << 10;
constexpr int64_t kRowsWhenResident = 48;
// Reading a panel once more costs about as much as multiplying this many rows by it.
constexpr int64_t kRowsPerReading = 4;
// One panel of so few rows is too little to interpret an epilogue for. It then runs on up to this many columns at once.
constexpr int64_t kFewRows = 4;
constexpr int64_t kEpilogueColumns = 256;

class RowsInPlace final : public RowSource {
 public:
  explicit RowsInPlace(View matrix) : matrix_(std::move(matrix)) {}

  bool is_contiguous() const override { return matrix_.axes[2].stride() == 1; }
  void fetch(int64_t /*batch*/, Range rows, Bindings /*bindings*/, std::byte* /*workspace*/,
             int64_t* offsets) const override {
    matrix_.axes[1].write_offsets(rows, offsets);
  }
  PanelGemm operand(int64_t batch, Bindings bindings, std::byte* /*workspace*/) const override {
    return {.a = matrix_.at<float>(batch, bindings), .k_stride = matrix_.axes[2].stride()};
  }

 private:
  View matrix_;
};

/// Rounds the rows of another source to bf16, two to a word.
class RowsInPairs final : public RowSource {
 public:
  RowsInPairs(std::unique_ptr<RowSource> rows, const GemmShape& shape, const Simd& simd)
      : simd_(simd), rows_(std::move(rows)), segments_(shape.segments), words_(shape.k / 2) {}

  int64_t most_rows() const override { return rows_->most_rows(); }
  void reserve(int64_t rows, WorkspaceLayout& workspace) override {
    rows_->reserve(rows, workspace);
    pairs_ = workspace.reserve<float>(rows * segments_ * words_);
  }

  void fetch(int64_t batch, Range rows, Bindings bindings, std::byte* workspace, int64_t* offsets) const override {
    rows_->fetch(batch, rows, bindings, workspace, offsets);
    const PanelGemm floats = rows_->operand(batch, bindings, workspace);
    for (int64_t row = 0; row < rows.count; ++row) {
      const float* from = floats.a + std::exchange(offsets[row], row * segments_ * words_);
      float* to = pairs_.in(workspace) + offsets[row];
      for (int64_t segment = 0; segment < segments_; ++segment)
        simd_.round_to_bf16_pairs(from + segment * floats.segment_stride, 2 * words_, to + segment * words_);
    }
  }
  PanelGemm operand(int64_t /*batch*/, Bindings /*bindings*/, std::byte* workspace) const override {
    return {.a = pairs_.in(workspace), .segment_stride = words_};
  }

 private:
  const Simd& simd_;
  std::unique_ptr<RowSource> rows_;
  int64_t segments_;
  int64_t words_;  // of a segment
  Place<float> pairs_;
};

/// Part of K: some whole segments, or part of one.
struct KTile {
  Range segments;
  Range k;
};

std::vector<KTile> cut_k(const GemmShape& shape) {
  const Cuts segments = Cuts::even(shape.segments, kTileK / std::max<int64_t>(shape.k, 1));
  const Cuts k = Cuts::even(shape.k, kTileK);
  std::vector<KTile> k_tiles;
  for (int64_t outer = 0; outer < segments.count(); ++outer) {
    for (int64_t inner = 0; inner < k.count(); ++inner) k_tiles.push_back({segments[outer], k[inner]});
  }
  return k_tiles;
}

/// The cut into at least `fewest` blocks, of `items_per_block` items each, that the threads finish soonest.
Cuts balanced_blocks(int64_t rows, int64_t fewest, int64_t items_per_block, int threads) {
  const auto cut = [&](int64_t count) {
    // Whole tiles are a little faster, but would leave the last of a few short blocks much shorter.
    const int64_t size = ceil_div(rows, count), tiles = round_up(size, kTileRows);
    return Cuts{rows, (tiles - size) * count * 4 <= size || count > 4 * threads ? std::min(tiles, rows) : size};
  };
  const auto time = [&](const Cuts& blocks) {
    // Threads do not keep in step, and the others then wait for part of an item.
    const double turns =
        static_cast<double>(ceil_div(blocks.count() * items_per_block, threads)) + (threads > 1 ? 0.25 : 0);
    return turns * static_cast<double>(blocks.size + kRowsPerReading);
  };
  Cuts best = cut(fewest);
  for (int64_t count = fewest + 1; count < fewest + 2 * threads && count * 2 * kTileRows <= rows; ++count) {
    if (time(cut(count)) < time(best)) best = cut(count);
  }
  return best;
}

/// How the result is shared out. An item of work is one block of rows, times one set of panels.
struct Blocking {
  Cuts panels;      ///< Of the columns.
  Cuts panel_sets;  ///< Of the panels.
  Cuts blocks;      ///< Of the rows.
  /// Each thread takes its own rows and reads all of B, which suits a large A. Otherwise it takes its own panels.
  bool shares_rows;
  int64_t panels_per_epilogue = 1;

  Blocking(const GemmShape& shape, int64_t most_rows, bool is_packed, const Specializer& specializer)
      : panels{shape.columns, specializer.simd().panel_width}, shares_rows(shape.rows > shape.columns) {
    const int64_t k = shape.segments * shape.k;
    const bool is_resident = k * shape.columns <= kResidentElements;
    const bool outgrows_cache = is_packed && shape.rows * k > kCachedElements;
    most_rows = std::min(most_rows, !is_packed ? kMostRowsWhenPacking : is_resident ? kRowsWhenResident : kMostRows);
    if (outgrows_cache) most_rows = std::min(most_rows, std::max(kMostRows / 2, kCachedElements / 2 / k));
    const int64_t fewest_blocks = ceil_div(shape.rows, most_rows);
    const bool has_blocks_to_spare = shape.batches * fewest_blocks >= 2 * specializer.threads();
    // Otherwise a long A would come in again for each panel, and only B is fetched ahead.
    shares_rows = shares_rows || outgrows_cache || (is_resident && has_blocks_to_spare);
    panel_sets = Cuts::even(panels.count(), is_resident && has_blocks_to_spare ? panels.count() : 1);
    if (shape.rows <= kFewRows && is_packed) {
      const int64_t sets = specializer.threads() > 1 ? 4 * specializer.threads() : 1;
      panel_sets = Cuts::even(panels.count(), std::min(panels.count() / sets, kEpilogueColumns / panels.size));
      panels_per_epilogue = panel_sets.size;
    }
    blocks = balanced_blocks(shape.rows, fewest_blocks, shape.batches * panel_sets.count(), specializer.threads());
  }

  struct Item {
    int64_t batch, block, panel_set;
  };
  Item item(int64_t index) const {
    const int64_t per_batch = blocks.count() * panel_sets.count(), rest = index % per_batch;
    if (shares_rows) return {index / per_batch, rest / panel_sets.count(), rest % panel_sets.count()};
    return {index / per_batch, rest % blocks.count(), rest / blocks.count()};
  }
};

class BlockedGemm final : public Routine {
 public:
  BlockedGemm(const plan::Step& step, const GemmShape& shape, std::unique_ptr<RowSource> a,
              std::unique_ptr<PanelSource> b, Specializer& specializer)
      : simd_(specializer.simd()),
        shape_(shape),
        a_(std::move(a)),
        b_(std::move(b)),
        k_tiles_(cut_k(shape)),
        blocking_(shape, a_->most_rows(), !b_->packs(), specializer),
        epilogue_(step, blocking_.blocks.size,
                  std::min(shape.columns, blocking_.panels_per_epilogue * simd_.panel_width), specializer, workspace_) {
    const int64_t rows = blocking_.blocks.size;
    a_->reserve(rows, workspace_);
    row_offsets_ = workspace_.reserve<int64_t>(rows);
    if (k_tiles_.size() > 1) partial_ = workspace_.reserve<float>(rows * simd_.panel_width);
    b_->reserve(std::min(kTileK, full_k()), workspace_);

    const int64_t columns =
        round_up(std::min(shape.columns, blocking_.panel_sets.size * simd_.panel_width), simd_.lanes);
    work_ = work_of(shape.batches * blocking_.blocks.count() * blocking_.panel_sets.count(),
                    std::max(rows, kTileRows) * full_k() * columns / simd_.lanes + epilogue_.cycles(rows * columns),
                    workspace_);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const auto [batch, block, panel_set] = blocking_.item(item.index);
      const Range rows = blocking_.blocks[block], panels = blocking_.panel_sets[panel_set];
      const Blocking::Item last = blocking_.item(std::max<int64_t>(item.previous, 0));
      if (item.previous < 0 || last.batch != batch || last.block != block) {
        a_->fetch(batch, rows, bindings, item.workspace, row_offsets_.in(item.workspace));
      }
      for (int64_t panel = panels.begin; panel < panels.end(); panel += blocking_.panels_per_epilogue) {
        const int64_t last_panel = std::min(panel + blocking_.panels_per_epilogue, panels.end()) - 1;
        const int64_t first = blocking_.panels[panel].begin;
        compute(batch, {rows, {first, blocking_.panels[last_panel].end() - first}}, bindings, item.workspace);
      }
    });
  }

 private:
  int64_t full_k() const { return shape_.segments * shape_.k; }

  void compute(int64_t batch, const Block& block, Bindings bindings, std::byte* workspace) const {
    Block tile = block;
    if (shape_.side_by_side) {
      tile.columns.begin += batch * shape_.columns;
    } else {
      tile.lines.begin += batch * shape_.rows;
    }
    const Output output = epilogue_.output(tile.lines.begin, tile.columns.begin, bindings, workspace);
    for (int64_t column = 0; column < block.columns.count; column += simd_.panel_width) {
      const Range panel{block.columns.begin + column, std::min(simd_.panel_width, block.columns.count - column)};
      multiply(batch, {block.lines, panel}, output.at(0, column), bindings, workspace);
    }
    epilogue_.complete(tile, output, bindings, workspace);
  }

  void multiply(int64_t batch, const Block& block, const Output& output, Bindings bindings,
                std::byte* workspace) const {
    PanelGemm gemm = a_->operand(batch, bindings, workspace);
    const float* a = gemm.a;
    gemm.rows = block.lines.count;
    gemm.row_offsets = row_offsets_.in(workspace);
    for (const KTile& k_tile : k_tiles_) {
      const bool is_last = &k_tile == &k_tiles_.back();
      gemm.columns = is_last ? block.columns.count : round_up(block.columns.count, simd_.lanes);
      gemm.segments = k_tile.segments.count;
      gemm.k = k_tile.k.count;
      gemm.a = a + k_tile.segments.begin * gemm.segment_stride + k_tile.k.begin * gemm.k_stride;
      const Range k = {k_tile.segments.begin * shape_.k + k_tile.k.begin, gemm.segments * gemm.k};
      gemm.out = is_last ? output : Output{partial_.in(workspace), simd_.panel_width};
      b_->multiply(batch, {k, block.columns}, bindings, workspace, gemm);
      gemm.partial = partial_.in(workspace);
    }
  }

  const Simd& simd_;
  GemmShape shape_;
  std::unique_ptr<RowSource> a_;
  std::unique_ptr<PanelSource> b_;
  std::vector<KTile> k_tiles_;
  Blocking blocking_;
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  Place<int64_t> row_offsets_;
  Place<float> partial_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<RowSource> rows_in_place(View matrix) { return std::make_unique<RowsInPlace>(std::move(matrix)); }

View in_words(View view) {
  if (view.dtype != DType::kU8) return view;
  const int64_t k = view.axes.back().extent();
  view.axes.pop_back();
  for (AxisMap& axis : view.axes) {
    AxisMap words;
    for (const auto& [extent, stride] : axis.digits()) words.append(extent, stride / kBytesPerWord);
    axis = words;
  }
  view.axes.emplace_back(k / kBytesPerWord, 1);
  view.offset /= kBytesPerWord;
  return view;
}

std::unique_ptr<Routine> make_gemm(const plan::Step& step, GemmShape shape, std::unique_ptr<RowSource> a, View b,
                                   Specializer& specializer) {
  const plan::Access& weights = step.anchor->operands[1];
  // A weight that saturates was narrowed by the precision, which permits rounding A too.
  const bool in_pairs = b.dtype == DType::kBF16 && specializer.tensor(weights.tensor).saturates &&
                        specializer.simd().multiply_bf16 != nullptr && shape.k % 2 == 0 && a->is_contiguous();
  if (in_pairs) {
    a = std::make_unique<RowsInPairs>(std::move(a), shape, specializer.simd());
    shape.k /= 2;
  }
  return std::make_unique<BlockedGemm>(step, shape, std::move(a),
                                       make_panels(weights, std::move(b), in_pairs, specializer), specializer);
}

std::unique_ptr<Routine> make_matmul(const plan::Step& step, Specializer& specializer) {
  if (std::unique_ptr<Routine> gathered = make_gathered_matmul(step, specializer)) return gathered;
  if (std::unique_ptr<Routine> matvec = make_matvec(step, specializer)) return matvec;
  View a = in_words(specializer.view(step.anchor->operands[0]));
  View b = specializer.view(step.anchor->operands[1]);
  if (b.axes[0].is_uniform()) {  // All batches share B, so they are only more rows.
    a.axes[0].append(a.axes[1]);
    a.axes[1] = std::exchange(a.axes[0], {});
    b.axes[0] = {};
  }
  const GemmShape shape = {.batches = a.axes[0].extent(),
                           .rows = a.axes[1].extent(),
                           .columns = b.axes[2].extent(),
                           .k = a.axes[2].extent()};
  return make_gemm(step, shape, rows_in_place(std::move(a)), std::move(b), specializer);
}

}  // namespace pumice::cpu

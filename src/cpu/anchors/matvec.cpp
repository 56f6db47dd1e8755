// Mat-vec (GEMV): a matmul with too few rows or columns to fill a GEMM's tile.
//
//    +--------------+   +-+
//    | row  ------> | x | |    dot products, with K in the lanes
//    | row  ------> |   | |
//    +--------------+   +-+
#include "cpu/anchors/anchors.hpp"
#include "cpu/body/epilogue.hpp"
#include "cpu/copy.hpp"

namespace pumice::cpu {
namespace {

// With more vectors than this, or a shorter K, it pays to transpose them into a panel.
constexpr int64_t kMostVectors = 3;
constexpr int64_t kLeastK = 16;
// The rows of the matrix in one item of work.
constexpr int64_t kBlockRows = 64;

bool has_long_rows(const View& view) { return view.axes[2].stride() == 1 && view.axes[2].extent() >= kLeastK; }

/// Both views have the axes [batch, rows, K]. The result has a row for each row of A, which may be either.
class MatVec final : public Routine {
 public:
  MatVec(const plan::Step& step, View matrix, View vectors, bool matrix_is_a, Specializer& specializer)
      : simd_(specializer.simd()),
        matrix_(std::move(matrix)),
        vectors_(std::move(vectors)),
        matrix_is_a_(matrix_is_a),
        count_(vectors_.axes[1].extent()),
        k_(vectors_.axes[2].extent()),
        blocks_{matrix_.axes[1].extent(), kBlockRows},
        epilogue_(step, matrix_is_a ? kBlockRows : count_, matrix_is_a ? count_ : kBlockRows, specializer, workspace_),
        copies_(workspace_.reserve<float>(count_ * k_)),
        work_(
            work_of(matrix_.axes[0].extent() * blocks_.count(), blocks_[0].count * count_ * (k_ / 4 + 8), workspace_)) {
    matrix_.axes[1].write_offsets({0, kBlockRows}, row_offsets_.data());
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t batch = item.index / blocks_.count();
      const Range rows = blocks_[item.index % blocks_.count()];
      float* copies = copies_.in(item.workspace);
      if (item.previous < 0 || item.previous / blocks_.count() != batch) {
        gather_block(simd_, sizeof(float), vectors_.at<float>(batch, bindings), vectors_.axes[1], vectors_.axes[2],
                     {{0, count_}, {0, k_}}, copies, k_);
      }
      std::array<float, kBlockRows * kMostVectors> sums;
      for (int64_t vector = 0; vector < count_; ++vector) {
        simd_.dot_products({.rows = rows.count,
                            .k = k_,
                            .vector = copies + vector * k_,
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
  int64_t k_;
  Cuts blocks_;
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  Place<float> copies_;
  std::array<int64_t, kBlockRows> row_offsets_ = {};
  ThreadPool::Work work_;
};

}  // namespace

bool has_few_columns(const plan::Anchor& anchor) {
  return is_at_most(anchor.operands[1].layout.extent(2), kMostVectors);
}

std::unique_ptr<Routine> make_matvec(const plan::Step& step, Specializer& specializer) {
  View a = specializer.view(step.anchor->operands[0]);
  View b = specializer.view(step.anchor->operands[1]);
  if (specializer.is_packed(step.anchor->operands[1]) || !is_float(b.dtype)) return nullptr;
  std::swap(b.axes[1], b.axes[2]);
  // Each dot product ends in a sum across the lanes. For many short rows that costs more than a GEMM's idle lanes do.
  const int64_t vectors = b.axes[1].extent();
  const bool suits_gemm = a.axes[1].extent() >= kBlockRows && a.axes[2].extent() < 2 * kLeastK * vectors * vectors;
  if (vectors <= kMostVectors && has_long_rows(a) && !suits_gemm) {
    return std::make_unique<MatVec>(step, std::move(a), std::move(b), true, specializer);
  }
  if (a.axes[1].extent() <= kMostVectors && has_long_rows(b)) {
    return std::make_unique<MatVec>(step, std::move(b), std::move(a), false, specializer);
  }
  return nullptr;
}

}  // namespace pumice::cpu

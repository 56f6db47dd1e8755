// The packed GEMM that serves matmul and convolution: cut into blocks for the caches and the threads.
#pragma once

#include "cpu/routine.hpp"

namespace pumice::cpu {

/// For each batch, A [rows, segments * k] times B [segments * k, columns].
struct GemmShape {
  int64_t batches = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t segments = 1;
  int64_t k = 0;
  /// The batches' results lie side by side, as a convolution's groups do, and not one below the other.
  bool side_by_side = false;
};

/// Says where the rows of A are.
class RowSource {
 public:
  virtual ~RowSource() = default;

  /// The most rows that should be asked for at once.
  virtual int64_t most_rows() const { return INT64_MAX; }
  /// Whether neighbours along K are neighbours in memory.
  virtual bool is_contiguous() const { return true; }
  /// Called once, with the most rows that `fetch` will be asked for.
  virtual void reserve(int64_t /*rows*/, WorkspaceLayout& /*workspace*/) {}
  /// Gives the rows' offsets, and may fill the workspace.
  virtual void fetch(int64_t batch, Range rows, Bindings bindings, std::byte* workspace, int64_t* offsets) const = 0;
  /// A GEMM with `a` and its strides set, for rows that were fetched.
  virtual PanelGemm operand(int64_t batch, Bindings bindings, std::byte* workspace) const = 0;
};

/// The rows of a view with the axes [batch, rows, K], read where they lie.
std::unique_ptr<RowSource> rows_in_place(View matrix);

/// A GEMM's dense left operand, as words if it holds bytes.
View in_words(View view);

/// `b` is the step's second operand, with the axes [batch, K, columns].
std::unique_ptr<Routine> make_gemm(const plan::Step& step, GemmShape shape, std::unique_ptr<RowSource> a, View b,
                                   Specializer& specializer);

}  // namespace pumice::cpu

// An anchor's body. Its first factor, additions and clamps are done in the anchor's registers, and the rest is
// interpreted while the tile is in the cache.
#pragma once

#include <optional>

#include "cpu/body/program.hpp"

namespace pumice::cpu {

class Epilogue {
 public:
  /// For tiles of up to `rows` by `columns`.
  Epilogue(const plan::Step& step, int64_t rows, int64_t columns, Specializer& specializer, WorkspaceLayout& workspace);

  /// Where to write the anchor's results from `row` and `column` on. Several runs of rows may be written before they
  /// are completed, each at its own `tile_row`.
  Output output(int64_t row, int64_t column, Bindings bindings, std::byte* workspace, int64_t tile_row = 0) const;

  /// Does the rest for a tile that has been written to `output`.
  void complete(const Block& tile, const Output& output, Bindings bindings, std::byte* workspace) const;

  /// Both of those, for a tile whose results are already in memory, row after row.
  void run(const Block& tile, const float* results, Bindings bindings, std::byte* workspace) const;

  /// Roughly, the cycles that it takes for `elements`.
  int64_t cycles(int64_t elements) const { return rest_ ? rest_->cycles(elements) : elements / 8; }

 private:
  plan::InstructionId take_finish(const plan::Step& step, const Space& space);
  bool take(const plan::Step& step, const Space& space, ScalarOp op, plan::InstructionId other);

  const Simd& simd_;
  Finish finish_;
  std::optional<View> factor_;
  std::optional<View> bias_;
  std::optional<View> addend_;

  // Results go straight to their tensor, or else to a tile for the rest of the body.
  std::optional<View> destination_;
  std::optional<Program> rest_;
  Place<float> tile_;
  int64_t tile_stride_ = 0;
  int64_t block_lines_ = 1;
};

}  // namespace pumice::cpu

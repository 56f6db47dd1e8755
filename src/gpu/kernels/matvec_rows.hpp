// The left operand of a mat-vec: its few rows, read from a buffer or from shared memory, as floats or as bytes.
#pragma once

#include <map>

#include "gpu/kernels/byte_activations.hpp"

namespace pumice::gpu {

inline constexpr int64_t kMaxDynamicRows = 4;  ///< More would fall in the class of 32 (see Job::typical).
inline constexpr int kFewestThreads = 128;     ///< Of a mat-vec's workgroup. An OpenCL device may allow fewer.

/// Starts the loads of the first weights. A core gets its loads back in order, and those take the longest. So they are
/// best started just after the loads of the left operand, whose preparation then hides them.
using Meanwhile = std::function<void()>;

inline const plan::Access& left_of(const plan::Step& step) { return step.anchor->operands[0]; }
inline const plan::Access& right_of(const plan::Step& step) { return step.anchor->operands[1]; }
inline Size k_extent_of(const plan::Step& step) { return left_of(step).layout.extent(2); }

/// The rows that a thread keeps sums for.
int count_held_rows(const Job& job);

/// Whether the workgroup rounds the left operand of a matmul to bytes. Those must fit beside what it stages.
bool rounds_to_bytes(const Job& job, const plan::Step& step);

/// What a workgroup of so many threads takes for the staged and the rounded rows, and for its reductions.
int64_t count_shared_bytes(const Job& job, const plan::Step& step, int threads);

/// Tensors that the workgroup has computed for itself, as f32.
class StagedTensors {
 public:
  explicit StagedTensors(Context& context) : context_(context) {}

  void compute(const plan::Step& step, const Meanwhile& meanwhile);
  void publish() const;
  /// Loads a run from shared memory if the tensor is staged, and else from its buffer.
  Exprs load(plan::TensorId tensor, Expr offset, int count) const;

 private:
  Context& context_;
  std::map<plan::TensorId, Memory> memories_;
};

/// Some elements of one row of a step's left operand, with zeros where their `chunk` runs past K.
Exprs load_left(Context& context, const StagedTensors& staging, const plan::Step& step, Expr batch, Expr row,
                Expr first, int count, int chunk);

/// A step's left operand in shared memory, rounded to bytes. Each chunk has a scale, so that a thread works alone.
class RoundedRows {
 public:
  /// Every thread of the workgroup must take part.
  RoundedRows(Context& context, const StagedTensors& staging, const plan::Step& step, int rows, Expr batch,
              const Meanwhile& meanwhile);

  bool serves(const plan::Step& step) const;
  RoundedBlock load(int row, Expr k_index) const;

 private:
  Expr code_index(Expr chunk) const;
  int weight_bits(const plan::Step& step) const { return ChunkReader(*context_, right_of(step).tensor).bits(); }

  Context* context_;
  const plan::Step* step_;
  int chunks_;  // of a row
  Memory codes_;
  Memory parameters_;  // each chunk's scale and sum
};

}  // namespace pumice::gpu

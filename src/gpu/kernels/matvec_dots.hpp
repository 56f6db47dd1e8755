// The inner loop of a mat-vec: a lane group's dot products with some columns of the weights.
#pragma once

#include "gpu/kernels/chunks.hpp"
#include "gpu/kernels/matvec_rows.hpp"

namespace pumice::gpu {

inline constexpr int kDecodedAtOnce = 8;  ///< Elements of a column.

struct MatvecShape {
  int threads = 1;
  int lanes = 1;
  int outputs = 1;    ///< Of each lane group.
  int in_flight = 1;  ///< The most chunks of each output that a thread waits for at once.

  int outputs_per_workgroup() const { return threads / lanes * outputs; }
};

/// The registers that a chunk of `count` elements of every row takes, if a compiler starts all their loads at once.
int registers_for_rows(const Job& job, const plan::Step& step, int count);
/// The elements of a column that a lane loads at once.
int chunk_of(const Job& job, const plan::Step& step);

class Dots {
 public:
  Dots(Context& context, const plan::Step& step, const MatvecShape& shape, int rows, Expr batch, const Exprs& columns);

  /// Starts the first loads.
  void start() const { fetch(0); }
  /// Gives the totals, indexed by column and then by row.
  Exprs finish(const StagedTensors& staging, const RoundedRows* rounded) const;

 private:
  using Chunks = std::vector<ChunkReader::Chunk>;  // by column

  /// Over the codes that share a scale.
  struct BlockSums {
    Exprs products;  ///< Unscaled, by column and then by row.
    Exprs rows;      ///< Of the left operand alone, which a minimum is multiplied by.
  };

  /// Past the end of K, a lane takes the last chunk again.
  Expr k_index_of(Expr chunk) const { return (has_whole_rounds() ? chunk : min(chunk, chunks_ - 1)) * count_; }
  bool has_whole_rounds() const { return k_extent_of(step_).is_multiple_of(int64_t{in_flight_} * lanes_ * count_); }
  void fetch(Expr first_chunk) const;
  Chunks parts_of(const Chunks& chunks, int count, int first, int length) const;
  void add_chunks(Exprs& totals, const Chunks& chunks, Expr k_index, const StagedTensors& staging,
                  const RoundedRows* rounded) const;
  BlockSums float_sums(const StagedTensors& staging, const Chunks& blocks, Expr k_index) const;
  BlockSums byte_sums(const RoundedRows& rounded, const Chunks& blocks, Expr k_index) const;

  Context& context_;
  Kernel& k_;
  const plan::Step& step_;
  int lanes_;
  int rows_;
  Expr batch_;
  const ChunkReader reader_{context_, right_of(step_).tensor};
  const int count_ = chunk_of(context_.job, step_);
  const int block_ = reader_.block_in(count_);
  const Expr chunks_ = context_.size(ceil_div(k_extent_of(step_), count_));
  const Expr lane_ = k_.thread() % lanes_;
  int64_t rounds_ = 1;
  int in_flight_ = 1;
  Exprs lines_;             // where each column's weights start
  std::vector<Var> words_;  // by chunk in flight, column and word
};

}  // namespace pumice::gpu

// The inner loop of a mat-vec: a lane group's dot products with some columns of the weights.
#include "gpu/kernels/matvec_dots.hpp"

#include <algorithm>

#include "gpu/kernels/lane_group.hpp"

namespace pumice::gpu {

int registers_for_rows(const Job& job, const plan::Step& step, int count) {
  return count_held_rows(job) *
         (rounds_to_bytes(job, step) ? ceil_div(count, 4) + 2 * ceil_div(count, kLongestChunk) : count);
}

int chunk_of(const Job& job, const plan::Step& step) {
  const plan::Tensor& weights = job.plan.tensors[right_of(step).tensor];
  const GpuArchitecture& architecture = job.target.architecture;
  const int shortest = rounds_to_bytes(job, step) ? kLongestChunk : kDecodedAtOnce;
  int count = ChunkReader::longest(weights);
  // A chunk holds many quantised codes, so a short row would have too few chunks for all the lanes.
  while (count > shortest && job.typical(k_extent_of(step)) < int64_t{64} * count) count /= 2;
  while (count > shortest && !architecture.has_spare_registers() &&
         2 * registers_for_rows(job, step, count) > architecture.registers_per_thread) {
    count /= 2;
  }
  while (!weights.pack && !has_runs(right_of(step).layout, 1, count)) count /= 2;
  return count;
}

Dots::Dots(Context& context, const plan::Step& step, const MatvecShape& shape, int rows, Expr batch,
           const Exprs& columns)
    : context_(context), k_(context.k), step_(step), lanes_(shape.lanes), rows_(rows), batch_(batch) {
  const int64_t each = std::max<int64_t>(1, ceil_div(context.job.typical(k_extent_of(step)), count_ * lanes_));
  rounds_ = ceil_div(each, shape.in_flight);
  in_flight_ = static_cast<int>(ceil_div(each, rounds_));
  const plan::Layout& layout = right_of(step).layout;
  const Expr matrix = context.offset(layout, batch, 0) + context.offset(step.anchor->lookup_of(1), batch, 0);
  for (const Expr column : columns) lines_.push_back(matrix + context.offset(layout.axes[2], column));
  while (words_.size() < reader_.words(count_) * lines_.size() * in_flight_) words_.push_back(k_.var(Type::kU32));
}

void Dots::fetch(Expr first_chunk) const {
  auto next = words_.begin();
  for (int i = 0; i < in_flight_; ++i) {
    const Expr k_offset = context_.offset(right_of(step_).layout.axes[1], k_index_of(first_chunk + lane_ + i * lanes_));
    for (const Expr line : lines_) {
      for (const Expr word : reader_.fetch(line + k_offset, count_)) *next++ = word;
    }
  }
}

Exprs Dots::finish(const StagedTensors& staging, const RoundedRows* rounded) const {
  const int round = in_flight_ * lanes_;
  std::vector<Var> sums;
  while (sums.size() < lines_.size() * rows_) sums.push_back(k_.var(0.0));
  const auto multiply_round = [&](Expr first) {
    const Exprs words(words_.begin(), words_.end());
    if (rounds_ > 1) k_.when(first + round < chunks_, [&] { fetch(first + round); });
    auto word = words.begin();
    for (int i = 0; i < in_flight_; ++i) {
      Chunks chunks;
      for (; chunks.size() < lines_.size(); word += std::ssize(chunks.back()))
        chunks.emplace_back(word, word + static_cast<int>(reader_.words(count_)));
      const Expr chunk = first + lane_ + i * lanes_;
      Exprs totals(sums.begin(), sums.end());
      add_chunks(totals, chunks, k_index_of(chunk), staging, rounded);
      for (size_t sum = 0; sum < sums.size(); ++sum)
        sums[sum] = has_whole_rounds() ? totals[sum] : select(chunk < chunks_, totals[sum], sums[sum]);
    }
  };
  const bool is_roomy = context_.job.target.architecture.has_spare_registers();
  k_.loop(0, rounds_ == 1 ? 1 : chunks_, round, multiply_round, is_roomy ? Unrolling::kAny : Unrolling::kNone);
  Exprs totals;
  for (const Var& sum : sums) totals.push_back(reduce_across(context_, {lanes_}, sum, relaxed_add));
  return totals;
}

Dots::Chunks Dots::parts_of(const Chunks& chunks, int count, int first, int length) const {
  Chunks parts;
  for (const ChunkReader::Chunk& chunk : chunks) parts.push_back(reader_.part(chunk, count, first, length));
  return parts;
}

void Dots::add_chunks(Exprs& totals, const Chunks& chunks, Expr k_index, const StagedTensors& staging,
                      const RoundedRows* rounded) const {
  for (int first = 0; first < count_; first += block_) {
    const Chunks blocks = parts_of(chunks, count_, first, block_);
    const BlockSums sums =
        rounded ? byte_sums(*rounded, blocks, k_index + first) : float_sums(staging, blocks, k_index + first);
    for (size_t column = 0; column < blocks.size(); ++column) {
      const Expr scale = reader_.scale(blocks[column], block_);
      const std::optional<Expr> minimum = reader_.minimum(blocks[column], block_);
      for (int row = 0; row < rows_; ++row) {
        Expr& total = totals[column * rows_ + row];
        const Expr product = sums.products[column * rows_ + row];
        total = reader_.plain_dtype() ? relaxed_add(total, product) : fma(product, scale, total);
        if (minimum) total = fma(sums.rows[row], *minimum, total);
      }
    }
  }
}

// These two go a few elements at a time, so that few are in registers at once.

Dots::BlockSums Dots::float_sums(const StagedTensors& staging, const Chunks& blocks, Expr k_index) const {
  const int length = std::min(block_, std::max(kDecodedAtOnce, 32 / reader_.bits()));
  const bool has_minima = reader_.minimum(blocks[0], block_).has_value();
  BlockSums sums{Exprs(blocks.size() * rows_, 0), Exprs(rows_, 0)};
  for (int first = 0; first < block_; first += length) {
    std::vector<Exprs> columns;
    for (const ChunkReader::Chunk& part : parts_of(blocks, block_, first, length))
      columns.push_back(reader_.unscaled(part, length));
    for (int row = 0; row < rows_; ++row) {
      const Exprs values = load_left(context_, staging, step_, batch_, row, k_index + first, length, count_);
      for (size_t column = 0; column < columns.size(); ++column) {
        Expr& product = sums.products[column * rows_ + row];
        for (int i = 0; i < length; ++i)
          product =
              first + i == 0 ? relaxed_mul(values[i], columns[column][i]) : fma(values[i], columns[column][i], product);
      }
      for (int i = 0; has_minima && i < length; ++i)
        sums.rows[row] = first + i == 0 ? values[i] : relaxed_add(sums.rows[row], values[i]);
    }
  }
  return sums;
}

Dots::BlockSums Dots::byte_sums(const RoundedRows& rounded, const Chunks& blocks, Expr k_index) const {
  BlockSums sums{Exprs(blocks.size() * rows_, 0), Exprs(rows_, 0)};
  for (int first = 0; first < block_; first += kLongestChunk) {
    const auto add = [&](Expr& sum, Expr whole, Expr scale) {
      const Expr term = convert(whole, Type::kF32);
      sum = first == 0 ? relaxed_mul(term, scale) : fma(term, scale, sum);
    };
    std::vector<ChunkReader::Bytes> columns;
    for (const ChunkReader::Chunk& part : parts_of(blocks, block_, first, kLongestChunk))
      columns.push_back(reader_.bytes(part, kLongestChunk));
    for (int row = 0; row < rows_; ++row) {
      const RoundedBlock left = rounded.load(row, k_index + first);
      for (size_t column = 0; column < columns.size(); ++column) {
        const auto& [words, zero_point] = columns[column];
        Expr sum = zero_point ? left.sum * -*zero_point : k_.constant(Type::kI32, 0);
        for (size_t i = 0; i < words.size(); ++i) sum = dot(Dot::kSignedBytes, left.words[i], words[i], sum);
        add(sums.products[column * rows_ + row], sum, left.scale);
      }
      add(sums.rows[row], left.sum, left.scale);
    }
  }
  return sums;
}

}  // namespace pumice::gpu

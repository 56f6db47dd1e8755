// Accumulates a workgroup's tile of A x B from tiles in shared memory, on cooperative matrices or on plain registers.
#include "gpu/kernels/tile_accumulator.hpp"

#include "base/check.hpp"
#include "gpu/kernels/elements.hpp"

namespace pumice::gpu {
namespace {

constexpr int kBlock = 4;

}  // namespace

TileAccumulator::TileAccumulator(Context& context, const Engine& engine, const TilePartition& shape)
    : context_(context),
      engine_(engine),
      shape_(shape),
      subtile_(context.k.thread() / engine.subtile_threads),
      down_(shape.pairs_rows ? subtile_ / (2 * shape.subtiles_across) % (shape.subtiles_down / 2) * 2 + subtile_ % 2
                             : subtile_ / shape.subtiles_across % shape.subtiles_down),
      across_(subtile_ / (shape.pairs_rows ? 2 : 1) % shape.subtiles_across),
      k_slice_(subtile_ / (shape.subtiles_across * shape.subtiles_down) % shape.k_slices),
      is_working_(shape.subtiles() * engine.subtile_threads == context.k.threads() ? Expr(true)
                                                                                   : subtile_ < shape.subtiles()) {
  const auto fill = [&](std::vector<Var>& sums, int count) {
    while (std::ssize(sums) < count) sums.push_back(context.k.var(context.k.constant(sum_type(), 0)));
  };
  fill(sums_, shape.units_down * shape.units_across * (engine.cooperative() ? 1 : kBlock * kBlock));
  if (engine.sums_integers() && engine.format.dtype == DType::kI8) fill(column_sums_, shape.units_across * kBlock);
}

Type TileAccumulator::sum_type() const {
  if (engine_.cooperative()) return Type::kSumFragment;
  return engine_.sums_integers() ? Type::kI32 : Type::kF32;
}

const Var& TileAccumulator::sum(int down, int across, int element) const {
  return sums_[(element * shape_.units_down + down) * shape_.units_across + across];
}

void TileAccumulator::accumulate(const SharedTile& left, const SharedTile& right) {
  Kernel& k = context_.k;
  const Target& target = context_.job.target;
  const int stride = shape_.k_slices * engine_.unit.k;
  const Expr first = k_slice_ * engine_.unit.k;
  const auto multiply = [&](Expr k_index) {
    engine_.cooperative() ? multiply_fragments(left, right, first + k_index)
                          : multiply_blocks(left, right, first + k_index);
  };
  k.when(is_working_, [&] {
    if (engine_.cooperative() && !target.is_emulated && !target.emulates_fragments) {
      for (int k_index = 0; k_index < left.shape.tile_k; k_index += stride) multiply(k_index);
    } else {  // One iteration is hundreds of instructions. A driver that overlaps several needs registers for them all.
      k.loop(0, left.shape.tile_k, stride, multiply,
             target.architecture.has_spare_registers() ? Unrolling::kAny : Unrolling::kNone);
    }
  });
}

void TileAccumulator::multiply_fragments(const SharedTile& left, const SharedTile& right, Expr k_index) const {
  std::vector<Expr> columns;
  columns.reserve(shape_.units_across);
  for (int j = 0; j < shape_.units_across; ++j)
    columns.push_back(right.load_fragment(Type::kRightFragment, unit_column(j), k_index));
  for (int i = 0; i < shape_.units_down; ++i) {
    const Expr rows = left.load_fragment(Type::kLeftFragment, unit_row(i), k_index);
    for (int j = 0; j < shape_.units_across; ++j) {
      sum(i, j) = context_.k.add(Op::kMultiplyFragments, Type::kSumFragment, {rows, columns[j], sum(i, j)});
    }
  }
}

// Four lines of four words are four chunks, whichever way the tile lies.
TileAccumulator::Block TileAccumulator::load_block(const SharedTile& tile, Expr outer, Expr k_index) const {
  const TileShape& shape = tile.shape;
  const int per_chunk = shape.format.per_chunk();
  const Expr first =
      shape.along_k ? tile.at(outer, k_index / per_chunk) : tile.at(k_index / shape.line_depth(), outer / kBlock);
  Block block{std::vector<Exprs>(kBlock), {}};
  for (int line = 0; line < kBlock; ++line) {
    for (int part = 0; part < engine_.unit.k / per_chunk; ++part) {
      const Expr chunk = tile.memory[first + (line * shape.pitch() + part)];
      for (int i = 0; i < kBlock; ++i) block.lines[shape.along_k ? line : i].push_back(extract(chunk, i));
    }
    if (shape.format.has_scales) block.scales.push_back(tile.load_scale(outer + line, k_index));
  }
  return block;
}

void TileAccumulator::multiply_blocks(const SharedTile& left, const SharedTile& right, Expr k_index) const {
  std::vector<Block> columns;
  columns.reserve(shape_.units_across);
  for (int j = 0; j < shape_.units_across; ++j) columns.push_back(load_block(right, unit_column(j), k_index));
  for (int i = 0; i < shape_.units_down; ++i) {
    const Block rows = load_block(left, unit_row(i), k_index);
    for (int j = 0; j < shape_.units_across; ++j) multiply_unit(rows, columns[j], i, j);
  }
  for (size_t column = 0; column < column_sums_.size(); ++column) {
    for (const Expr word : columns[column / kBlock].lines[column % kBlock])
      column_sums_[column] = dot(Dot::kSignedBytes, 0x01010101, word, column_sums_[column]);
  }
}

void TileAccumulator::multiply_unit(const Block& rows, const Block& columns, int down, int across) const {
  const bool is_scaled = engine_.format.has_scales;
  for (int row = 0; row < kBlock; ++row) {
    Exprs totals;
    for (int column = 0; column < kBlock; ++column)
      totals.push_back(is_scaled ? context_.k.constant(Type::kI32, 0) : sum(down, across, row * kBlock + column));
    for (size_t word = 0; word < rows.lines[row].size(); ++word) {
      for (int column = 0; column < kBlock; ++column)
        totals[column] = multiply_words(rows.lines[row][word], columns.lines[column][word], totals[column]);
    }
    for (int column = 0; column < kBlock; ++column) {
      const Var& total = sum(down, across, row * kBlock + column);
      total = is_scaled ? fma(convert(totals[column], Type::kF32) * columns.scales[column], rows.scales[row], total)
                        : totals[column];
    }
  }
}

Expr TileAccumulator::multiply_words(Expr left, Expr right, Expr total) const {
  switch (engine_.format.dtype) {
    case DType::kU8:
      return dot(Dot::kMixedBytes, left, right, total);
    case DType::kI8:
      return dot(Dot::kSignedBytes, left, right, total);
    case DType::kF16:
      return dot_halves(left, right, total, context_.job.target);
    default:
      return fma(bitcast(left, Type::kF32), bitcast(right, Type::kF32), total);
  }
}

Exprs TileAccumulator::own_row(int band, int across, int row) const {
  Exprs results;
  for (int column = 0; column < kBlock; ++column) {
    const Expr total = sum(band, across, row * kBlock + column);
    results.push_back(column_sums_.empty() ? total : total + column_sums_[across * kBlock + column] * 128);
  }
  return results;
}

void TileAccumulator::scale_row(int band, int row, Expr factor) const {
  for (int column = 0; column < shape_.units_across * kBlock; ++column) {
    const Var& total = sum(band, column / kBlock, row * kBlock + column % kBlock);
    total = total * factor;
  }
}

void TileAccumulator::spill(Memory memory, Expr base, int first_band, int bands) {
  const int rows = bands * shape_.band_rows(engine_);
  const int pitch = shape_.spill_pitch(engine_);
  spill_ = {memory, base, rows};
  const auto spill_unit = [&](int band, int across) {
    const Expr corner = base + (k_slice_ * rows + unit_row(band)) * pitch + unit_column(across) / 4;
    if (engine_.cooperative()) {
      memory.store_fragment(corner, pitch, sum(first_band + band, across));
      return;
    }
    for (int row = 0; row < kBlock; ++row) {
      Exprs words = own_row(first_band + band, across, row);
      for (Expr& word : words) word = bitcast(word, Type::kU32);
      memory.store(corner + row * pitch, context_.k.add(Op::kCompose, Type::kU32x4, words));
    }
  };
  context_.k.when(is_working_, [&] {
    for (int band = 0; band < bands; ++band) {
      for (int across = 0; across < shape_.units_across; ++across) spill_unit(band, across);
    }
  });
}

Exprs TileAccumulator::read(Expr row, Expr column, int count) const {
  if (!spill_) internal_error("an accumulator is read before it is spilled");
  const int pitch = shape_.spill_pitch(engine_);
  const Expr start = spill_->base + row * pitch + column / 4;
  Exprs values(count, 0);
  for (int k_slice = 0; k_slice < shape_.k_slices; ++k_slice) {
    for (int first = 0; first < count; first += 4) {
      const Expr chunk = spill_->memory[start + (k_slice * spill_->rows * pitch + first / 4)];
      for (int i = 0; i < 4; ++i) {
        const Expr part = bitcast(extract(chunk, i), engine_.sums_integers() ? Type::kI32 : Type::kF32);
        values[first + i] = k_slice == 0 ? part : values[first + i] + part;
      }
    }
  }
  return values;
}

}  // namespace pumice::gpu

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
  if (engine.sums_columns()) fill(column_sums_, shape.units_across * (engine.cooperative() ? 1 : kBlock));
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
    if (engine_.cooperative() && target.architecture.has_spare_registers() && !target.is_emulated &&
        !target.emulates_fragments) {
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
  for (size_t j = 0; j < column_sums_.size(); ++j) {  // times -128, since 128 is no i8
    const Expr offset = context_.k.constant(Type::kLeftFragment, static_cast<uint32_t>(-128));
    column_sums_[j] = context_.k.add(Op::kMultiplyFragments, Type::kSumFragment, {offset, columns[j], column_sums_[j]});
  }
  for (int i = 0; i < shape_.units_down; ++i) {
    const Expr rows = left.load_fragment(Type::kLeftFragment, unit_row(i), k_index);
    for (int j = 0; j < shape_.units_across; ++j) {
      sum(i, j) = context_.k.add(Op::kMultiplyFragments, Type::kSumFragment, {rows, columns[j], sum(i, j)});
    }
  }
}

// For a tile that lies along K.
TileAccumulator::Line TileAccumulator::load_line(const SharedTile& tile, Expr outer, int line, Expr k_index) const {
  const int per_chunk = tile.shape.format.per_chunk();
  Line loaded;
  for (int part = 0; part < engine_.unit.k / per_chunk; ++part) {
    const Expr chunk = tile.memory[tile.at(outer, k_index / per_chunk) + (line * tile.shape.pitch() + part)];
    for (int i = 0; i < kBlock; ++i) loaded.words.push_back(extract(chunk, i));
  }
  if (tile.shape.format.has_scales()) loaded.scale = tile.load_scale(outer + line, k_index);
  if (tile.shape.format.has_minima) loaded.minimum = tile.load_minimum(outer + line, k_index);
  return loaded;
}

// Four lines of four words are four chunks, whichever way the tile lies.
std::vector<TileAccumulator::Line> TileAccumulator::load_block(const SharedTile& tile, Expr outer, Expr k_index) const {
  const TileShape& shape = tile.shape;
  std::vector<Line> block(kBlock);
  for (int line = 0; line < kBlock; ++line) {
    if (shape.along_k) {
      block[line] = load_line(tile, outer, line, k_index);
      continue;
    }
    const Expr chunk = tile.memory[tile.at(k_index / shape.line_depth(), outer / kBlock) + line * shape.pitch()];
    for (int i = 0; i < kBlock; ++i) block[i].words.push_back(extract(chunk, i));
  }
  return block;
}

// Where both tiles lie across K, a line of each gives an outer product, so a thread need hold no more than that.
void TileAccumulator::multiply_lines(const SharedTile& left, const SharedTile& right, Expr k_index) const {
  const auto load = [&](const SharedTile& tile, Expr outer, int line) {
    return tile.memory[tile.at(k_index / tile.shape.line_depth(), outer / kBlock) + line * tile.shape.pitch()];
  };
  for (int line = 0; line < kBlock; ++line) {
    Exprs columns;
    for (int j = 0; j < shape_.units_across; ++j) columns.push_back(load(right, unit_column(j), line));
    for (int i = 0; i < shape_.units_down; ++i) {
      const Expr rows = load(left, unit_row(i), line);
      for (int j = 0; j < shape_.units_across; ++j) {
        for (int element = 0; element < kBlock * kBlock; ++element) {
          sum(i, j, element) = multiply_words(extract(rows, element / kBlock), extract(columns[j], element % kBlock),
                                              sum(i, j, element));
        }
      }
    }
  }
}

void TileAccumulator::multiply_blocks(const SharedTile& left, const SharedTile& right, Expr k_index) const {
  if (!left.shape.along_k && !right.shape.along_k && is_float(engine_.format.dtype)) {
    multiply_lines(left, right, k_index);
    return;
  }
  std::vector<std::vector<Line>> columns;
  columns.reserve(shape_.units_across);
  for (int j = 0; j < shape_.units_across; ++j) columns.push_back(load_block(right, unit_column(j), k_index));
  for (int i = 0; i < shape_.units_down; ++i) {
    // Rows are loaded as late as they can be, to save registers.
    const std::vector<Line> block = left.shape.along_k ? std::vector<Line>() : load_block(left, unit_row(i), k_index);
    for (int place = 0; place < kBlock; ++place) {
      const Line row = left.shape.along_k ? load_line(left, unit_row(i), place, k_index) : block[place];
      for (int j = 0; j < shape_.units_across; ++j) multiply_row(row, columns[j], i, j, place);
    }
  }
  for (size_t column = 0; column < column_sums_.size(); ++column) {
    for (const Expr word : columns[column / kBlock][column % kBlock].words)
      column_sums_[column] = dot(Dot::kSignedBytes, 0x01010101, word, column_sums_[column]);
  }
}

// `place` says which row of its unit it is.
void TileAccumulator::multiply_row(const Line& row, std::span<const Line> columns, int down, int across,
                                   int place) const {
  const bool is_scaled = engine_.format.has_scales();
  Exprs totals;
  for (int column = 0; column < kBlock; ++column)
    totals.push_back(is_scaled ? context_.k.constant(Type::kI32, 0) : sum(down, across, place * kBlock + column));
  for (size_t word = 0; word < row.words.size(); ++word) {
    for (int column = 0; column < kBlock; ++column)
      totals[column] = multiply_words(row.words[word], columns[column].words[word], totals[column]);
  }
  for (int column = 0; column < kBlock; ++column) {
    const Var& total = sum(down, across, place * kBlock + column);
    total = is_scaled ? fma(relaxed_mul(convert(totals[column], Type::kF32), columns[column].scale), row.scale, total)
                      : totals[column];
    if (engine_.format.has_minima) total = fma(row.minimum, columns[column].minimum, total);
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
    total = relaxed_mul(total, factor);
  }
}

void TileAccumulator::spill(Memory memory, Expr base, int first_band, int bands) {
  const int rows = bands * shape_.band_rows(engine_);
  const int pitch = shape_.spill_pitch(engine_);
  spill_ = {memory, base, rows};
  const auto spill_unit = [&](int band, int across) {
    const Expr corner = base + (k_slice_ * rows + unit_row(band)) * pitch + unit_column(across) / 4;
    if (engine_.cooperative()) {
      const Expr sums = sum(first_band + band, across);
      memory.store_fragment(corner, pitch, column_sums_.empty() ? sums : sums - column_sums_[across]);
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
        values[first + i] = k_slice == 0 ? part : relaxed_add(values[first + i], part);
      }
    }
  }
  return values;
}

}  // namespace pumice::gpu

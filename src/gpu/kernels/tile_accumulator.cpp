// Accumulates a workgroup's tile of A x B from tiles in shared memory, on cooperative matrices or on plain registers.
#include "gpu/kernels/tile_accumulator.hpp"

#include "base/check.hpp"

namespace pumice::gpu {
namespace {

constexpr int kBlock = 4;

// A block's elements, by outer index and then by K. It is four chunks whichever way the tile lies.
Exprs load_block(const SharedTile& tile, Expr outer, Expr k_index) {
  const bool along_k = tile.shape.along_k;
  const Expr first = along_k ? tile.at(outer, k_index / kBlock) : tile.at(k_index, outer / kBlock);
  Exprs block(size_t{kBlock} * kBlock, 0);
  for (int line = 0; line < kBlock; ++line) {
    const Expr chunk = tile.memory[first + line * tile.shape.pitch()];
    for (int i = 0; i < kBlock; ++i)
      block[along_k ? line * kBlock + i : i * kBlock + line] = bitcast(extract(chunk, i), Type::kF32);
  }
  return block;
}

}  // namespace

Engine Engine::for_job(const Job& job, size_t operands) {
  const std::optional<FragmentShape> fragment = job.target.fragment;
  if (!fragment || fragment->m % 8 != 0 || fragment->n % 8 != 0 || fragment->k % 8 != 0) return {};
  for (size_t i = 0; i < operands; ++i) {
    const DType dtype = job.dtype(job.operand(i).tensor);
    if (dtype == DType::kF16 || dtype == DType::kI8) return {true, *fragment, job.target.subgroup_size};
  }
  return {};
}

TileAccumulator::TileAccumulator(Context& context, const Engine& engine, const TilePartition& shape)
    : context_(context),
      engine_(engine),
      shape_(shape),
      subtile_(context.k.thread() / engine.subtile_threads),
      down_(subtile_ / shape.subtiles_across % shape.subtiles_down),
      across_(subtile_ % shape.subtiles_across),
      k_slice_(subtile_ / (shape.subtiles_across * shape.subtiles_down) % shape.k_slices),
      is_working_(shape.subtiles() * engine.subtile_threads == context.k.threads() ? Expr(true)
                                                                                   : subtile_ < shape.subtiles()) {
  Kernel& k = context.k;
  const int count = shape.units_down * shape.units_across * (engine.cooperative ? 1 : kBlock * kBlock);
  sums_.reserve(count);
  for (int i = 0; i < count; ++i)
    sums_.push_back(k.var(k.constant(engine.cooperative ? Type::kSumFragment : Type::kF32, 0)));
}

const Var& TileAccumulator::sum(int down, int across, int element) const {
  return sums_[(element * shape_.units_down + down) * shape_.units_across + across];
}

void TileAccumulator::accumulate(const SharedTile& left, const SharedTile& right) {
  Kernel& k = context_.k;
  const int stride = shape_.k_slices * engine_.unit.k;
  const Expr first = k_slice_ * engine_.unit.k;
  k.when(is_working_, [&] {
    if (engine_.cooperative && !context_.job.target.is_emulated) {
      for (int k_index = 0; k_index < left.shape.tile_k; k_index += stride)
        multiply_fragments(left, right, first + k_index);
    } else {  // not unrolled, since one iteration is hundreds of instructions
      k.loop(0, left.shape.tile_k, stride, [&](Expr k_index) {
        engine_.cooperative ? multiply_fragments(left, right, first + k_index)
                            : multiply_blocks(left, right, first + k_index);
      });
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

void TileAccumulator::multiply_blocks(const SharedTile& left, const SharedTile& right, Expr k_index) const {
  std::vector<Exprs> columns;
  columns.reserve(shape_.units_across);
  for (int j = 0; j < shape_.units_across; ++j) columns.push_back(load_block(right, unit_column(j), k_index));
  for (int i = 0; i < shape_.units_down; ++i) {
    const Exprs rows = load_block(left, unit_row(i), k_index);
    for (int j = 0; j < shape_.units_across; ++j) {
      for (int element = 0; element < kBlock * kBlock; ++element) {
        Expr total = sum(i, j, element);
        for (int d = 0; d < kBlock; ++d)
          total = fma(rows[element / kBlock * kBlock + d], columns[j][element % kBlock * kBlock + d], total);
        sum(i, j, element) = total;
      }
    }
  }
}

void TileAccumulator::spill(Memory memory, Expr base, int first_band, int bands) {
  const int rows = bands * shape_.band_rows(engine_);
  const int pitch = shape_.spill_pitch(engine_);
  spill_ = {memory, base, rows};
  const auto spill_unit = [&](int band, int across) {
    const Expr corner = base + (k_slice_ * rows + unit_row(band)) * pitch + unit_column(across) / 4;
    if (engine_.cooperative) {
      memory.store_fragment(corner, pitch, sum(first_band + band, across));
      return;
    }
    for (int row = 0; row < kBlock; ++row) {
      Exprs words;
      for (int i = 0; i < kBlock; ++i)
        words.push_back(bitcast(sum(first_band + band, across, row * kBlock + i), Type::kU32));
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
        const Expr part = bitcast(extract(chunk, i), Type::kF32);
        values[first + i] = k_slice == 0 ? part : values[first + i] + part;
      }
    }
  }
  return values;
}

}  // namespace pumice::gpu

// Brings one operand of the register GEMM to a subgroup's registers, straight or through shared memory.
#include "gpu/kernels/register_feed.hpp"

#include <ranges>

namespace pumice::gpu {
namespace {

constexpr int kChunk = kFragmentTiles.per_chunk();

// The same words, dealt out in turn from each line. That is their order in the registers of a left fragment on NVIDIA's
// GPUs, so a chunk that is staged this way is one fragment, and none of its readers moves a register.
UnitWords interleaved(const UnitWords& lines) {
  UnitWords chunks(lines.size());
  for (size_t i = 0; i < 4 * lines.size(); ++i) chunks[i / 4].push_back(lines[i % lines.size()][i / lines.size()]);
  return chunks;
}

UnitWords deinterleaved(const UnitWords& chunks) {
  UnitWords lines(chunks.size());
  for (size_t i = 0; i < 4 * chunks.size(); ++i) lines[i % chunks.size()].push_back(chunks[i / 4][i % 4]);
  return lines;
}

}  // namespace

Feed::Feed(Context& context, const MatrixSource& source, const TileShape& shape, Expr first_outer,
           std::vector<Exprs> lines, Expr chunk, Order order, std::optional<Staging> staging)
    : context_(context),
      k_(context.k),
      source_(source),
      shape_(shape),
      order_(order),
      used_{std::move(lines), chunk},
      loaded_(staging ? share_of_k_tile(*context.job.fragment_layout) : used_),
      staging_(staging) {
  if (order.joined > 0 && !staging) {
    for (const Exprs& unit : used_.lines) {
      std::vector<Codes>& of_unit = codes_.emplace_back();
      for (const Expr line : unit) {
        Codes& codes =
            of_unit.emplace_back(Codes{source.line(min(first_outer + line, context.size(source.outer) - 1)), {}});
        while (codes.words.size() < source.reader.words(order.joined * kChunk) * (order.steps / order.joined))
          codes.words.push_back(k_.var(Type::kU32));
      }
    }
    return;
  }
  for (const Exprs& unit : loaded_.lines)
    loaders_.emplace_back(context, source, shape, first_outer, unit, chunk_in_source(loaded_.chunk));
  registers_.resize(staging ? 1 : order.steps);
  for (std::vector<TileLoader::Registers>& of_step : registers_) {
    for (const TileLoader& loader : loaders_) of_step.push_back(loader.make_registers());
  }
}

Expr Feed::chunk_in_source(Expr chunk) const {
  if (order_.joined == 0) return chunk;
  const int per_load = order_.joined * shape_.lanes;
  return chunk / per_load * per_load + chunk % shape_.lanes * order_.joined + chunk / shape_.lanes % order_.joined;
}

void Feed::fetch_k_tile(Expr first_k) const {
  if (!codes_.empty()) fetch_codes(first_k);
  for (size_t unit = 0; unit < loaders_.size(); ++unit) {
    for (int step = 0; step < std::ssize(registers_); ++step) fetch(unit, step, first_k);
  }
}

// Past K the last codes are loaded again, and the other operand has zeros.
void Feed::fetch_codes(Expr first_k) const {
  const int count = order_.joined * kChunk;
  for (int load = 0; load < order_.steps / order_.joined; ++load) {
    Expr k_index = first_k + chunk_in_source(used_.chunk) * kChunk + load * shape_.lanes * count;
    if (!source_.k_extent.is_multiple_of(shape_.tile_k))
      k_index = min(k_index, context_.size((ceil_div(source_.k_extent, count) - 1) * count));
    for (const Codes& codes : codes_ | std::views::join) {
      const ChunkReader::Chunk words = source_.reader.fetch(codes.line(k_index).offset, count);
      for (size_t word = 0; word < words.size(); ++word) codes.words[load * words.size() + word] = words[word];
    }
  }
}

void Feed::fetch_step(int step, Expr first_k) const {
  for (size_t unit = 0; unit < loaders_.size(); ++unit) fetch(unit, step, first_k);
}

void Feed::fetch(size_t unit, int step, Expr first_k) const {
  loaders_[unit].fetch(registers_[step][unit], first_k + step * shape_.lanes * kChunk);
}

void Feed::stash_k_tile(Expr k_tile) const {
  if (!staging_) return;
  const SharedTile tile = tile_of(*staging_, k_tile);
  for (size_t unit = 0; unit < loaders_.size(); ++unit) {
    const UnitWords chunks = staging_->interleaves ? interleaved(fetched(unit, 0)) : fetched(unit, 0);
    for (size_t i = 0; i < chunks.size(); ++i)
      tile.memory.store(tile.at(loaded_.lines[unit][i], loaded_.chunk), k_.add(Op::kCompose, Type::kU32x4, chunks[i]));
  }
}

std::vector<UnitWords> Feed::read(Expr k_tile, int step) const {
  std::vector<UnitWords> units;
  for (size_t unit = 0; unit < used_.lines.size(); ++unit)
    units.push_back(staging_ ? staged(*staging_, unit, k_tile, step) : fetched(unit, step));
  return units;
}

Feed::Reader Feed::take(Expr k_tile) const {
  if (staging_) return [this, k_tile](int step) { return read(k_tile, step); };
  if (codes_.empty()) {
    std::vector<std::vector<UnitWords>> steps;
    for (int step = 0; step < order_.steps; ++step) steps.push_back(read(k_tile, step));
    return [steps](int step) { return steps[step]; };
  }
  std::vector<UnitWords> held;
  for (const std::vector<Codes>& unit : codes_) {
    held.emplace_back();
    for (const Codes& codes : unit) held.back().emplace_back(codes.words.begin(), codes.words.end());
  }
  return [this, held](int step) {
    const ChunkReader& reader = source_.reader;
    std::vector<UnitWords> units = held;
    const int count = order_.joined * kChunk;
    const auto length = static_cast<int>(reader.words(count));
    for (std::vector<Expr>& words : units | std::views::join) {
      const auto load = words.begin() + step / order_.joined * length;
      words = reader.halves(reader.part({load, load + length}, count, step % order_.joined * kChunk, kChunk), kChunk);
    }
    return units;
  };
}

// Neighbouring threads load a whole line.
Feed::Share Feed::share_of_k_tile(const FragmentLayout& layout) const {
  const int per_line = shape_.chunks_per_line();
  Share share{{}, k_.thread() % per_line};
  for (int first = 0; first < shape_.outer / layout.lines(); first += k_.threads() / per_line) {
    const Expr lane_group = first + k_.thread() / per_line;
    Exprs& unit = share.lines.emplace_back();
    for (int line = 0; line < layout.lines(); ++line)
      unit.push_back(lane_group / layout.lane_groups * layout.size +
                     layout.across(lane_group % layout.lane_groups, line));
  }
  return share;
}

UnitWords Feed::staged(const Staging& staging, size_t unit, Expr k_tile, int step) const {
  const SharedTile tile = tile_of(staging, k_tile);
  UnitWords chunks;
  for (const Expr line : used_.lines[unit]) {
    const Expr chunk = tile.memory[tile.at(line, used_.chunk + step * shape_.lanes)];
    chunks.push_back({extract(chunk, 0), extract(chunk, 1), extract(chunk, 2), extract(chunk, 3)});
  }
  return staging.interleaves ? deinterleaved(chunks) : chunks;
}

UnitWords Feed::fetched(size_t unit, int step) const {
  UnitWords words;
  for (size_t line = 0; line < loaded_.lines[unit].size(); ++line)
    words.push_back(loaders_[unit].words(registers_[step][unit], line));
  return words;
}

SharedTile Feed::tile_of(const Staging& staging, Expr k_tile) const {
  return {shape_, staging.memory, staging.base + k_tile % 2 * staging.stage_length};
}

}  // namespace pumice::gpu

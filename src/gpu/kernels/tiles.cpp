// Tiles of a GEMM's operands in shared memory, and how they get there.
#include "gpu/kernels/tiles.hpp"

#include "base/check.hpp"
#include "gpu/kernels/elements.hpp"

namespace pumice::gpu {
namespace {

Expr scale_index(const SharedTile& tile, const SharedTile::Scales& scales, Expr outer, Expr k_index) {
  return scales.base + k_index / tile.shape.format.scaled_block * tile.shape.outer + outer;
}

const SharedTile::Scales& scales_of(const SharedTile& tile) {
  if (!tile.scales) internal_error("a tile has no scales");
  return *tile.scales;
}

}  // namespace

int longest_run(const plan::Layout& layout, size_t axis, int limit) {
  while (!has_runs(layout, axis, limit)) limit /= 2;
  return limit;
}

bool lies_along_k(const Job& job, const plan::Access& access) {
  return job.plan.tensors[access.tensor].pack || access.layout.stride(2) == 1 || access.layout.stride(1) != 1;
}

MatrixSource strided_source(Context& context, const plan::Access& access, Expr batch,
                            const plan::OperandLookup* lookup) {
  const plan::Layout& layout = access.layout;
  // Packing ends each line with zeros, up to a whole chunk of any tile that can hold it.
  const bool is_packed = context.job.plan.tensors[access.tensor].pack != nullptr;
  const bool along_k = lies_along_k(context.job, access);
  const int run = is_packed ? kLongestChunk : longest_run(layout, along_k ? 2 : 1, kLongestChunk);
  const Expr base =
      context.size(layout.offset) + context.offset(layout.axes[0], batch) + context.offset(lookup, batch, 0);
  const auto line = [&context, layout, base](Expr outer) -> MatrixSource::Line {
    return [&context, along = layout.axes[2], start = base + context.offset(layout.axes[1], outer)](Expr k_index) {
      return Location{start + context.offset(along, k_index), true};
    };
  };
  return {ChunkReader(context, access.tensor), layout.extent(1), layout.extent(2), along_k, run, line};
}

Expr SharedTile::load_fragment(Type type, Expr outer, Expr k_index) const {
  const int length = shape.chunk_length();
  const Expr index = shape.along_k ? at(outer, k_index / length) : at(k_index, outer / length);
  return memory.load_fragment(type, index, shape.pitch(), shape.along_k == (type == Type::kRightFragment));
}

Expr SharedTile::load_scale(Expr outer, Expr k_index) const {
  return scales_of(*this).memory[scale_index(*this, scales_of(*this), outer, k_index)];
}

Expr SharedTile::load_minimum(Expr outer, Expr k_index) const {
  return load_scale(outer + shape.scales() / 2, k_index);
}

void SharedTile::store(Context& context, Expr line, Expr chunk, const Exprs& values) const {
  memory.store(at(line, chunk),
               context.k.add(Op::kCompose, Type::kU32x4, encode(shape.format.dtype, values, context.job.target)));
}

TileLoader::TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer)
    : context_(context), source_(std::move(source)), shape_(shape) {
  Kernel& k = context.k;
  const int per_line = shape.chunks_per_line();
  const int total = shape.lines() * per_line;
  for (int first = 0; first < total; first += k.threads()) {
    // Where it can, a thread stays in one column of chunks, so that the work on K is shared.
    const bool is_aligned = k.threads() % per_line == 0;
    const Expr index = first + k.thread();
    Share share{is_aligned ? first / per_line + k.thread() / per_line : index / per_line,
                (is_aligned ? k.thread() : index) % per_line,
                first + k.threads() <= total ? Expr(true) : index < total,
                {}};
    if (!share.is_needed.known()) share.line = min(share.line, shape.lines() - 1);
    if (shape.along_k) {
      share.lines.push_back(line_at(first_outer + share.line, 1));
    } else {
      for (int i = 0; i < shape.chunk_length(); i += run_)
        share.lines.push_back(line_at(first_outer + share.chunk * shape.chunk_length() + i, run_));
    }
    shares_.push_back(std::move(share));
  }
}

TileLoader::TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer, const Exprs& lines,
                       Expr chunk)
    : context_(context), source_(std::move(source)), shape_(shape) {
  for (const Expr line : lines) shares_.push_back({line, chunk, true, {line_at(first_outer + line, 1)}});
}

// Several runs of less than a word each would take more registers than the chunk that they make.
int TileLoader::choose_run() const {
  const int run = std::min(source_.run, shape_.chunk_length());
  return run == shape_.format.per_chunk() || run * source_.reader.bits() >= 32 ? run : 1;
}

MatrixSource::Line TileLoader::line_at(Expr outer, int covered) const {
  const bool may_overhang = !source_.outer.is_multiple_of(shape_.outer);
  return source_.line(may_overhang ? min(outer, context_.size(source_.outer) - covered) : outer);
}

TileLoader::Registers TileLoader::make_registers() const {
  const size_t words = gathers_singly() ? 4 : source_.reader.words(run_);
  Registers registers(shares_.size());
  for (std::vector<Piece>& pieces : registers) {
    while (std::ssize(pieces) < (gathers_singly() ? 1 : runs_per_chunk())) {
      Piece& piece = pieces.emplace_back(std::vector<Var>(), context_.k.var(Type::kBool));
      while (piece.words.size() < words) piece.words.push_back(context_.k.var(Type::kU32));
    }
  }
  return registers;
}

// A chunk's runs are counted along its line first, and then across it.
Location TileLoader::locate(const Share& share, Expr first_k, int run) const {
  const int lines = static_cast<int>(share.lines.size());
  const Expr k_index = shape_.along_k ? first_k + share.chunk * shape_.chunk_length() + run * run_
                                      : first_k + share.line * shape_.line_depth() + run / lines;
  Location location = share.lines[run % lines](k_index);
  if (!source_.k_extent.is_multiple_of(shape_.tile_k))
    location.exists = location.exists & (k_index < context_.size(source_.k_extent));
  return location;
}

void TileLoader::fetch(const Registers& registers, Expr first_k) const {
  const auto keep = [](const Piece& piece, const std::vector<Expr>& words, Expr exists) {
    for (size_t word = 0; word < words.size(); ++word) piece.words[word] = words[word];
    piece.exists = exists;
  };
  for (size_t i = 0; i < shares_.size(); ++i) {
    Runs elements;
    for (int run = 0; run < runs_per_chunk(); ++run) {
      const Location location = locate(shares_[i], first_k, run);
      const ChunkReader::Chunk words = source_.reader.fetch(location.safe_offset(), run_);
      if (gathers_singly()) {
        elements.push_back({select(location.exists, words[0], 0)});
      } else {  // nothing looks at the words until they are stashed, for that would wait for them
        keep(registers[i][run], words, location.exists);
      }
    }
    if (gathers_singly()) keep(registers[i][0], assemble(elements), true);
  }
}

TileLoader::Runs TileLoader::fetched(const std::vector<Piece>& pieces) const {
  Runs runs;
  for (const Piece& piece : pieces) {
    ChunkReader::Chunk& run = runs.emplace_back();
    for (const Var& word : piece.words) run.push_back(select(piece.exists, word, 0));
  }
  return runs;
}

std::vector<Expr> TileLoader::words(const Registers& registers, size_t share) const {
  const Runs runs = fetched(registers[share]);
  return gathers_singly() ? runs[0] : assemble(runs);
}

std::vector<Expr> TileLoader::assemble(const Runs& runs) const {
  const ChunkReader& reader = source_.reader;
  const TileFormat& format = shape_.format;
  if (format.has_scales()) return reader.signed_bytes(runs[0], run_);

  // The place among the runs' elements of each element of the chunk.
  const auto place = [&](int i) { return i % shape_.line_depth() * shape_.chunk_length() + i / shape_.line_depth(); };
  const bool holds_bytes = is_integer(format.dtype);
  if (!holds_bytes && reader.plain_dtype() != format.dtype) {
    Exprs decoded;
    for (const ChunkReader::Chunk& run : runs) std::ranges::copy(reader.decode(run, run_), std::back_inserter(decoded));
    Exprs values;
    for (int i = 0; i < format.per_chunk(); ++i) values.push_back(decoded[place(i)]);
    // A model's inputs and outputs keep their types, so it is here that they are narrowed.
    const bool narrows = format.dtype == DType::kF16 && reader.may_exceed_f16();
    return encode(format.dtype, narrows ? saturate_to_f16(values) : values, context_.job.target);
  }

  // The bits are only moved: whole words if those are in order, and else element by element.
  const int per_word = format.per_word();
  const int step = shape_.line_depth() == 1 && run_ >= per_word ? per_word : 1;
  const int bits = reader.bits();
  std::vector<Expr> words(4, 0);
  for (int i = 0; i < format.per_chunk(); i += step) {
    const int index = place(i) % run_;
    Expr field = runs[place(i) / run_][index / per_word] >> index % per_word * bits;
    if (step < per_word && run_ > 1) field = field & ((1U << bits) - 1);
    words[i / per_word] = words[i / per_word] | field << i % per_word * bits;
  }
  if (format.dtype == DType::kI8 && reader.plain_dtype() == DType::kU8) {
    for (Expr& word : words) word = word ^ 0x80808080U;
  }
  return words;
}

void TileLoader::for_each_own_chunk(const SharedTile& tile, const std::function<void(Expr)>& visit) const {
  for (const Share& share : shares_) context_.k.when(share.is_needed, [&] { visit(tile.at(share.line, share.chunk)); });
}

void TileLoader::stash(const Registers& registers, const SharedTile& tile) const {
  Kernel& k = context_.k;
  for (size_t i = 0; i < shares_.size(); ++i) {
    const Share& share = shares_[i];
    const Expr chunk = k.add(Op::kCompose, Type::kU32x4, words(registers, i));
    k.when(share.is_needed, [&] { tile.memory.store(tile.at(share.line, share.chunk), chunk); });
    if (!tile.scales) continue;
    const Expr k_index = share.chunk * shape_.chunk_length();
    k.when(share.is_needed & (k_index % shape_.format.scaled_block == 0), [&] {
      const ChunkReader::Chunk run = fetched(registers[i])[0];
      const Expr index = scale_index(tile, *tile.scales, share.line, k_index);
      tile.scales->memory.store(index, source_.reader.scale(run, run_));
      if (const std::optional<Expr> minimum = source_.reader.minimum(run, run_))
        tile.scales->memory.store(index + shape_.scales() / 2, *minimum);
    });
  }
}

}  // namespace pumice::gpu

// Tiles of a GEMM's operands in shared memory, and how they get there.
#include "gpu/kernels/tiles.hpp"

#include "gpu/kernels/elements.hpp"

namespace pumice::gpu {
namespace {

DType tile_dtype(const TileShape& shape) { return shape.cooperative ? DType::kF16 : DType::kF32; }

}  // namespace

bool lies_along_k(const Job& job, const plan::Access& access) {
  return job.plan.tensors[access.tensor].pack || access.layout.stride(2) == 1 || access.layout.stride(1) != 1;
}

MatrixSource strided_source(Context& context, const plan::Access& access, Expr batch, bool cooperative) {
  const plan::Layout& layout = access.layout;
  const int chunk = chunk_size(cooperative);
  // Packing ends each line with zeros, up to a whole chunk.
  const bool is_packed = context.job.plan.tensors[access.tensor].pack != nullptr;
  const bool along_k = lies_along_k(context.job, access);
  const Expr base = context.size(layout.offset) + context.offset(layout.axes[0], batch);
  const auto line = [&context, layout, base](Expr outer) -> MatrixSource::Line {
    return [&context, along = layout.axes[2], start = base + context.offset(layout.axes[1], outer)](Expr k_index) {
      return Location{start + context.offset(along, k_index), true};
    };
  };
  return {
      access.tensor, layout.extent(1), layout.extent(2), along_k, is_packed || has_runs(layout, along_k ? 2 : 1, chunk),
      line};
}

Expr SharedTile::load_fragment(Type type, Expr outer, Expr k_index) const {
  const Expr index = shape.along_k ? at(outer, k_index / 8) : at(k_index, outer / 8);
  return memory.load_fragment(type, index, shape.pitch(), shape.along_k == (type == Type::kRightFragment));
}

void SharedTile::store(Context& context, Expr line, Expr chunk, const Exprs& values) const {
  memory.store(at(line, chunk),
               context.k.add(Op::kCompose, Type::kU32x4, encode(tile_dtype(shape), values, context.job.target)));
}

TileLoader::TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer)
    : context_(context), source_(std::move(source)), reader_(context, source_.tensor), shape_(shape) {
  Kernel& k = context.k;
  const int size = chunk_size(shape.cooperative);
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
    } else if (source_.has_chunks) {
      share.lines.push_back(line_at(first_outer + share.chunk * size, size));
    } else {
      for (int i = 0; i < size; ++i) share.lines.push_back(line_at(first_outer + share.chunk * size + i, 1));
    }
    shares_.push_back(std::move(share));
  }
}

TileLoader::TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer, const Exprs& lines,
                       Expr chunk)
    : context_(context), source_(std::move(source)), reader_(context, source_.tensor), shape_(shape) {
  for (const Expr line : lines) shares_.push_back({line, chunk, true, {line_at(first_outer + line, 1)}});
}

MatrixSource::Line TileLoader::line_at(Expr outer, int covered) const {
  const bool may_overhang = !source_.outer.is_multiple_of(shape_.outer);
  return source_.line(may_overhang ? min(outer, context_.size(source_.outer) - covered) : outer);
}

TileLoader::Registers TileLoader::make_registers() const {
  const size_t count = source_.has_chunks ? reader_.words(chunk_size(shape_.cooperative)) : 4;
  Registers registers;
  for (size_t i = 0; i < shares_.size(); ++i) {
    registers.exists.push_back(context_.k.var(Type::kBool));
    std::vector<Var>& words = registers.words.emplace_back();
    while (words.size() < count) words.push_back(context_.k.var(Type::kU32));
  }
  return registers;
}

Location TileLoader::locate(const MatrixSource::Line& line, Expr k_index) const {
  Location location = line(k_index);
  if (!source_.k_extent.is_multiple_of(shape_.tile_k))
    location.exists = location.exists & (k_index < context_.size(source_.k_extent));
  return location;
}

void TileLoader::fetch(const Registers& registers, Expr first_k) const {
  const int size = chunk_size(shape_.cooperative);
  for (size_t i = 0; i < shares_.size(); ++i) {
    const Share& share = shares_[i];
    const Expr k_index = first_k + (shape_.along_k ? share.chunk * size : share.line);
    std::vector<Expr> words;
    if (source_.has_chunks) {
      // Nothing looks at the words until they are stashed, for that would wait for them.
      const Location location = locate(share.lines[0], k_index);
      words = reader_.fetch(location.safe_offset(), size);
      registers.exists[i] = location.exists;
    } else {
      Exprs values;
      for (int element = 0; element < size; ++element) {
        const Location location =
            shape_.along_k ? locate(share.lines[0], k_index + element) : locate(share.lines[element], k_index);
        const Expr loaded = reader_.decode(reader_.fetch(location.safe_offset(), 1), 1)[0];
        values.push_back(context_.k.value(select(location.exists, loaded, 0.0), Type::kF32));
      }
      words = encode_for_tile(values);
      registers.exists[i] = true;
    }
    for (size_t word = 0; word < words.size(); ++word) registers.words[i][word] = words[word];
  }
}

std::vector<Expr> TileLoader::words(const Registers& registers, size_t share) const {
  std::vector<Expr> words;
  for (const Var& word : registers.words[share]) words.push_back(select(registers.exists[share], word, 0));
  if (!source_.has_chunks || context_.job.dtype(source_.tensor) == tile_dtype(shape_)) return words;
  return encode_for_tile(reader_.decode(words, chunk_size(shape_.cooperative)));
}

// A model's inputs and outputs keep their types, so it is here that they are narrowed.
std::vector<Expr> TileLoader::encode_for_tile(const Exprs& values) const {
  const bool narrows = shape_.cooperative && reader_.may_exceed_f16();
  return encode(tile_dtype(shape_), narrows ? saturate_to_f16(values) : values, context_.job.target);
}

void TileLoader::stash(const Registers& registers, const SharedTile& tile) const {
  for (size_t i = 0; i < shares_.size(); ++i) {
    const Expr chunk = context_.k.add(Op::kCompose, Type::kU32x4, words(registers, i));
    context_.k.when(shares_[i].is_needed,
                    [&] { tile.memory.store(tile.at(shares_[i].line, shares_[i].chunk), chunk); });
  }
}

}  // namespace pumice::gpu

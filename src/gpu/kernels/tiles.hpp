// Tiles of a GEMM's operands in shared memory, and how they get there.
//
// An operand has the axis K, which the GEMM sums over, and an *outer* axis: the left one's rows, or the right one's
// columns. Shared memory is in chunks of 16 bytes: eight f16 for cooperative matrices, and else four f32.
#pragma once

#include <algorithm>

#include "gpu/kernels/chunks.hpp"
#include "gpu/kernels/window.hpp"

namespace pumice::gpu {

/// Elements in a chunk.
constexpr int chunk_size(bool cooperative) { return cooperative ? 8 : 4; }

/// An operand in device memory.
struct MatrixSource {
  /// The location of one element by its index along K, with what depends only on the outer index worked out beforehand.
  using Line = std::function<Location(Expr k_index)>;

  plan::TensorId tensor = 0;
  Size outer;
  Size k_extent;
  bool along_k = true;      ///< The axis that chunks lie along.
  bool has_chunks = false;  ///< Whether a chunk is one run in memory, which exists or not as a whole.
  std::function<Line(Expr outer)> line;
};

// These take an access whose layout is [batch, outer, K].
bool lies_along_k(const Job& job, const plan::Access& access);
MatrixSource strided_source(Context& context, const plan::Access& access, Expr batch, bool cooperative);

struct TileShape {
  int outer = 0;
  int tile_k = 0;
  bool along_k = true;
  bool cooperative = false;
  int lanes = 0;  ///< If set, this many threads read neighbouring chunks of a line, and none loads a fragment.

  int chunks_per_line() const { return (along_k ? tile_k : outer) / chunk_size(cooperative); }
  int lines() const { return along_k ? outer : tile_k; }
  /// From one line to the next. A fragment's eight lines must start in different banks, so the pitch is odd.
  int pitch() const { return cooperative && lanes == 0 ? chunks_per_line() | 1 : chunks_per_line(); }
  /// In chunks.
  int length() const { return lines() * pitch() + (cooperative ? 0 : lines() / 4); }
};

/// The length of a tile whichever way it lies.
inline int longest_tile(int outer, int tile_k, bool cooperative) {
  return std::max(TileShape{outer, tile_k, true, cooperative}.length(),
                  TileShape{outer, tile_k, false, cooperative}.length());
}

struct SharedTile {
  TileShape shape;
  Memory memory;
  Expr base;

  /// The index of a chunk. Plain threads read four lines each, so every fourth is skewed into other banks. Two lane
  /// groups read neighbouring lines at once, so odd lines are swizzled into the other half of the banks.
  Expr at(Expr line, Expr chunk) const {
    if (shape.lanes > 0 && shape.pitch() % (2 * shape.lanes) == 0) chunk = chunk ^ (line % 2 * shape.lanes);
    return base + line * shape.pitch() + chunk + (shape.cooperative ? 0 : line / 4);
  }
  Expr load_fragment(Type type, Expr outer, Expr k_index) const;
  /// Stores a chunk from f32 values.
  void store(Context& context, Expr line, Expr chunk, const Exprs& values) const;
};

/// Moves the K tiles of an operand into shared memory in two steps: `fetch` starts loads into registers, and `stash`
/// stores those. So one tile is on its way while another is multiplied.
/// Past the outer edge a tile repeats elements, and past K it has zeros.
class TileLoader {
 public:
  /// One thread's share of a K tile, in registers.
  struct Registers {
    std::vector<std::vector<Var>> words;
    std::vector<Var> exists;
  };

  TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer);
  /// For a thread that uses its own share, which is one chunk of each of `lines`. The tile lies along K.
  TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer, const Exprs& lines, Expr chunk);

  Registers make_registers() const;
  /// `first_k` is a multiple of `tile_k`.
  void fetch(const Registers& registers, Expr first_k) const;
  void stash(const Registers& registers, const SharedTile& tile) const;
  /// One of the thread's chunks, as a tile would hold it.
  std::vector<Expr> words(const Registers& registers, size_t share) const;

 private:
  struct Share {
    Expr line;
    Expr chunk;
    Expr is_needed;
    std::vector<MatrixSource::Line> lines;  // one, or one for each element if they must be loaded one by one
  };

  MatrixSource::Line line_at(Expr outer, int covered) const;
  Location locate(const MatrixSource::Line& line, Expr k_index) const;
  std::vector<Expr> encode_for_tile(const Exprs& values) const;

  Context& context_;
  MatrixSource source_;
  ChunkReader reader_;
  TileShape shape_;
  std::vector<Share> shares_;
};

}  // namespace pumice::gpu

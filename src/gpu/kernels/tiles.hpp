// Tiles of a matrix product's operands in shared memory, and how they get there.
//
// An operand has a *depth*, which the product sums over, and an *outer* axis: the left one's rows, or the right one's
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
  /// The location of one element by its depth, with what depends only on the outer index worked out beforehand.
  using Line = std::function<Location(Expr depth)>;

  plan::TensorId tensor = 0;
  Size outer;
  Size depth;
  bool along_depth = true;  ///< The axis that chunks lie along.
  bool has_chunks = false;  ///< Whether a chunk is one run in memory, which exists or not as a whole.
  std::function<Line(Expr outer)> line;
};

// These take an access whose layout is [batch, outer, depth].
bool lies_along_depth(const Job& job, const plan::Access& access);
MatrixSource strided_source(Context& context, const plan::Access& access, Expr batch, bool cooperative);

struct TileShape {
  int outer = 0;
  int depth = 0;
  bool along_depth = true;
  bool cooperative = false;
  int team = 0;  ///< If set, so many threads read neighbouring chunks of a line, and nothing reads it as fragments.

  int chunks_per_line() const { return (along_depth ? depth : outer) / chunk_size(cooperative); }
  int lines() const { return along_depth ? outer : depth; }
  /// From one line to the next. A fragment's eight lines must start in different banks, so the pitch is odd.
  int pitch() const { return cooperative && team == 0 ? chunks_per_line() | 1 : chunks_per_line(); }
  /// In chunks.
  int length() const { return lines() * pitch() + (cooperative ? 0 : lines() / 4); }
};

/// The length of a tile whichever way it lies.
inline int longest_tile(int outer, int depth, bool cooperative) {
  return std::max(TileShape{outer, depth, true, cooperative}.length(),
                  TileShape{outer, depth, false, cooperative}.length());
}

struct SharedTile {
  TileShape shape;
  Memory memory;
  Expr base;

  /// The index of a chunk. Plain threads read four lines each, so every fourth is skewed into other banks. Teams
  /// read every other line at once, which swaps the halves of its row of banks.
  Expr at(Expr line, Expr chunk) const {
    if (shape.team > 0 && shape.pitch() % (2 * shape.team) == 0) chunk = chunk ^ (line % 2 * shape.team);
    return base + line * shape.pitch() + chunk + (shape.cooperative ? 0 : line / 4);
  }
  Expr load_fragment(Type type, Expr outer, Expr depth) const;
  /// Stores a chunk from f32 values.
  void store(Context& context, Expr line, Expr chunk, const Lanes& values) const;
};

/// Moves slabs of an operand into a tile in two steps, so that the wait for one passes while another is multiplied.
/// Past the outer edge a tile repeats elements, and past the depth it has zeros.
class TileLoader {
 public:
  /// One thread's share of a slab, in registers.
  struct Slab {
    std::vector<std::vector<Var>> words;
    std::vector<Var> exists;
  };

  TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer);
  /// For a thread that uses its own share, which is one chunk of each of `lines`. The tile lies along the depth.
  TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer, const Lanes& lines, Expr chunk);

  Slab make_slab() const;
  /// `first_depth` is a multiple of the tile's depth.
  void fetch(const Slab& slab, Expr first_depth) const;
  void stash(const Slab& slab, const SharedTile& tile) const;
  /// One of the thread's chunks, as a tile would hold it.
  std::vector<Expr> words(const Slab& slab, size_t share) const;

 private:
  struct Share {
    Expr line;
    Expr chunk;
    Expr is_needed;
    std::vector<MatrixSource::Line> lines;  // one, or one for each element if they must be loaded one by one
  };

  MatrixSource::Line line_at(Expr outer, int covered) const;
  Location locate(const MatrixSource::Line& line, Expr depth) const;
  std::vector<Expr> encode_for_tile(const Lanes& values) const;

  Context& context_;
  MatrixSource source_;
  ChunkReader reader_;
  TileShape shape_;
  std::vector<Share> shares_;
};

}  // namespace pumice::gpu

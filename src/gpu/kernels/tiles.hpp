// Tiles of a GEMM's operands in shared memory, and how they get there.
//
// An operand has the axis K, which the GEMM sums over, and an *outer* axis: the left one's rows, or the right one's
// columns. Shared memory is in chunks of 16 bytes. For cooperative matrices a chunk is eight f16 or bf16, or 16 i8,
// along either axis. For plain threads it is four words along either axis, and a word is one f32, or two f16 or four
// bytes along K.
#pragma once

#include <algorithm>

#include "gpu/kernels/chunks.hpp"
#include "gpu/kernels/window.hpp"

namespace pumice::gpu {

/// The most elements that a tile has in a chunk.
inline constexpr int kLongestChunk = 16;

struct TileFormat {
  /// f32, f16, bf16, u8 or i8. A tile of u8 has the bytes of either type as they are. In a tile of i8, a u8 is held
  /// less 128, and a quantised code less its zero point.
  DType dtype = DType::kF32;
  bool cooperative = false;
  int scaled_block = 0;  ///< If the tile has scales: how many bytes along K share one.
  /// Each scale has a partner: a weight's minimum, or the sum of the activations that this is to be multiplied by.
  bool has_minima = false;

  constexpr bool has_scales() const { return scaled_block > 0; }
  constexpr int per_word() const {
    return dtype == DType::kF32 ? 1 : (dtype == DType::kF16 || dtype == DType::kBF16 ? 2 : 4);
  }
  constexpr int per_chunk() const { return 4 * per_word(); }
};

/// For sizes, which are the same in f16 and bf16.
inline constexpr TileFormat kFragmentTiles{DType::kF16, true};

inline TileFormat fragment_tiles(const Target& target) { return {target.fragment_dtype, true}; }

/// The target of a kernel whose fragments hold i8.
inline Target with_byte_fragments(Target target) {
  target.fragment = target.byte_fragment;
  target.fragment_dtype = DType::kI8;
  return target;
}

/// An operand in device memory.
struct MatrixSource {
  /// The location of one element by its index along K, with what depends only on the outer index worked out beforehand.
  using Line = std::function<Location(Expr k_index)>;

  ChunkReader reader;
  Size outer;
  Size k_extent;
  bool along_k = true;  ///< The axis that runs lie along.
  int run = 1;          ///< How many elements, up to kLongestChunk, lie side by side and exist or not as a whole.
  std::function<Line(Expr outer)> line;
};

/// The longest run along `axis`, of at most `limit` elements, that the layout has.
int longest_run(const plan::Layout& layout, size_t axis, int limit);

// These take an access whose layout is [batch, outer, K].
bool lies_along_k(const Job& job, const plan::Access& access);
MatrixSource strided_source(Context& context, const plan::Access& access, Expr batch,
                            const plan::OperandLookup* lookup = nullptr);

struct TileShape {
  int outer = 0;
  int tile_k = 0;
  bool along_k = true;
  TileFormat format;
  int lanes = 0;  ///< If set, this many threads read neighbouring chunks of a line, and none loads a fragment.

  /// A chunk covers this many elements along its line, and `line_depth` across it.
  int chunk_length() const { return format.per_chunk() / line_depth(); }
  int line_depth() const { return along_k || format.cooperative ? 1 : format.per_word(); }
  int chunks_per_line() const { return (along_k ? tile_k : outer) / chunk_length(); }
  int lines() const { return along_k ? outer : tile_k / line_depth(); }
  /// From one line to the next. A fragment's eight lines must start in different banks, so the pitch is odd.
  int pitch() const { return format.cooperative && lanes == 0 ? chunks_per_line() | 1 : chunks_per_line(); }
  /// In chunks.
  int length() const { return lines() * pitch() + (format.cooperative ? 0 : lines() / 4); }
  int scales() const {
    return format.has_scales() ? outer * tile_k / format.scaled_block * (format.has_minima ? 2 : 1) : 0;
  }
};

/// The length of a tile whichever way it lies.
inline int longest_tile(int outer, int tile_k, const TileFormat& format) {
  return std::max(TileShape{outer, tile_k, true, format}.length(), TileShape{outer, tile_k, false, format}.length());
}

struct SharedTile {
  /// An array of f32, by block and then by outer index. Any minima follow, in the same order.
  struct Scales {
    Memory memory;
    Expr base;
  };

  TileShape shape;
  Memory memory;
  Expr base;
  std::optional<Scales> scales = {};

  /// The index of a chunk. Plain threads read four lines each, so every fourth is skewed into other banks. Two lane
  /// groups read neighbouring lines at once, so odd lines are swizzled into the other half of the banks.
  Expr at(Expr line, Expr chunk) const {
    if (shape.lanes > 0 && shape.pitch() % (2 * shape.lanes) == 0) chunk = chunk ^ (line % 2 * shape.lanes);
    return base + line * shape.pitch() + chunk + (shape.format.cooperative ? 0 : line / 4);
  }
  Expr load_fragment(Type type, Expr outer, Expr k_index) const;
  Expr load_scale(Expr outer, Expr k_index) const;
  Expr load_minimum(Expr outer, Expr k_index) const;
  /// Stores a chunk from f32 values.
  void store(Context& context, Expr line, Expr chunk, const Exprs& values) const;
};

/// Moves the K tiles of an operand into shared memory in two steps: `fetch` starts loads into registers, and `stash`
/// stores those. So one tile is on its way while another is multiplied.
/// Past the outer edge a tile repeats elements, and past K it has zeros.
class TileLoader {
 public:
  /// One run of the source as it was loaded. A chunk that is gathered element by element is one piece.
  struct Piece {
    std::vector<Var> words;
    Var exists;
  };
  /// One thread's share of a K tile: the pieces of each of its chunks.
  using Registers = std::vector<std::vector<Piece>>;

  TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer);
  /// For a thread that uses its own share, which is one chunk of each of `lines`. The tile lies along K.
  TileLoader(Context& context, MatrixSource source, TileShape shape, Expr first_outer, const Exprs& lines, Expr chunk);

  Registers make_registers() const;
  /// `first_k` is a multiple of `tile_k`, and less than K: only a tile that K ends in is checked against that end.
  void fetch(const Registers& registers, Expr first_k) const;
  void stash(const Registers& registers, const SharedTile& tile) const;
  /// Gives the index of each chunk that this thread stashes, which it may read and change with no barrier.
  void for_each_own_chunk(const SharedTile& tile, const std::function<void(Expr)>& visit) const;
  /// One of the thread's chunks, as a tile would hold it.
  std::vector<Expr> words(const Registers& registers, size_t share) const;

 private:
  using Runs = std::vector<ChunkReader::Chunk>;

  struct Share {
    Expr line;
    Expr chunk;
    Expr is_needed;
    std::vector<MatrixSource::Line> lines;  // one, or one for each run if those lie along the outer axis
  };

  int choose_run() const;
  int runs_per_chunk() const { return shape_.format.per_chunk() / run_; }
  bool gathers_singly() const { return run_ == 1; }
  MatrixSource::Line line_at(Expr outer, int covered) const;
  Location locate(const Share& share, Expr first_k, int run) const;
  Runs fetched(const std::vector<Piece>& pieces) const;
  std::vector<Expr> assemble(const Runs& runs) const;

  Context& context_;
  MatrixSource source_;
  TileShape shape_;
  int run_ = choose_run();
  std::vector<Share> shares_;
};

}  // namespace pumice::gpu

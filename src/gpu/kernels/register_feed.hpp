// Brings one operand of the register GEMM to a subgroup's registers, straight or through shared memory.
#pragma once

#include <optional>
#include <vector>

#include "gpu/kernels/fragment_layout.hpp"
#include "gpu/kernels/tiles.hpp"

namespace pumice::gpu {

/// A thread's chunk of each of its lines of a unit, as f16 pairs.
using UnitWords = std::vector<std::vector<Expr>>;

class Feed {
 public:
  struct Staging {
    Memory memory;
    int base = 0;
    int stage_length = 0;
    bool interleaves = false;
  };

  /// How a K tile is dealt out to the lanes of a lane group.
  struct Order {
    int steps = 1;
    /// If not 0, a lane's chunks of so many steps lie side by side, and are one load of quantised weights, which are
    /// decoded only as each step needs them. Otherwise it is the lanes' chunks of each step that lie side by side.
    int joined = 0;
  };
  /// Gives a step's words, by unit.
  using Reader = std::function<std::vector<UnitWords>(int step)>;

  /// `lines` are this thread's within the tile, by unit. `chunk` is its first within a K tile, as if no steps joined.
  Feed(Context& context, const MatrixSource& source, const TileShape& shape, Expr first_outer, std::vector<Exprs> lines,
       Expr chunk, Order order, std::optional<Staging> staging);

  bool is_staged() const { return staging_.has_value(); }
  bool has_codes() const { return !codes_.empty(); }

  // These start loads from the K tile at `first_k`. A staged operand, or one of codes, loads only whole K tiles.
  void fetch_k_tile(Expr first_k) const;
  void fetch_step(int step, Expr first_k) const;
  void fetch(size_t unit, int step, Expr first_k) const;

  /// Moves what a staged operand has fetched into shared memory.
  void stash_k_tile(Expr k_tile) const;
  /// By unit.
  std::vector<UnitWords> read(Expr k_tile, int step) const;
  /// The same for a whole K tile. The operand's registers are then free for the next.
  Reader take(Expr k_tile) const;

 private:
  /// One chunk of a lane group's lines, in each of some units.
  struct Share {
    std::vector<Exprs> lines;
    Expr chunk = 0;
  };

  /// The codes of one line for all the steps.
  struct Codes {
    MatrixSource::Line line;
    std::vector<Var> words;  // by load
  };

  Expr chunk_in_source(Expr chunk) const;
  void fetch_codes(Expr first_k) const;
  Share share_of_k_tile(const FragmentLayout& layout) const;
  UnitWords staged(const Staging& staging, size_t unit, Expr k_tile, int step) const;
  UnitWords fetched(size_t unit, int step) const;
  SharedTile tile_of(const Staging& staging, Expr k_tile) const;

  Context& context_;
  Kernel& k_;
  MatrixSource source_;
  TileShape shape_;
  Order order_;
  Share used_;
  Share loaded_;
  std::optional<Staging> staging_;
  std::vector<TileLoader> loaders_;                            // by unit
  std::vector<std::vector<TileLoader::Registers>> registers_;  // by step, and by unit
  std::vector<std::vector<Codes>> codes_;                      // by unit and line, in place of those two
};

}  // namespace pumice::gpu

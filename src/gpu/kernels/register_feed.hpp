// Brings one operand of the register product to a worker's registers, straight or through shared memory.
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

  /// `lines` are this thread's within the tile, by unit. `chunk` is its first within a slab.
  Feed(Context& context, const MatrixSource& source, const TileShape& shape, Expr first_outer, std::vector<Lanes> lines,
       Expr chunk, int steps, std::optional<Staging> staging);

  bool is_staged() const { return staging_.has_value(); }

  // These start loads from the slab at `first_depth`. A staged operand loads only whole slabs.
  void fetch_slab(Expr first_depth) const;
  void fetch_step(int step, Expr first_depth) const;
  void fetch(size_t unit, int step, Expr first_depth) const;

  /// Moves what a staged operand has fetched into shared memory.
  void stash_slab(Expr slab) const;
  /// By unit.
  std::vector<UnitWords> read(Expr slab, int step) const;

 private:
  /// One chunk of a team's lines, in each of some units.
  struct Share {
    std::vector<Lanes> lines;
    Expr chunk = 0;
  };

  Share share_of_slab(const FragmentLayout& layout) const;
  UnitWords staged(const Staging& staging, size_t unit, Expr slab, int step) const;
  UnitWords fetched(size_t unit, int step) const;
  SharedTile tile_of(const Staging& staging, Expr slab) const;

  Kernel& k_;
  TileShape shape_;
  Share used_;
  Share loaded_;
  std::optional<Staging> staging_;
  std::vector<TileLoader> loaders_;                   // by unit
  std::vector<std::vector<TileLoader::Slab>> slabs_;  // by step, and by unit
};

}  // namespace pumice::gpu

// The blocks of keys that a block of queries visits, in the flash attention kernels.
//
//                 keys
//            +---+---+---+---+---+---+
//    queries |   | e |   |   | e |   |      e: an edge block, where some query does not see some key
//            +---+---+---+---+---+---+
//                first           end
//
// Only edge blocks pay for comparing positions. Their hidden keys get a weight of 0, which does not hide a NaN or an
// infinity among the values. So such values are withheld from the matmul, and in the end go to the queries that see
// them.
#pragma once

#include <cmath>

#include "gpu/kernels/attention.hpp"

namespace pumice::gpu {

/// How many queries a workgroup has, and how many keys it takes at a time.
struct BlockSize {
  int queries = 0;
  int keys = 0;
};

/// One workgroup's queries, and its walk over the keys.
class KeyBlocks {
 public:
  KeyBlocks(Context& context, const op::Attention& attention, BlockSize size, Expr batch, Expr first_query);

  Expr batch() const { return batch_; }
  Expr first_query() const { return first_query_; }
  /// The query in a row of the block. Rows past the last query repeat it.
  Expr query(Expr row) const;
  /// How many of the rows have a query of their own.
  Expr rows() const;

  Expr first() const { return first_; }
  Expr end() const { return end_; }
  Expr is_edge(Expr first_key) const;
  /// The next block, or the last one again. A fetch under a branch would keep its registers in use all through the
  /// loop.
  std::optional<Expr> to_fetch_after(Expr first_key) const;

  /// It leaves it to the caller to give minus infinity to the keys outside `counted`, in edge blocks.
  Scorer scorer(Expr row) const;
  KeyRange counted(Expr row) const;

  /// Call it when `loader` has stashed values of the block at `first_key`, and a barrier after the constructor.
  void withhold_values(const TileLoader& loader, const SharedTile& tile, Expr first_key) const;
  /// Takes a row's results from `column` on through the epilogue, a barrier after the last block.
  void finish(PartialAttention all, Expr row, Expr column) const;

 private:
  void restore_values(Exprs& sums, Expr row, Expr column) const;

  Context& context_;
  const op::Attention& attention_;
  BlockSize size_;
  Expr batch_;
  Expr first_query_;
  Expr first_ = 0;
  Expr end_;
  Expr common_first_ = 0;  // of the keys that all the queries see
  Expr common_end_;
  std::optional<Memory> has_withheld_;  // set if keys are skipped
};

/// Feeds tiles that hold a whole head. Each block of keys and values is fetched while the one before it is multiplied.
/// Where they take turns, only the keys or the values are on their way at any time, which saves registers.
class AttentionFeed {
 public:
  struct Tiles {
    SharedTile queries;
    SharedTile keys;
    SharedTile values;
  };

  /// Fills the tile of queries, and starts to fetch the first block.
  AttentionFeed(Context& context, const AttentionSources& sources, const Tiles& tiles, const KeyBlocks& blocks,
                bool takes_turns);

  // These fill a tile with the block at `first_key`, and start the next fetch.
  void advance_keys(Expr first_key) const;
  void advance_values(Expr first_key, bool may_be_edge = true) const;

 private:
  void fetch_keys(Expr first_key) const;

  Context& context_;
  MatrixSource keys_;
  Tiles tiles_;
  const KeyBlocks& blocks_;
  bool takes_turns_;
  TileLoader query_loader_;
  TileLoader first_keys_;
  TileLoader value_loader_;
  TileLoader::Registers query_registers_ = query_loader_.make_registers();
  TileLoader::Registers key_registers_ = first_keys_.make_registers();
  TileLoader::Registers value_registers_ = value_loader_.make_registers();
};

/// Runs `body` in a workgroup for each block of queries. `variant` ends the kernel's name.
plan::Kernel launch_query_blocks(const Job& job, const op::Attention& attention, BlockSize size, int threads,
                                 std::string_view variant, const std::function<void(Context&, const KeyBlocks&)>& body);

/// What a workgroup spends on one block of keys, in cycles.
struct BlockCost {
  double work = 0;      ///< For which it keeps a core busy.
  double latency = 0;   ///< For which it waits, while others can work.
  int resident = 1;     ///< Workgroups that share a core.
  double epilogue = 0;  ///< More latency, once for all the blocks.
};

/// Adds up what a core spends on a whole step.
class AttentionCostModel {
 public:
  struct Cycles {
    double work = 0;
    double latency = 0;

    double in_turn() const { return work + latency; }
    /// For a kernel whose workgroups hide most of each other's waits.
    double overlapped() const { return std::hypot(work, latency); }
  };

  AttentionCostModel(const Job& job, const op::Attention& attention);

  Cycles estimate(BlockSize size, const BlockCost& cost) const;

 private:
  int cores_;
  int64_t batches_;
  int64_t queries_;
  int64_t keys_;
  std::optional<int64_t> window_;  // how many keys a query can see, if others are skipped
};

}  // namespace pumice::gpu

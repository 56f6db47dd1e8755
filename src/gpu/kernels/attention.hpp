// What the attention kernels share. Each walks the keys with a running maximum and sum for each query, so that no more
// scores than one block's ever exist.
#pragma once

#include <optional>
#include <span>

#include "gpu/kernels/point.hpp"
#include "gpu/kernels/tiles.hpp"

namespace pumice::gpu {

/// Where the running maximum starts. It is finite, so that a block of masked keys gives no inf - inf.
inline constexpr double kNoMaximum = -0x1.fffffep127;

/// Some of a query's results over some of the keys, with weights that are relative to `maximum` and sum to `total`.
struct PartialAttention {
  Expr maximum;
  Expr total;
  Lanes values;

  static PartialAttention merge(std::span<const PartialAttention> parts);
  /// The results, once all keys are in.
  Lanes results(Context& context, const op::Attention& attention) const;
};

/// One batch's operands. The values are transposed, as their product sums over the keys.
struct AttentionSources {
  MatrixSource queries;
  MatrixSource keys;
  MatrixSource values;

  static AttentionSources of(Context& context, Expr batch, bool cooperative);
};

/// Feeds a group's tiles. Each block of keys and values is fetched while the one before it is multiplied.
class AttentionFeed {
 public:
  struct Tiles {
    SharedTile queries;
    SharedTile keys;
    SharedTile values;
  };

  /// Fills the tile of queries, and starts to fetch the first block.
  AttentionFeed(Context& context, const AttentionSources& sources, const Tiles& tiles, Expr first_query,
                Expr key_count);

  // These fill a tile with its block, and start to fetch the one at `next_key`.
  void advance_keys(Expr next_key) const;
  void advance_values(Expr next_key) const;

 private:
  Context& context_;
  MatrixSource keys_;
  Tiles tiles_;
  Expr key_count_;
  TileLoader query_loader_;
  TileLoader first_keys_;
  TileLoader value_loader_;
  TileLoader::Slab query_slab_ = query_loader_.make_slab();
  TileLoader::Slab key_slab_ = first_keys_.make_slab();
  TileLoader::Slab value_slab_ = value_loader_.make_slab();
};

/// Turns one query's products with some keys into scores. The bias and the mask are fetched ahead of the products.
class Scorer {
 public:
  Scorer(Context& context, const op::Attention& attention, Expr batch, Expr query);

  /// Adds `count` keys from a multiple of `count`. Those past the last key get any score.
  void fetch(Expr first_key, int count);
  /// The score of the key that was added at place `index`.
  Expr score(size_t index, Expr product) const;

 private:
  /// A key's element, still in the words that were loaded: to look at those would be to wait for them.
  struct Element {
    DType dtype;
    std::vector<Expr> words;
    int position;

    Expr value() const;
  };

  void fetch(const plan::Access& operand, Expr first_key, int count, std::vector<Element>& elements) const;

  Context* context_;
  op::Attention attention_;
  AttentionExtras<plan::Access> operands_;
  Expr batch_;
  Expr query_;
  std::vector<Element> bias_;
  std::vector<Element> mask_;
};

// These give nothing for a step that they do not suit.

/// For one query or a very few, as in decoding.
std::optional<plan::Kernel> generate_thin_attention(const Job& job, const op::Attention& attention);
/// For devices whose fragment layout is known.
std::optional<plan::Kernel> generate_register_attention(const Job& job, const op::Attention& attention);

plan::Kernel generate_tiled_attention(const Job& job, const op::Attention& attention);

}  // namespace pumice::gpu

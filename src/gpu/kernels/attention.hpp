// What the attention kernels share. Each walks the keys with a running maximum and sum for each query (online
// softmax), so that only one block of scores exists at a time.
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
  Exprs values;

  static PartialAttention merge(std::span<const PartialAttention> parts);
  /// The results for a row of the step, once all keys are in. The sink joins the sum here.
  Exprs results(Context& context, const op::Attention& attention, Expr row) const;
};

/// One batch's operands. The values are transposed, as their matmul sums over the keys.
struct AttentionSources {
  MatrixSource queries;
  MatrixSource keys;
  MatrixSource values;

  static AttentionSources of(Context& context, Expr batch);
  static plan::Access transposed_values(const Job& job);
};

/// Whether keys beyond the bounds take no part, so that kernels need not visit them.
bool skips_keys(const Job& job, const op::Attention& attention);

/// `count` keys from `first` on.
struct KeyRange {
  Expr first;
  Expr count;

  /// Those that the window and the length let one query see.
  static KeyRange of(Context& context, const op::Attention& attention, Expr batch, Expr query);
  /// Those that take part in its softmax: the same if keys are skipped, and else all.
  static KeyRange counted(Context& context, const op::Attention& attention, Expr batch, Expr query);

  Expr end() const { return first + count; }
  /// An earlier key wraps to a large number.
  Expr contains(Expr key) const { return key - first < count; }
};

/// Turns one query's products with some keys into scores. The bias and the mask are fetched ahead of the products.
class Scorer {
 public:
  Scorer(Context& context, const op::Attention& attention, Expr batch, Expr query);

  /// Adds `count` keys from a multiple of `count`. Those outside KeyRange::counted get any score.
  void fetch(Expr first_key, int count);
  /// The score of the key that was added at place `index`.
  Expr score(size_t index, Expr product) const;
  /// exp(score - reference), in as few instructions as can be. It is exact enough only for a reference of modest size.
  Expr weight(size_t index, Expr product, Expr reference) const;

 private:
  /// A key's element, still in the words that were loaded, since decoding them now would wait for the load.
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
  std::optional<KeyRange> range_;  // where bounds give the fill to keys that still count
  Exprs keys_;
  std::vector<Element> bias_;
  std::vector<Element> mask_;
};

// These give nothing for a step that they do not suit.

/// For one query or a very few, as in decoding.
std::optional<plan::Kernel> generate_decode_attention(const Job& job, const op::Attention& attention);
/// For devices whose fragment layout is known.
std::optional<plan::Kernel> generate_register_attention(const Job& job, const op::Attention& attention);
/// For other devices with cooperative matrices.
std::optional<plan::Kernel> generate_cooperative_attention(const Job& job, const op::Attention& attention);

plan::Kernel generate_flash_attention(const Job& job, const op::Attention& attention);

}  // namespace pumice::gpu

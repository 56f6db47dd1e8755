// A quantised constant seen as block-quantised rows, one for each output. Back ends pack their weights from these.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "graph/quantized.hpp"
#include "plan/plan.hpp"

namespace pumice::plan {

/// Where the parts of a block-quantised weight start, in bytes. The codes' low bits come first.
struct QuantizedOffsets {
  explicit QuantizedOffsets(const BlockFormat& format);

  int64_t high_bits;
  int64_t scales;
  int64_t zero_points;
  int64_t factors;  ///< Of the superblocks.
  int64_t end;
};

/// One row of unsigned codes along K for each output, cut into blocks that have one scale and zero point.
class QuantizedRows {
 public:
  /// Nothing if the layout, whose axes are [K..., outputs], does not see the constant as such rows.
  static std::optional<QuantizedRows> of(std::shared_ptr<const QuantizedLiteral> source, const Layout& layout,
                                         bool may_round_activations);

  const BlockFormat& block_format() const { return format_; }
  int64_t outputs() const { return std::ssize(outputs_); }
  int64_t blocks_per_row() const { return format_.blocks / outputs(); }
  int64_t codes_per_row() const { return blocks_per_row() * format_.block; }

  /// Gives the row's parts in the types of its format. Codes past K are arbitrary.
  void read(int64_t output, UnpackedRow& row) const;

  void release_pages() const;

 private:
  /// How far an index moves among the source's codes, and among its scales.
  struct Move {
    int64_t code = 0;
    int64_t box = 0;
  };

  // Each says whether the source, with or without a block type, has such rows at these offsets.
  bool find_blocks(std::span<const int64_t> k_offsets, std::span<const int64_t> outputs);
  bool find_boxes(std::span<const int64_t> k_offsets, std::span<const int64_t> outputs);
  void choose_format();
  void read_codes(int64_t output, std::span<uint8_t> row) const;
  int64_t box(int64_t output, int64_t block) const {
    return outputs_[output].box + k_moves_[block * format_.block].box;
  }
  /// Adding this makes the codes unsigned.
  int offset() const { return is_signed_integer(small_type(source_->code).held) ? 1 << (format_.bits - 1) : 0; }

  std::shared_ptr<const QuantizedLiteral> source_;
  std::vector<Move> outputs_;
  std::vector<Move> k_moves_;
  bool is_contiguous_ = false;  // along K
  BlockFormat format_;
};

/// Packs the low `bits` of each code, with the earlier codes in the lower bits of a byte.
void pack_low_bits(std::span<const uint8_t> codes, int bits, std::span<std::byte> packed);

/// Gives the packed weight for a matmul or convolution step, or nothing if the step has no kernel that decodes it. If
/// the weight has an OperandLookup, the rows are those of all its matrices, one matrix after the other, and the packed
/// weight's layout is that of the first. The lookup's stride then becomes the codes of one matrix.
using QuantizedPacker = std::function<std::optional<Access>(const Step&, const Anchor&, const QuantizedRows&)>;

/// Points GEMMs with quantised weights at what `pack` makes. Quantised weights that are still read after that get a
/// literal, like any other constant.
void pack_quantized_weights(Plan& plan, const QuantizedPacker& pack);

}  // namespace pumice::plan

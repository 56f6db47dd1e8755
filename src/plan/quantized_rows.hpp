// A quantised constant seen as block-quantised rows, one for each output. Back ends pack their weights from these.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "graph/quantized.hpp"
#include "plan/plan.hpp"

namespace pumice::plan {

/// Where the parts of a block-quantised weight start, in bytes. The codes come first.
struct QuantizedOffsets {
  explicit QuantizedOffsets(const BlockFormat& format);

  int64_t scales;
  int64_t zero_points;
  int64_t end;
};

/// One row of unsigned codes along K for each output, cut into blocks that have one scale and zero point.
class QuantizedRows {
 public:
  /// Nothing if the layout, whose axes are [K..., outputs], does not see the constant as such rows.
  static std::optional<QuantizedRows> of(std::shared_ptr<const QuantizedLiteral> source, const Layout& layout);

  const BlockFormat& block_format() const { return format_; }
  int64_t outputs() const { return std::ssize(outputs_); }
  int64_t blocks_per_row() const { return format_.blocks / outputs(); }
  int64_t row_bytes() const { return blocks_per_row() * format_.block * format_.bits / 8; }

  /// Packs a row into `row_bytes()`, with the earlier codes in the lower bits. Codes past K are arbitrary.
  void read_codes(int64_t output, std::span<std::byte> row) const;
  Scalar scale(int64_t output, int64_t block) const;
  float zero_point(int64_t output, int64_t block) const;

  void release_pages() const;

 private:
  /// How far an index moves among the source's codes, and among its scales.
  struct Move {
    int64_t code = 0;
    int64_t box = 0;
  };

  void choose_format();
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

/// Gives the packed weight for a matmul or convolution step, or nothing if the step has no kernel that decodes it.
using QuantizedPacker = std::function<std::optional<Access>(const Step&, const Anchor&, const QuantizedRows&)>;

/// Points GEMMs with quantised weights at what `pack` makes. Quantised weights that are still read after that get a
/// literal, like any other constant.
void pack_quantized_weights(Plan& plan, const QuantizedPacker& pack);

}  // namespace pumice::plan

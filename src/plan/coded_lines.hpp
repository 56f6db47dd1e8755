// Quantised weights as products read them, which is what back ends pack them from.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "graph/quantized.hpp"
#include "plan/plan.hpp"

namespace pumice::plan {

/// Where the parts of a coded weight start, in bytes. The codes come first.
struct CodedParts {
  explicit CodedParts(const BlockFormat& coding);

  int64_t scales;
  int64_t zero_points;
  int64_t end;
};

/// One line of unsigned codes along the depth for each output, cut into blocks that have one scale and zero point.
class CodedLines {
 public:
  /// Nothing if the layout, whose axes are [depth..., outputs], does not see the constant as such lines.
  static std::optional<CodedLines> of(std::shared_ptr<const QuantizedLiteral> source, const Layout& layout);

  const BlockFormat& block_format() const { return coding_; }
  int64_t outputs() const { return std::ssize(outputs_); }
  int64_t blocks_per_line() const { return coding_.blocks / outputs(); }
  int64_t line_bytes() const { return blocks_per_line() * coding_.block * coding_.bits / 8; }

  /// Packs a line into `line_bytes()`, with the earlier codes in the lower bits. Codes past the depth are arbitrary.
  void read_codes(int64_t output, std::span<std::byte> line) const;
  Scalar scale(int64_t output, int64_t block) const;
  float zero_point(int64_t output, int64_t block) const;

  void release_pages() const;

 private:
  /// How far an index moves among the source's codes, and among its scales.
  struct Move {
    int64_t code = 0;
    int64_t box = 0;
  };

  void choose_coding();
  int64_t box(int64_t output, int64_t block) const { return outputs_[output].box + depth_[block * coding_.block].box; }
  /// Adding this makes the codes unsigned.
  int offset() const { return is_signed_integer(small_type(source_->code).held) ? 1 << (coding_.bits - 1) : 0; }

  std::shared_ptr<const QuantizedLiteral> source_;
  std::vector<Move> outputs_;
  std::vector<Move> depth_;
  bool is_contiguous_ = false;  // along the depth
  BlockFormat coding_;
};

/// Gives the packed weight for a matmul or convolution step, or nothing if the step has no kernel that decodes it.
using CodedPacker = std::function<std::optional<Access>(const Step&, const Anchor&, const CodedLines&)>;

/// Points products with quantised weights at what `pack` makes. Quantised weights that are still read after that get a
/// literal, like any other constant.
void pack_quantized_weights(Plan& plan, const CodedPacker& pack);

}  // namespace pumice::plan

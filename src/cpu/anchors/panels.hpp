// The right operand of a GEMM, as panels that its kernels can read. weights.hpp says how constants are packed.
#pragma once

#include "cpu/copy.hpp"
#include "cpu/quantized_weights.hpp"
#include "cpu/routine.hpp"

namespace pumice::cpu {

/// A K tile of this many rows of a panel streams from the second-level cache, and leaves space there for the next.
inline constexpr int64_t kTileK = 1024;

class PanelSource {
 public:
  virtual ~PanelSource() = default;

  /// Whether each reading of a panel has to pack it first.
  virtual bool packs() const { return false; }
  /// Called once, with the longest K tile that will be asked for at a time.
  virtual void reserve(int64_t /*k*/, WorkspaceLayout& /*workspace*/) {}
  /// Points the GEMM at a part of B, whose lines run along K, and runs it.
  virtual void multiply(int64_t batch, const Block& part, Bindings bindings, std::byte* workspace,
                        PanelGemm gemm) const = 0;
};

/// `b` is the operand's view with the axes [batch, K, columns]. Of a packed one, only their extents count. The
/// K of bytes, and of bf16 `in_pairs`, is then asked for in words.
std::unique_ptr<PanelSource> make_panels(const plan::Access& operand, View b, bool in_pairs, Specializer& specializer);

/// A packed weight of 16-bit floats or of codes.
class NarrowWeights {
 public:
  static bool is_narrow(const plan::Tensor& tensor) { return tensor.block_format || is_half(tensor.dtype); }

  NarrowWeights(const plan::Access& operand, const View& b, Specializer& specializer);

  const NarrowKernels& kernels() const { return *kernels_; }
  /// Null unless activations are to be rounded.
  const RoundedKernels* rounded_kernels() const { return rounded_kernels_; }
  int centre() const { return codes_ ? codes_->format().centre : 0; }
  /// It is valid while this object is.
  NarrowPanel panel(int64_t batch, Range columns, Bindings bindings) const;
  /// In a panel of `width` columns.
  int64_t words_above(int64_t k, int64_t width) const { return k * bits_ / 32 * width; }

 private:
  size_t binding_;
  int bits_ = 16;
  int64_t lanes_;
  int64_t padded_columns_;
  int64_t padded_k_;
  std::optional<CodePanels> codes_;
  const NarrowKernels* kernels_ = nullptr;
  const RoundedKernels* rounded_kernels_ = nullptr;
};

/// Writes words of four bytes along K, `width` to a row. `part` counts words too. Says whether the panel suits
/// `Simd::multiply_small_bytes`.
bool pack_bytes(const int8_t* origin, const AxisMap& k_axis, const AxisMap& columns, const Block& part, int64_t width,
                int8_t* panel);

}  // namespace pumice::cpu

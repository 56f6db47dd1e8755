// Block-quantised weights: packing them into panels, and describing those to the kernels.
#pragma once

#include <optional>

#include "cpu/weights.hpp"
#include "plan/quantized_rows.hpp"

namespace pumice::cpu {

/// Nothing if no kernel decodes the format.
///
/// Each part that plan::QuantizedOffsets lists holds all the panels in turn, as NarrowPanel says. Rows are padded to
/// whole units, with scales of zero.
std::optional<plan::Tensor> quantized_tensor(const plan::QuantizedRows& rows, const Panels& panels);

/// Finds the panels in such a tensor.
class CodePanels {
 public:
  /// `k` is that of a padded row.
  CodePanels(const plan::BlockFormat& format, int64_t k);

  const CodeFormat& format() const { return codes_; }
  /// It is valid while this object is.
  NarrowPanel panel(const std::byte* tensor, int64_t earlier_columns, int64_t width) const;

  struct Part {
    int64_t start = 0;
    int64_t column_bytes = 0;

    int64_t after(int64_t columns) const { return start + columns * column_bytes; }
  };
  Part low_bits, high_bits, scales, zero_points, factors;

 private:
  CodeFormat codes_;
  std::optional<DType> zero_point_type_;
};

}  // namespace pumice::cpu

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

CodeFormat code_format(const plan::BlockFormat& format);

/// The panel of such a tensor that follows `earlier_codes`. It has no `format` yet.
NarrowPanel code_panel(const std::byte* tensor, const plan::BlockFormat& format, int64_t earlier_codes, int64_t width);

}  // namespace pumice::cpu

// Packing constant weights once, in the order that their kernels read them.
#pragma once

#include "cpu/axis_map.hpp"
#include "cpu/simd/simd.hpp"
#include "plan/plan.hpp"

namespace pumice::cpu {

/// Columns in groups, and the panels that each group is cut into.
struct Panels {
  int64_t groups = 1;
  int64_t columns = 0;  ///< Of each group.
  int64_t panel_width = 0;
  int64_t padding_unit = 1;

  int64_t count() const { return groups * ceil_div(columns, panel_width); }
  int64_t padded_columns() const { return groups * round_up(columns, padding_unit); }

  /// `visit` gets each panel's columns, its width, and the width of all those before it.
  void for_each(const std::function<void(Range, int64_t, int64_t)>& visit) const {
    const Cuts cuts = {columns, panel_width};
    for (int64_t index = 0, before = 0; index < count(); ++index) {
      const Range part = cuts[index % cuts.count()];
      const int64_t width = round_up(part.count, padding_unit);
      visit({index / cuts.count() * columns + part.begin, part.count}, width, before);
      before += width;
    }
  }
  bool operator==(const Panels&) const = default;
};

/// Points each anchor whose second operand is a constant at a packed copy.
///
/// A GEMM's B becomes, for each group or expert, panels of [K, panel width]; the last is narrower, and is padded with
/// zeros to whole vectors.
/// - Bytes come four to a word along K. After all panels, a byte for each says whether its bytes are small.
/// - 16-bit floats and codes are as NarrowPanel says.
/// - For Winograd's method it is as WinogradFilter says.
///
/// A depthwise filter becomes [taps, channels]. Codes are packed even if the target's fast paths say to pack nothing.
void pack_weights(plan::Plan& plan, const Target& target);

}  // namespace pumice::cpu

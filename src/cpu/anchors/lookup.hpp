// The indices by which an anchor chooses among the experts or pages of an operand.
#pragma once

#include <algorithm>

#include "base/check.hpp"
#include "cpu/routine.hpp"

namespace pumice::cpu {

/// A plan::OperandLookup whose sizes are known.
struct Lookup {
  View indices;
  int64_t extent;
  int64_t stride;

  static std::optional<Lookup> of(const plan::Anchor& anchor, size_t operand, Specializer& specializer) {
    const plan::OperandLookup* lookup = anchor.lookup_of(operand);
    if (lookup == nullptr) return std::nullopt;
    Lookup known = {specializer.view(lookup->indices), specializer.value(lookup->extent),
                    specializer.value(lookup->stride)};
    require<InputError>(known.extent > 0 || known.indices.axes[1].extent() == 0, "cannot gather from an empty tensor");
    return known;
  }

  /// For a line of one of the operand's matrices.
  int64_t index(int64_t batch, int64_t line, Bindings bindings) const {
    const int64_t given = indices.at<int32_t>(batch, bindings)[indices.axes[1].offset(line)];
    return std::max<int64_t>(0, std::min(given, extent - 1));
  }
};

}  // namespace pumice::cpu

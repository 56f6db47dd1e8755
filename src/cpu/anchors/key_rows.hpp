// The keys or values of attention, read where they lie: in any float type, and perhaps in pages.
#pragma once

#include "cpu/anchors/lookup.hpp"

namespace pumice::cpu {

class KeyRows {
 public:
  /// At most `most_keys` are asked for at a time.
  KeyRows(const plan::Anchor& anchor, size_t operand, int64_t most_keys, Specializer& specializer,
          WorkspaceLayout& workspace);

  int64_t width() const { return view_.axes[2].extent(); }
  /// The greatest length of runs of batches that all have the same rows.
  int64_t shared_batches() const;

  /// Writes the rows of some keys as floats, one after the other.
  void copy(int64_t batch, Range keys, Bindings bindings, std::byte* workspace, float* to) const;
  /// Asks for rows that will be copied soon. Pages, and the rows of one head, may lie too far apart to be foreseen.
  void prefetch(int64_t batch, Range keys, Bindings bindings) const;

 private:
  /// `visit(part, address)` gets each run of keys whose rows are one stride apart.
  template <typename Visit>
  void for_each_run(int64_t batch, Range keys, Bindings bindings, const Visit& visit) const;

  const Simd& simd_;
  View view_;
  std::optional<Lookup> pages_;
  int64_t element_bytes_;
  Loop widen_ = nullptr;
  Place<uint16_t> halves_;  // for 16-bit floats whose rows are not contiguous
};

/// The greatest length of runs, from index 0 on, in which an axis stays in place.
inline int64_t uniform_run(const AxisMap& axis) { return axis.stride() == 0 ? axis.run() : 1; }

}  // namespace pumice::cpu

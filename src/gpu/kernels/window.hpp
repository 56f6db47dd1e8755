// Where a sliding window reads. Convolution, depthwise convolution and pooling share this.
#pragma once

#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

/// An element's offset, and whether there is one. If not, the offset is meaningless.
struct Location {
  Expr offset;
  Expr exists;

  /// An offset that is always safe to load from.
  Expr safe_offset() const { return select(exists, offset, 0); }
};

/// The window of one output pixel, over an input of [n, spatial..., c].
class WindowAt {
 public:
  /// `pixel` counts over images and positions, as a step's rows do.
  WindowAt(Context& context, const plan::Layout& input, const Window& window, Expr pixel);

  /// Channel 0 under the window's element `tap`, counted row-major. Padding does not exist.
  Location operator[](Expr tap) const { return beside(tap, 0); }
  /// The same, but `distance` pixels further along the input's last spatial axis.
  Location beside(Expr tap, int64_t distance) const;

 private:
  struct Axis {
    Expr start;
    Expr extent;
    Expr stride;
    bool is_padded;
  };

  const Window* window_;
  std::vector<Axis> axes_;  // innermost first
  Expr corner_ = 0;
};

int64_t count_taps(const Window& window);

}  // namespace pumice::gpu

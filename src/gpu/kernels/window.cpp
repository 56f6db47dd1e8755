// Where a sliding window reads.
#include "gpu/kernels/window.hpp"

namespace pumice::gpu {

WindowAt::WindowAt(Context& context, const plan::Layout& input, const Window& window, Expr pixel) : window_(&window) {
  for (size_t i = window.size(); i-- > 0;) {
    const WindowAxis& axis = window[i];
    const Expr positions = context.size(axis.positions(input.extent(i + 1)));
    const Expr start = pixel % positions * axis.stride - context.size(axis.pad_before);
    const Expr stride = context.size(input.stride(i + 1));
    axes_.push_back({start, context.size(input.extent(i + 1)), stride, axis.pad_before != 0 || axis.pad_after != 0});
    corner_ = corner_ + start * stride;
    pixel = pixel / positions;
  }
  corner_ = corner_ + context.size(input.offset) + pixel * context.size(input.stride(0));
}

Location WindowAt::beside(Expr tap, int64_t distance) const {
  Expr shift = 0;  // apart from the corner, as it is the same for all pixels
  Expr exists = true;
  auto shape = window_->rbegin();
  for (const auto& [start, extent, stride, is_padded] : axes_) {
    const Expr step =
        (shape + 1 == window_->rend() && shape->size > 1 ? tap : tap % shape->size) * shape->dilation + distance;
    shift = shift + step * stride;
    if (is_padded || distance > 0)
      exists = exists & (start + step < extent);  // a negative position wraps to a large one
    tap = tap / (shape++)->size;
    distance = 0;
  }
  return {corner_ + shift, exists};
}

int64_t count_taps(const Window& window) {
  int64_t taps = 1;
  for (const WindowAxis& axis : window) taps *= axis.size;
  return taps;
}

}  // namespace pumice::gpu

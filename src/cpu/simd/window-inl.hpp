// Depthwise convolution and pooling, with channels in the lanes. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

/// `count` channels from `channel` on, at `Positions` positions, which share each load of the weights.
template <WindowRun::Kind Kind, int Positions>
HWY_INLINE void slide_lanes(const WindowRun& run, int64_t first, int64_t channel, int64_t count) {
  using enum WindowRun::Kind;
  Vector totals[Positions];
#pragma GCC unroll 8
  for (int position = 0; position < Positions; ++position) totals[position] = splat(Kind == kMax ? -kInfinity : 0);
  const int64_t start = first * run.position_stride + channel;
  for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
    const float* input = run.input + (start + tap->input);
    const Vector weights = Kind == kDepthwise ? load(run.weights + tap->weights + channel, count) : splat(1);
#pragma GCC unroll 8
    for (int position = 0; position < Positions; ++position) {
      const Vector x = load(input + position * run.position_stride, count);
      Vector& total = totals[position];
      total = Kind == kDepthwise ? hn::MulAdd(x, weights, total) : Kind == kSum ? hn::Add(total, x) : maximum(total, x);
    }
  }
#pragma GCC unroll 8
  for (int position = 0; position < Positions; ++position)
    write(totals[position], run.out, first + position, channel, count);
}

template <WindowRun::Kind Kind, int Positions>
HWY_INLINE void slide_positions(const WindowRun& run, int64_t& first) {
  for (; first + Positions <= run.positions; first += Positions) {
    int64_t channel = 0;
    for (; channel + kLanes <= run.channels; channel += kLanes)
      slide_lanes<Kind, Positions>(run, first, channel, kLanes);
    if (channel < run.channels) slide_lanes<Kind, Positions>(run, first, channel, run.channels - channel);
  }
}

template <WindowRun::Kind Kind>
void slide(const WindowRun& arguments) {
  const WindowRun run = arguments;
  int64_t first = 0;
  slide_positions<Kind, 4>(run, first);
  slide_positions<Kind, 1>(run, first);
}

inline void slide_window(const WindowRun& run) {
  using enum WindowRun::Kind;
  (run.kind == kDepthwise ? slide<kDepthwise> : run.kind == kSum ? slide<kSum> : slide<kMax>)(run);
}

}  // namespace pumice::cpu::HWY_NAMESPACE

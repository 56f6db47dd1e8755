// Depthwise convolution and pooling, with channels in the lanes. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

/// `Vectors` of channels from `channel` on, at `Positions` positions, which share each load of the weights. A vector
/// has `count` lanes.
template <WindowRun::Kind Kind, int Positions, int Vectors>
HWY_INLINE void slide_tile(const WindowRun& run, int64_t first, int64_t channel, int64_t count = kLanes) {
  using enum WindowRun::Kind;
  Tile<Positions, Vectors> tile;
#pragma GCC unroll 16
  for (Vector& total : tile.sums) total = splat(Kind == kMax ? -kInfinity : 0);
  const int64_t start = first * run.position_stride + channel;
  for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
    const float* input = run.input + (start + tap->input);
    Vector weights[Vectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector)
      weights[vector] =
          Kind == kDepthwise ? load(run.weights + tap->weights + channel + vector * kLanes, count) : splat(1);
#pragma GCC unroll 16
    for (int index = 0; index < Positions * Vectors; ++index) {
      const Vector x = load(input + tile.offset(index, run.position_stride), count);
      Vector& total = tile.sums[index];
      if constexpr (Kind == kDepthwise) total = hn::MulAdd(x, weights[index % Vectors], total);
      if constexpr (Kind == kSum) total = hn::Add(total, x);
      if constexpr (Kind == kMax) total = maximum(total, x);
    }
  }
  if (count == kLanes) {
    const Output out = run.out.at(first, channel);
    tile.finish(out.finish);
    tile.write(out.data, out.stride);
    return;
  }
#pragma GCC unroll 4
  for (int position = 0; position < Positions; ++position)
    write(tile.sums[position], run.out, first + position, channel, count);
}

template <WindowRun::Kind Kind, int Positions>
HWY_INLINE void slide_positions(const WindowRun& run, int64_t& first) {
  // Enough sums at once to hide the latency of each.
  constexpr int kVectors = Positions == 1 ? 4 : 2;
  for (; first + Positions <= run.positions; first += Positions) {
    int64_t channel = 0;
    for (; channel + kVectors * kLanes <= run.channels; channel += kVectors * kLanes)
      slide_tile<Kind, Positions, kVectors>(run, first, channel);
    for (; channel + kLanes <= run.channels; channel += kLanes) slide_tile<Kind, Positions, 1>(run, first, channel);
    if (channel < run.channels) slide_tile<Kind, Positions, 1>(run, first, channel, run.channels - channel);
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

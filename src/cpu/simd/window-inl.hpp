// Depthwise convolution and pooling, with channels in the lanes. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

HWY_INLINE Vector load_strided(const float* from, int64_t stride, int64_t count) {
  if (stride == 1) return load(from, count);
  HWY_ALIGN float lanes[kLanes] = {};
  for (int64_t lane = 0; lane < count; ++lane) lanes[lane] = from[lane * stride];
  return load(lanes);
}

/// `count` channels from `channel` on, at `Positions` positions, which share each load of the weights.
template <WindowRun::Kind Kind, int Positions>
HWY_INLINE void slide_lanes(const WindowRun& run, int64_t first, int64_t channel, int64_t count, int64_t stride) {
  using enum WindowRun::Kind;
  Vector totals[Positions];
#pragma GCC unroll 8
  for (int position = 0; position < Positions; ++position) totals[position] = splat(Kind == kMax ? -kInfinity : 0);
  const int64_t start = first * run.position_stride + channel * stride;
  for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
    const float* input = run.input + (start + tap->input);
    const Vector weights = Kind == kDepthwise ? load(run.weights + tap->weights + channel, count) : splat(1);
#pragma GCC unroll 8
    for (int position = 0; position < Positions; ++position) {
      const Vector x = load_strided(input + position * run.position_stride, stride, count);
      Vector& total = totals[position];
      total = Kind == kDepthwise ? hn::MulAdd(x, weights, total) : Kind == kSum ? hn::Add(total, x) : maximum(total, x);
    }
  }
#pragma GCC unroll 8
  for (int position = 0; position < Positions; ++position)
    write(totals[position], run.out, first + position, channel, count);
}

template <WindowRun::Kind Kind, int Positions>
HWY_INLINE void slide_whole_vectors(const WindowRun& run, int64_t& first, int64_t channels) {
  for (; first + Positions <= run.positions; first += Positions) {
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      slide_lanes<Kind, Positions>(run, first, channel, kLanes, 1);
    }
  }
}

template <WindowRun::Kind Kind>
void slide(const WindowRun& arguments) {
  const WindowRun run = arguments;
  const int64_t whole = run.channel_stride == 1 ? run.channels / kLanes * kLanes : 0;
  int64_t first = 0;
  slide_whole_vectors<Kind, 4>(run, first, whole);
  slide_whole_vectors<Kind, 1>(run, first, whole);
  for (int64_t channel = whole; channel < run.channels; channel += kLanes) {
    for (int64_t position = 0; position < run.positions; ++position) {
      slide_lanes<Kind, 1>(run, position, channel, std::min(kLanes, run.channels - channel), run.channel_stride);
    }
  }
}

inline void slide_window(const WindowRun& run) {
  using enum WindowRun::Kind;
  (run.kind == kDepthwise ? slide<kDepthwise> : run.kind == kSum ? slide<kSum> : slide<kMax>)(run);
}

}  // namespace pumice::cpu::HWY_NAMESPACE

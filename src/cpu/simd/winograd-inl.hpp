// The three transforms of Winograd's F(4,3), with channels in the lanes. Part of simd.cpp.
//
// Along each axis the points are 0, +a, -a, +b, -b and infinity. With a and b either side of 1 the transforms amplify
// rounding errors less than with the usual 1 and 2, and these have so few bits that their powers are exact.

namespace pumice::cpu::HWY_NAMESPACE {

constexpr float kA = 0.625f;
constexpr float kB = 1.5f;

/// x + factor * y
HWY_INLINE Vector plus(Vector x, float factor, Vector y) { return hn::MulAdd(splat(factor), y, x); }
HWY_INLINE Vector times(float factor, Vector x) { return hn::Mul(splat(factor), x); }

template <size_t Count>
using Vectors = std::array<Vector, Count>;

/// The filter as a polynomial at each point p, over the product of p's distances from the other finite points.
HWY_INLINE Vectors<6> filter_points(const Vectors<3>& g) {
  constexpr float kScaleA = 1 / (2 * kA * kA * (kA * kA - kB * kB)), kScaleB = 1 / (2 * kB * kB * (kB * kB - kA * kA));
  const Vector even_a = plus(g[0], kA * kA, g[2]), even_b = plus(g[0], kB * kB, g[2]);
  return {times(1 / (kA * kA * kB * kB), g[0]),    times(kScaleA, plus(even_a, kA, g[1])),
          times(kScaleA, plus(even_a, -kA, g[1])), times(kScaleB, plus(even_b, kB, g[1])),
          times(kScaleB, plus(even_b, -kB, g[1])), g[2]};
}

/// The pixels, weighted by the coefficients of the polynomial whose roots are the other finite points.
HWY_INLINE Vectors<6> input_points(const Vectors<6>& d) {
  constexpr float kSum = kA * kA + kB * kB, kProduct = kA * kA * kB * kB;
  const Vector even_a = plus(d[4], -kB * kB, d[2]), odd_a = plus(d[3], -kB * kB, d[1]);
  const Vector even_b = plus(d[4], -kA * kA, d[2]), odd_b = plus(d[3], -kA * kA, d[1]);
  return {plus(plus(d[4], -kSum, d[2]), kProduct, d[0]),
          plus(even_a, kA, odd_a),
          plus(even_a, -kA, odd_a),
          plus(even_b, kB, odd_b),
          plus(even_b, -kB, odd_b),
          plus(plus(d[5], -kSum, d[3]), kProduct, d[1])};
}

/// Result i is the sum of the products, each weighted by its point to the power i.
HWY_INLINE Vectors<4> results_of(const Vectors<6>& m) {
  const Vector even_a = hn::Add(m[1], m[2]), odd_a = hn::Sub(m[1], m[2]);
  const Vector even_b = hn::Add(m[3], m[4]), odd_b = hn::Sub(m[3], m[4]);
  return {hn::Add(hn::Add(m[0], even_a), even_b), plus(times(kA, odd_a), kB, odd_b),
          plus(times(kA * kA, even_a), kB * kB, even_b), plus(plus(m[5], kA * kA * kA, odd_a), kB * kB * kB, odd_b)};
}

template <size_t Count>
HWY_INLINE Vectors<Count> load_each(const float* from, int64_t stride) {
  Vectors<Count> vectors;
#pragma GCC unroll 6
  for (size_t index = 0; index < Count; ++index) vectors[index] = load(from + index * stride);
  return vectors;
}

template <size_t Count>
HWY_INLINE void store_each(const Vectors<Count>& vectors, float* to, int64_t stride) {
#pragma GCC unroll 6
  for (size_t index = 0; index < Count; ++index) store(vectors[index], to + index * stride);
}

// Each transform works down the columns of a square into `halfway`, and then along the rows.
constexpr int64_t kHalfwayRow = kWinogradSide * kLanes;

inline void winograd_filter(int64_t count, const float* filter, float* points, int64_t point_stride) {
  HWY_ALIGN float halfway[kWinogradSide * kHalfwayRow];
  for (int64_t index = 0; index < count; index += kLanes) {
    for (int64_t x = 0; x < 3; ++x) {
      store_each(filter_points(load_each<3>(filter + x * count + index, 3 * count)), halfway + x * kLanes, kHalfwayRow);
    }
    for (int64_t y = 0; y < kWinogradSide; ++y) {
      store_each(filter_points(load_each<3>(halfway + y * kHalfwayRow, kLanes)),
                 points + y * kWinogradSide * point_stride + index, point_stride);
    }
  }
}

inline void winograd_energies(int64_t channels, const float* const* pixels, const float* gains, float* energies) {
  for (int64_t y = 0; y < kWinogradSide; ++y, pixels += kWinogradSide, energies += kWinogradSide) {
    Vectors<kWinogradSide> sums;
    sums.fill(splat(0));
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const Vector gain = load(gains + channel);
#pragma GCC unroll 6
      for (int64_t x = 0; x < kWinogradSide; ++x) {
        const Vector value = hn::Mul(load(pixels[x] + channel), gain);
        sums[x] = hn::MulAdd(value, value, sums[x]);
      }
    }
#pragma GCC unroll 6
    for (int64_t x = 0; x < kWinogradSide; ++x) energies[x] = hn::ReduceSum(kFloats, sums[x]);
  }
}

inline void winograd_input(int64_t channels, const float* const* pixels, float* points, int64_t point_stride) {
  HWY_ALIGN float halfway[kWinogradSide * kHalfwayRow];
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    for (int64_t x = 0; x < kWinogradSide; ++x) {
      Vectors<kWinogradSide> column;
#pragma GCC unroll 6
      for (int64_t y = 0; y < kWinogradSide; ++y) column[y] = load(pixels[y * kWinogradSide + x] + channel);
      store_each(input_points(column), halfway + x * kLanes, kHalfwayRow);
    }
    for (int64_t y = 0; y < kWinogradSide; ++y) {
      store_each(input_points(load_each<kWinogradSide>(halfway + y * kHalfwayRow, kLanes)),
                 points + y * kWinogradSide * point_stride + channel, point_stride);
    }
  }
}

inline void winograd_output(const WinogradResults& arguments) {
  const WinogradResults results = arguments;
  HWY_ALIGN float halfway[kWinogradResults * kHalfwayRow];
  const float* products = results.products;
  for (int64_t left = 0; left < results.width; left += kWinogradResults, products += kPanelWidth) {
    for (int64_t channel = 0; channel < results.channels; channel += kLanes) {
      for (int64_t x = 0; x < kWinogradSide; ++x) {
        const auto column = load_each<kWinogradSide>(products + x * results.point_stride + channel,
                                                     kWinogradSide * results.point_stride);
        store_each(results_of(column), halfway + x * kLanes, kHalfwayRow);
      }
      for (int64_t y = 0; y < results.height; ++y) {
        const Vectors<kWinogradResults> row = results_of(load_each<kWinogradSide>(halfway + y * kHalfwayRow, kLanes));
#pragma GCC unroll 4
        for (int64_t x = 0; x < kWinogradResults; ++x) {
          if (left + x < results.width) write(row[x], results.lines[y], left + x, channel);
        }
      }
    }
  }
}

}  // namespace pumice::cpu::HWY_NAMESPACE

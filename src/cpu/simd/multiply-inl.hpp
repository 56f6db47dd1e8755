// The matrix product's inner kernel. A is broadcast from where it lies, and B streams in from a panel. Part of
// simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

/// Walks through the memory that is wanted next, by `step` bytes for each row of B.
struct Prefetcher {
  uintptr_t address = 0;
  uintptr_t step = 0;

  HWY_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }
};

/// Works out rows [first, first + Rows) of the product, and writes whole vectors to `output`, which starts at `first`.
template <int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(const PanelProduct& product, int64_t first, const Output& output,
                                Prefetcher& upcoming) {
  Vector sums[Rows][Vectors];
  const float* a[Rows];
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
    a[row] = product.a + product.row_offsets[first + row];
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) sums[row][vector] = hn::Zero(kFloats);
  }

  Prefetcher prefetcher = upcoming;
  const float* b = product.b;
  for (int64_t segment = 0; segment < product.segments; ++segment) {
    int64_t index = segment * product.segment_stride;
    for (int64_t left = product.depth; left > 0; --left, index += product.depth_stride, b += product.b_stride) {
      prefetcher.advance();
      Vector weights[Vectors];
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) weights[vector] = load(b + vector * kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < Rows; ++row) {
        const Vector factor = splat(a[row][index]);
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          sums[row][vector] = hn::MulAdd(factor, weights[vector], sums[row][vector]);
        }
      }
    }
  }
  upcoming.address = prefetcher.address;

  const Output out = output;
  const float* partial = product.partial;
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      Vector sum = sums[row][vector];
      if (partial != nullptr) sum = hn::Add(sum, load(partial + (first + row) * kPanelWidth + vector * kLanes));
      write(sum, out, row, vector * kLanes);
    }
  }
}

using TileKernel = void (*)(const PanelProduct&, int64_t, const Output&, Prefetcher&);

template <int Vectors>
constexpr std::array<TileKernel, kTileRows> kKernelsByRows = {multiply_tile<1, Vectors>, multiply_tile<2, Vectors>,
                                                              multiply_tile<3, Vectors>, multiply_tile<4, Vectors>,
                                                              multiply_tile<5, Vectors>, multiply_tile<6, Vectors>};

constexpr std::array kTileKernels = {kKernelsByRows<1>, kKernelsByRows<2>, kKernelsByRows<std::min(3, kPanelVectors)>,
                                     kKernelsByRows<kPanelVectors>};

inline void multiply(const PanelProduct& product) {
  const auto& kernels = kTileKernels[(product.columns - 1) / kLanes];
  const int64_t steps = (product.rows + kTileRows - 1) / kTileRows * product.segments * product.depth;
  Prefetcher upcoming = {.address = reinterpret_cast<uintptr_t>(product.b)};
  if (product.upcoming_bytes > 0 && steps > 0) {
    // A step of more than a cache line would leave gaps.
    upcoming = {.address = reinterpret_cast<uintptr_t>(product.upcoming),
                .step = std::min<uintptr_t>((product.upcoming_bytes + steps - 1) / steps, 64)};
  }
  for (int64_t first = 0; first < product.rows;) {
    // A tile of one or two rows would wait on loads, so the last two share their rows evenly.
    const int64_t left = product.rows - first;
    const int64_t rows = left <= kTileRows ? left : std::min(kTileRows, (left + 1) / 2);
    if (product.columns % kLanes == 0) {
      kernels[rows - 1](product, first, product.out.at(first, 0), upcoming);
    } else {
      HWY_ALIGN float sums[kTileRows * kPanelWidth];
      kernels[rows - 1](product, first, {.data = sums, .stride = kPanelWidth}, upcoming);
      finish_rows(rows, product.columns, sums, kPanelWidth, product.out.at(first, 0));
    }
    first += rows;
  }
}

}  // namespace pumice::cpu::HWY_NAMESPACE

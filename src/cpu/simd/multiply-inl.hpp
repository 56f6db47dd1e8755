// The GEMM's micro-kernel. A is broadcast from where it lies, and B streams in from a panel. Part of
// simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

/// Walks through the memory that is wanted next, by `step` bytes for each row of B.
struct Prefetcher {
  uintptr_t address = 0;
  uintptr_t step = 0;

  /// Spreads what is upcoming over the steps of a GEMM whose tiles have `rows`.
  static HWY_INLINE Prefetcher over(const PanelGemm& gemm, int64_t rows) {
    const int64_t steps = (gemm.rows + rows - 1) / rows * gemm.segments * gemm.k;
    if (gemm.upcoming_bytes <= 0 || steps == 0) return {.address = reinterpret_cast<uintptr_t>(gemm.b)};
    // A step of more than a cache line would leave gaps.
    return {.address = reinterpret_cast<uintptr_t>(gemm.upcoming),
            .step = std::min<uintptr_t>((gemm.upcoming_bytes + steps - 1) / steps, 64)};
  }

  HWY_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }
};

/// The arithmetic of a GEMM. words-inl.hpp has that of bytes and of bf16.
struct Floats {
  static constexpr bool kIsInteger = false;
  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) { return hn::MulAdd(a, b, sum); }
};

/// Sums that stay in registers, for which every loop over them is unrolled.
template <int Rows, int Vectors>
struct Tile {
  Vector sums[Rows * Vectors];

  static HWY_INLINE int64_t offset(int index, int64_t stride) {
    return index / Vectors * stride + index % Vectors * kLanes;
  }

  HWY_INLINE void clear() {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = hn::Zero(kFloats);
  }

  /// Adds a column of A times a row of B.
  template <typename Arithmetic>
  HWY_INLINE void add_product(const float* a, const std::array<int64_t, Rows>& row_offsets, const float* b) {
    Vector weights[Vectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) weights[vector] = load(b + vector * kLanes);
#pragma GCC unroll 24
    for (int index = 0; index < Rows * Vectors; ++index) {
      sums[index] =
          Arithmetic::multiply_add(splat(a[row_offsets[index / Vectors]]), weights[index % Vectors], sums[index]);
    }
  }

  HWY_INLINE void read(const float* from, int64_t stride) {
#pragma GCC unroll 24
    for (int index = 0; index < Rows * Vectors; ++index) sums[index] = load(from + offset(index, stride));
  }

  HWY_INLINE void add(const float* terms, int64_t stride) {
    if (terms == nullptr) return;
#pragma GCC unroll 24
    for (int index = 0; index < Rows * Vectors; ++index)
      sums[index] = hn::Add(sums[index], load(terms + offset(index, stride)));
  }

  HWY_INLINE void scale(const float* factors) {
    if (factors == nullptr) return;
#pragma GCC unroll 24
    for (int index = 0; index < Rows * Vectors; ++index)
      sums[index] = hn::Mul(sums[index], load(factors + offset(index, 0)));
  }

  template <auto Limit>
  HWY_INLINE void limit(float bound) {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = Limit(sum, splat(bound));
  }

  HWY_INLINE void finish(const Finish& finish) {
    scale(finish.factor);
    add(finish.bias, 0);
    add(finish.addend, finish.addend_stride);
    if (finish.low != -kInfinity) limit<at_least>(finish.low);
    if (finish.high != kInfinity) limit<at_most>(finish.high);
  }

  HWY_INLINE void write(float* data, int64_t stride) const {
#pragma GCC unroll 24
    for (int index = 0; index < Rows * Vectors; ++index) store(sums[index], data + offset(index, stride));
  }
};

/// Works out rows [first, first + Rows) of the GEMM, and writes whole vectors to `out`, which starts at `first`.
template <int Rows, int Vectors, typename Arithmetic = Floats>
HWY_NOINLINE void multiply_tile(const PanelGemm& gemm, int64_t first, const Output& out, Prefetcher& upcoming) {
  Tile<Rows, Vectors> tile;
  tile.clear();
  if (Arithmetic::kIsInteger && gemm.partial != nullptr) tile.read(gemm.partial + first * kPanelWidth, kPanelWidth);
  // Counting from the first row leaves one more register, and the inner loop needs them all.
  std::array<int64_t, Rows> row_offsets;
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) row_offsets[row] = gemm.row_offsets[first + row] - gemm.row_offsets[first];

  Prefetcher prefetcher = upcoming;
  const float* b = gemm.b;
  const int64_t a_step = gemm.k_stride, b_step = gemm.b_stride;
  for (int64_t segment = 0; segment < gemm.segments; ++segment) {
    const float* a = gemm.a + gemm.row_offsets[first] + segment * gemm.segment_stride;
    int64_t left = gemm.k;
    if constexpr (Rows == 1 && std::is_same_v<Arithmetic, Floats>) {
      // The few sums of one row would each wait for their last multiply-add, so they come in several chains.
      constexpr int kChains = 4;
      Tile<1, Vectors> chains[kChains];
#pragma GCC unroll 4
      for (auto& chain : chains) chain.clear();
      for (; left >= kChains; left -= kChains) {
#pragma GCC unroll 4
        for (auto& chain : chains) {
          prefetcher.advance();
          chain.template add_product<Arithmetic>(a, row_offsets, b);
          a += a_step;
          b += b_step;
        }
      }
#pragma GCC unroll 16
      for (int index = 0; index < kChains * Vectors; ++index)
        tile.sums[index % Vectors] = hn::Add(tile.sums[index % Vectors], chains[index / Vectors].sums[index % Vectors]);
    }
    for (; left > 0; --left, a += a_step, b += b_step) {
      prefetcher.advance();
      tile.template add_product<Arithmetic>(a, row_offsets, b);
    }
  }
  upcoming.address = prefetcher.address;

  if constexpr (!Arithmetic::kIsInteger) {
    if (gemm.partial != nullptr) tile.add(gemm.partial + first * kPanelWidth, kPanelWidth);
    tile.finish(out.finish);
  }
  tile.write(out.data, out.stride);
}

using TileKernel = void (*)(const PanelGemm&, int64_t, const Output&, Prefetcher&);

template <int Vectors>
constexpr std::array<TileKernel, kTileRows> kKernelsByRows = {multiply_tile<1, Vectors>, multiply_tile<2, Vectors>,
                                                              multiply_tile<3, Vectors>, multiply_tile<4, Vectors>,
                                                              multiply_tile<5, Vectors>, multiply_tile<6, Vectors>};

constexpr std::array kTileKernels = {kKernelsByRows<1>, kKernelsByRows<2>, kKernelsByRows<std::min(3, kPanelVectors)>,
                                     kKernelsByRows<kPanelVectors>};

/// A tile's rows lie far apart in a tensor, so the processor does not foresee them.
HWY_INLINE void prefetch_rows(const float* first, int64_t stride, int64_t rows, int64_t columns) {
  constexpr int64_t kLine = 16;
  for (int64_t row = 0; first != nullptr && row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLine) __builtin_prefetch(first + row * stride + column, 0, 2);
  }
}

inline void multiply(const PanelGemm& gemm) {
  const auto& kernels = kTileKernels[(gemm.columns - 1) / kLanes];
  Prefetcher upcoming = Prefetcher::over(gemm, kTileRows);
  for (int64_t first = 0; first < gemm.rows;) {
    // A tile of one or two rows would wait on loads, so the last two share their rows evenly.
    const int64_t left = gemm.rows - first;
    const int64_t rows = left <= kTileRows ? left : std::min(kTileRows, (left + 1) / 2);
    const Output out = gemm.out.at(first, 0);
    prefetch_rows(out.home, out.home_stride, rows, gemm.columns);
    prefetch_rows(out.finish.addend, out.finish.addend_stride, rows, gemm.columns);
    if (gemm.columns % kLanes == 0) {
      kernels[rows - 1](gemm, first, out, upcoming);
    } else {
      HWY_ALIGN float sums[kTileRows * kPanelWidth];
      kernels[rows - 1](gemm, first, {.data = sums, .stride = kPanelWidth}, upcoming);
      finish_rows(rows, gemm.columns, sums, kPanelWidth, out);
    }
    first += rows;
  }
}

}  // namespace pumice::cpu::HWY_NAMESPACE

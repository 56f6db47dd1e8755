// GEMMs of operands that hold several numbers along K in each 32-bit word: four bytes, or two bf16. They
// run in the tiles of the f32 GEMM, whose floats then only carry the bits. Part of simd.cpp.
//
// The newest instructions are written in assembly, which spares compiling all of simd.cpp for two more targets.

namespace pumice::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<uint8_t> kUnsignedBytes;
constexpr hn::ScalableTag<int8_t> kSignedBytes;
constexpr hn::ScalableTag<int16_t> kShorts;

struct AnyBytes {
  static constexpr bool kIsInteger = true;
  static constexpr int kRows = 4;  // Widening the bytes takes the other registers.

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    return hn::BitCast(kFloats, hn::SumOfMulQuadAccumulate(kInts, hn::BitCast(kUnsignedBytes, a),
                                                           hn::BitCast(kSignedBytes, b), hn::BitCast(kInts, sum)));
  }
};

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
struct SmallBytes {
  static constexpr bool kIsInteger = true;
  static constexpr int kRows = kTileRows;

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    const auto pairs =
        hn::SatWidenMulPairwiseAdd(kShorts, hn::BitCast(kUnsignedBytes, a), hn::BitCast(kSignedBytes, b));
    auto total = hn::Add(hn::BitCast(kInts, sum), hn::WidenMulPairwiseAdd(kInts, pairs, hn::Set(kShorts, 1)));
    asm("" : "+v"(total.raw));  // or the compiler starts all multiplies at once, and runs out of registers
    return hn::BitCast(kFloats, total);
  }
};

struct VnniBytes {
  static constexpr bool kIsInteger = true;
  static constexpr int kRows = kTileRows;

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#endif
    return sum;
  }
};
#else
using SmallBytes = AnyBytes;
#endif

#if HWY_TARGET == HWY_AVX3
struct Bf16Pairs {
  static constexpr bool kIsInteger = false;
  static constexpr int kRows = kTileRows;

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};

inline void round_to_bf16_pairs(const float* numbers, int64_t count, float* pairs) {
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t some = std::min(kLanes, count - first);
    VectorOf<uint16_t> rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded.raw) : "v"(load(numbers + first, some).raw));
    store(rounded, reinterpret_cast<uint16_t*>(pairs) + first, some);
  }
}
#endif

/// Takes `Vectors` of the columns from `column` on. There are kernels for fewer shapes than in f32, to save build time.
template <typename Arithmetic, int Vectors>
HWY_INLINE void multiply_word_columns(PanelGemm gemm, int64_t column, Prefetcher& upcoming) {
  const int64_t columns = std::min(Vectors * kLanes, gemm.columns - column);
  gemm.b += column;
  if (gemm.partial != nullptr) gemm.partial += column;
  for (int64_t first = 0; first < gemm.rows;) {
    const int64_t left = gemm.rows - first;
    const int64_t rows = left >= Arithmetic::kRows ? Arithmetic::kRows : std::min<int64_t>(left, 2);
    const TileKernel kernel = rows == 1   ? multiply_tile<1, Vectors, Arithmetic>
                              : rows == 2 ? multiply_tile<2, Vectors, Arithmetic>
                                          : multiply_tile<Arithmetic::kRows, Vectors, Arithmetic>;
    const Output out = gemm.out.at(first, column);
    if (columns == Vectors * kLanes) {
      kernel(gemm, first, out, upcoming);
    } else {
      HWY_ALIGN float sums[kTileRows * kPanelWidth];
      kernel(gemm, first, {.data = sums, .stride = kPanelWidth}, upcoming);
      if constexpr (Arithmetic::kIsInteger) {
        copy(rows, columns, sums, kPanelWidth, out.data, out.stride);
      } else {
        finish_rows(rows, columns, sums, kPanelWidth, out);
      }
    }
    first += rows;
  }
}

template <typename Arithmetic>
void multiply_words(const PanelGemm& gemm) {
  Prefetcher upcoming = Prefetcher::over(gemm, Arithmetic::kRows);
  if (gemm.columns > kPanelWidth - kLanes) {
    multiply_word_columns<Arithmetic, kPanelVectors>(gemm, 0, upcoming);
    return;
  }
  for (int64_t column = 0; column < gemm.columns; column += kLanes)
    multiply_word_columns<Arithmetic, 1>(gemm, column, upcoming);
}

}  // namespace pumice::cpu::HWY_NAMESPACE

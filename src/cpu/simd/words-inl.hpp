// GEMMs of operands that hold several numbers along K in each 32-bit word: four bytes, or two bf16. They
// run in the tiles of the f32 GEMM, whose floats then only carry the bits. Part of simd.cpp.
//
// The newest instructions are written in assembly, which spares compiling all of simd.cpp for more targets.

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

#if HWY_ARCH_ARM_A64
// The assembler refuses instructions that the build's own architecture lacks, until it is told of them.
#ifdef __ARM_FEATURE_DOTPROD
#define PUMICE_ALLOW_DOTS ".arch_extension i8mm\n"
#else
#define PUMICE_ALLOW_DOTS ".arch armv8.2-a+dotprod+i8mm\n"
#endif

/// Arm's first dot product takes bytes of one sign, so this one multiplies by A less 128.
struct CentredBytes {
  static constexpr bool kIsInteger = true;
  static constexpr int kRows = kTileRows;

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    const auto centred = hn::Xor(hn::BitCast(kUnsignedBytes, a), hn::Set(kUnsignedBytes, 128));
    asm(PUMICE_ALLOW_DOTS "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(centred.raw), "w"(b.raw));
    return sum;
  }
};

struct I8mmBytes {
  static constexpr bool kIsInteger = true;
  static constexpr int kRows = kTileRows;

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    asm(PUMICE_ALLOW_DOTS "usdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
    return sum;
  }
};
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

#if HWY_ARCH_ARM_A64
/// Centring A puts each sum off by what a row of zeros would give, so such a row is multiplied too, and subtracted.
inline void multiply_centred_bytes(const PanelGemm& gemm) {
  constexpr float kZeroBytes = 0;
  constexpr int64_t kOnlyRow = 0;
  HWY_ALIGN float errors[kPanelWidth];
  multiply_words<CentredBytes>({.rows = 1,
                                .columns = round_up(gemm.columns, kLanes),
                                .k = gemm.segments * gemm.k,
                                .a = &kZeroBytes,
                                .row_offsets = &kOnlyRow,
                                .k_stride = 0,
                                .b = gemm.b,
                                .b_stride = gemm.b_stride,
                                .out = {.data = errors}});
  multiply_words<CentredBytes>(gemm);
  for (int64_t column = 0; column < gemm.columns; column += kLanes) {
    const int64_t count = std::min(kLanes, gemm.columns - column);
    const auto error = hn::BitCast(kInts, load(errors + column));
    for (int64_t row = 0; row < gemm.rows; ++row) {
      float* sums = gemm.out.data + row * gemm.out.stride + column;
      store(hn::BitCast(kFloats, hn::Sub(hn::BitCast(kInts, load(sums, count)), error)), sums, count);
    }
  }
}
#endif

}  // namespace pumice::cpu::HWY_NAMESPACE

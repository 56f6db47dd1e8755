// Panels of weights that are narrower than f32: widening them, and multiplying a vector by them as they stream past.
// Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

// How far ahead of the loads memory is asked for: about what arrives in the time that one request takes, several times.
constexpr int64_t kStreamAheadBytes = 4096;

// Each format reads one vector of columns in one block. `get` gives one of the kRowsPerWord rows in a row of words.

template <int Bits, bool HasWholeZeros>
struct Codes {
  static constexpr int kRowsPerWord = 32 / Bits;
  static constexpr bool kIsScaled = true;
  // A byte of codes is shifted to the top of a float's fraction, and each is masked out under an exponent that makes
  // its last bit worth 1. The rest of that float goes away with the zero point, unless that has digits to lose.
  static constexpr int kLowestBit = kFractionBits - 8;
  static constexpr float base(int field) { return 1 << (8 - field * Bits); }

  Vector zeros[8 / Bits];

  HWY_INLINE void start(const NarrowPanel& panel, int64_t parameter) {
    Vector zero = splat(panel.zero_point);
    if (panel.byte_zero_points != nullptr) zero = from_integer<uint8_t>(load(panel.byte_zero_points + parameter));
    if (panel.float_zero_points != nullptr) zero = load(panel.float_zero_points + parameter);
#pragma GCC unroll 4
    for (int field = 0; field < 8 / Bits; ++field)
      zeros[field] = HasWholeZeros ? hn::Add(zero, splat(base(field))) : zero;
  }

  HWY_INLINE Vector get(const uint32_t* words, int64_t /*width*/, int64_t column, int row) const {
    const int shift = kLowestBit - row * Bits / 8 * 8, field = row % (8 / Bits);
    const auto word = load(words + column);
    const auto byte = shift > 0 ? hn::ShiftLeftSame(word, shift) : hn::ShiftRightSame(word, -shift);
    const auto mask = hn::Set(kWords, ((1U << Bits) - 1) << (kLowestBit + field * Bits));
    const Vector based = hn::BitCast(kFloats, hn::OrAnd(hn::BitCast(kWords, splat(base(field))), byte, mask));
    return hn::Sub(HasWholeZeros ? based : hn::Sub(based, splat(base(field))), zeros[field]);
  }
};

struct Halves {
  static constexpr int kRowsPerWord = 2;
  static constexpr bool kIsScaled = false;
  HWY_INLINE void start(const NarrowPanel& /*panel*/, int64_t /*parameter*/) {}
};

struct Bf16Halves : Halves {
  static HWY_INLINE Vector get(const uint32_t* words, int64_t /*width*/, int64_t column, int row) {
    const auto word = load(words + column);
    return hn::BitCast(kFloats, row == 0 ? hn::ShiftLeft<16>(word) : hn::And(word, hn::Set(kWords, 0xFFFF0000)));
  }
};

struct F16Halves : Halves {
  static HWY_INLINE Vector get(const uint32_t* words, int64_t width, int64_t column, int row) {
    return from_f16(load(reinterpret_cast<const uint16_t*>(words) + row * width + column));
  }
};

template <typename Format>
void widen_panel(const NarrowPanel& arguments, int64_t begin, int64_t end, float* out) {
  const NarrowPanel panel = arguments;
  for (int64_t first = begin; first < end;) {
    const int64_t block = first / panel.block, last = std::min({end, (block + 1) * panel.block, first + 64});
    for (int64_t column = 0; column < panel.width; column += kLanes) {
      Format format;
      format.start(panel, block * panel.width + column);
      const Vector scale = Format::kIsScaled ? load(panel.scales + block * panel.width + column) : splat(1);
      for (int64_t k = first; k < last; k += Format::kRowsPerWord) {
        Vector rows[Format::kRowsPerWord];
#pragma GCC unroll 16
        for (int row = 0; row < Format::kRowsPerWord; ++row)
          rows[row] = format.get(panel.words + k / Format::kRowsPerWord * panel.width, panel.width, column, row);
#pragma GCC unroll 16
        for (int row = 0; row < Format::kRowsPerWord; ++row) {
          store(Format::kIsScaled ? hn::Mul(rows[row], scale) : rows[row],
                out + (k - begin + row) * panel.width + column);
        }
      }
    }
    first = last;
  }
}

template <typename Format, int Vectors>
HWY_NOINLINE void multiply_narrow_columns(const NarrowPanel& arguments, int64_t column, const float* vector, int64_t k,
                                          float* out) {
  // With few vectors, two sums for each keep the multipliers busy.
  constexpr int kTurns = Vectors < 4 ? 2 : 1;
  const NarrowPanel panel = arguments;
  const int64_t width = Vectors == kPanelVectors ? kPanelWidth : panel.width;
  const uint32_t* words = panel.words;
  Tile<1, Vectors> totals;
  totals.clear();
  for (int64_t first = 0, parameter = column; first < k; first += panel.block, parameter += width) {
    Format formats[Vectors];
#pragma GCC unroll 4
    for (int index = 0; index < Vectors; ++index) formats[index].start(panel, parameter + index * kLanes);
    Tile<kTurns, Vectors> block;
    block.clear();
    const float* end = vector + std::min(k, first + panel.block);
    for (const float* factors = vector + first; factors < end; factors += Format::kRowsPerWord, words += width) {
#pragma GCC unroll 4
      for (int line = 0; line < Vectors * kLanes; line += 16)
        __builtin_prefetch(words + line + kStreamAheadBytes / 4, 0, 2);
#pragma GCC unroll 4
      for (int index = 0; index < Vectors; ++index) {
#pragma GCC unroll 16
        for (int row = 0; row < Format::kRowsPerWord; ++row) {
          Vector& sum = block.sums[row % kTurns * Vectors + index];
          sum = hn::MulAdd(splat(factors[row]), formats[index].get(words, width, column + index * kLanes, row), sum);
        }
      }
    }
#pragma GCC unroll 8
    for (int index = 0; index < kTurns * Vectors; ++index) {
      Vector& total = totals.sums[index % Vectors];
      const int64_t place = parameter + index % Vectors * kLanes;
      total = hn::MulAdd(block.sums[index], Format::kIsScaled ? load(panel.scales + place) : splat(1), total);
    }
  }
#pragma GCC unroll 4
  for (int index = 0; index < Vectors; ++index) store(totals.sums[index], out + column + index * kLanes);
}

template <typename Format>
void multiply_narrow(const NarrowPanel& panel, const float* vector, int64_t k, float* out) {
  if (panel.width == kPanelWidth) {
    multiply_narrow_columns<Format, kPanelVectors>(panel, 0, vector, k, out);
    return;
  }
  for (int64_t column = 0; column < panel.width; column += kLanes)
    multiply_narrow_columns<Format, 1>(panel, column, vector, k, out);
}

template <typename Format>
constexpr NarrowKernels kNarrowKernels = {widen_panel<Format>, multiply_narrow<Format>};

inline const NarrowKernels* find_half_kernels(DType dtype) {
  if (dtype == DType::kBF16) return &kNarrowKernels<Bf16Halves>;
  if (dtype == DType::kF16 && kConvertsF16) return &kNarrowKernels<F16Halves>;
  return nullptr;
}

inline const NarrowKernels* find_code_kernels(int bits, bool has_whole_zeros) {
  if (bits == 2) return has_whole_zeros ? &kNarrowKernels<Codes<2, true>> : &kNarrowKernels<Codes<2, false>>;
  if (bits == 4) return has_whole_zeros ? &kNarrowKernels<Codes<4, true>> : &kNarrowKernels<Codes<4, false>>;
  return has_whole_zeros ? &kNarrowKernels<Codes<8, true>> : &kNarrowKernels<Codes<8, false>>;
}

}  // namespace pumice::cpu::HWY_NAMESPACE

// Panels of 16-bit floats: widening them, and multiplying a vector by them as they stream past. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

// How far ahead of the loads memory is asked for: about what arrives in the time that one request takes, several times.
constexpr int64_t kStreamAheadBytes = 4096;

// Each gives one vector of columns, in one of the two rows that a row of words holds.

struct Bf16Halves {
  static HWY_INLINE Vector get(const uint32_t* words, int64_t /*width*/, int64_t column, int row) {
    const auto word = load(words + column);
    return hn::BitCast(kFloats, row == 0 ? hn::ShiftLeft<16>(word) : hn::And(word, hn::Set(kWords, 0xFFFF0000)));
  }
};

struct F16Halves {
  static HWY_INLINE Vector get(const uint32_t* words, int64_t width, int64_t column, int row) {
    return from_f16(load(reinterpret_cast<const uint16_t*>(words) + row * width + column));
  }
};

template <typename Format>
void widen_halves(const NarrowPanel& panel, int64_t begin, int64_t end, float* out) {
  const int64_t width = panel.width;
  const uint32_t* words = panel.words + begin / 2 * width;
  for (int64_t k = begin; k < end; k += 2, words += width, out += 2 * width) {
    for (int64_t column = 0; column < width; column += kLanes) {
      const Vector first = Format::get(words, width, column, 0), second = Format::get(words, width, column, 1);
      store(first, out + column);
      store(second, out + width + column);
    }
  }
}

template <typename Format, int Vectors>
HWY_NOINLINE void multiply_half_columns(const NarrowPanel& panel, int64_t column, const float* vector, int64_t k,
                                        float* out) {
  const int64_t width = Vectors == kPanelVectors ? kPanelWidth : panel.width;
  const uint32_t* words = panel.words;
  Tile<2, Vectors> tile;  // A sum for each row of a word keeps the multipliers busy.
  tile.clear();
  for (const float* end = vector + k; vector < end; vector += 2, words += width) {
#pragma GCC unroll 4
    for (int line = 0; line < Vectors * kLanes; line += 16)
      __builtin_prefetch(words + line + kStreamAheadBytes / 4, 0, 2);
#pragma GCC unroll 8
    for (int index = 0; index < 2 * Vectors; ++index) {
      const int row = index / Vectors;
      const Vector weights = Format::get(words, width, column + index % Vectors * kLanes, row);
      tile.sums[index] = hn::MulAdd(splat(vector[row]), weights, tile.sums[index]);
    }
  }
#pragma GCC unroll 4
  for (int index = 0; index < Vectors; ++index)
    store(hn::Add(tile.sums[index], tile.sums[Vectors + index]), out + column + index * kLanes);
}

template <typename Format>
void multiply_halves(const NarrowPanel& panel, const float* vector, int64_t k, float* out) {
  if (panel.width == kPanelWidth) {
    multiply_half_columns<Format, kPanelVectors>(panel, 0, vector, k, out);
    return;
  }
  for (int64_t column = 0; column < panel.width; column += kLanes)
    multiply_half_columns<Format, 1>(panel, column, vector, k, out);
}

template <typename Format>
constexpr NarrowKernels kHalfKernels = {widen_halves<Format>, multiply_halves<Format>};

inline const NarrowKernels* find_half_kernels(DType dtype) {
  if (dtype == DType::kBF16) return &kHalfKernels<Bf16Halves>;
  if (dtype == DType::kF16 && kConvertsF16) return &kHalfKernels<F16Halves>;
  return nullptr;
}

}  // namespace pumice::cpu::HWY_NAMESPACE

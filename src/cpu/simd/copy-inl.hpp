// Copying and transposing blocks of four-byte elements. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

/// For short rows this beats a call for each: more of their cache misses overlap.
inline void copy(int64_t rows, int64_t columns, const void* in, int64_t in_stride, void* out, int64_t out_stride) {
  const int64_t rest = columns % kLanes, whole = columns - rest;
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = static_cast<const float*>(in) + row * in_stride;
    float* to = static_cast<float*>(out) + row * out_stride;
    for (int64_t column = 0; column < whole; column += kLanes) store(load(from + column), to + column);
    if (rest > 0) store(load(from + whole, rest), to + whole, rest);
  }
}

/// `rows` and `columns` are at most kLanes.
HWY_INLINE void transpose_square(int64_t rows, int64_t columns, const float* in, int64_t in_stride, float* out,
                                 int64_t out_stride) {
  Vector square[kLanes];
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) square[row] = row < rows ? load(in + row * in_stride, columns) : splat(0);
  // A perfect shuffle rotates the bits of an element's position by one, so these swap its row and its column.
#pragma GCC unroll 4
  for (int turned = 1; turned < kLanes; turned *= 2) {
    Vector shuffled[kLanes];
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row) {
      shuffled[2 * row] = hn::InterleaveWholeLower(kFloats, square[row], square[row + kLanes / 2]);
      shuffled[2 * row + 1] = hn::InterleaveWholeUpper(kFloats, square[row], square[row + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) square[row] = shuffled[row];
  }
#pragma GCC unroll 16
  for (int column = 0; column < kLanes; ++column) {
    if (column < columns) store(square[column], out + column * out_stride, rows);
  }
}

inline void transpose(int64_t rows, int64_t columns, const void* in, int64_t in_stride, void* out, int64_t out_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const float* from = static_cast<const float*>(in) + row * in_stride + column;
      float* to = static_cast<float*>(out) + column * out_stride + row;
      if (row + kLanes <= rows && column + kLanes <= columns) {
        transpose_square(kLanes, kLanes, from, in_stride, to, out_stride);
      } else {
        transpose_square(std::min(kLanes, rows - row), std::min(kLanes, columns - column), from, in_stride, to,
                         out_stride);
      }
    }
  }
}

}  // namespace pumice::cpu::HWY_NAMESPACE

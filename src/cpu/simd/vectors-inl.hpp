// The vector type of the current instruction set, and the small steps that every kernel takes. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<int32_t> kInts;
constexpr hn::ScalableTag<uint32_t> kWords;
using Vector = hn::Vec<decltype(kFloats)>;

constexpr int64_t kLanes = hn::MaxLanes(kFloats);
/// Six rows of a panel's sums, one row of the panel and a broadcast fill the registers, be there 16 or 32.
constexpr int kPanelVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// As many lanes as a Vector has, of another type.
template <typename T>
constexpr hn::Rebind<T, decltype(kFloats)> kLanesOf;

template <typename T>
using VectorOf = hn::Vec<decltype(kLanesOf<T>)>;

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }

/// The first `count` lanes, and zeros. Callers pass kLanes as a constant where they can, so that the test folds.
template <typename T>
HWY_INLINE auto load(const T* from, int64_t count = kLanes) {
  return count == kLanes ? hn::LoadU(kLanesOf<T>, from) : hn::LoadN(kLanesOf<T>, from, count);
}

template <typename Lanes, typename T>
HWY_INLINE void store(Lanes value, T* to, int64_t count = kLanes) {
  if (count == kLanes) {
    hn::StoreU(value, kLanesOf<T>, to);
  } else {
    hn::StoreN(value, kLanesOf<T>, to, count);
  }
}

// These keep a NaN in `x`. Highway leaves that open, but x86 gives its second operand then.
HWY_INLINE Vector at_least(Vector x, Vector low) {
  return HWY_ARCH_X86 ? hn::Max(low, x) : hn::IfThenElse(hn::Lt(x, low), low, x);
}
HWY_INLINE Vector at_most(Vector x, Vector high) {
  return HWY_ARCH_X86 ? hn::Min(high, x) : hn::IfThenElse(hn::Gt(x, high), high, x);
}

// These keep a NaN on either side.
HWY_INLINE Vector maximum(Vector a, Vector b) { return hn::IfThenElse(hn::IsNaN(a), a, at_least(b, a)); }
HWY_INLINE Vector minimum(Vector a, Vector b) { return hn::IfThenElse(hn::IsNaN(a), a, at_most(b, a)); }

/// Finishes `count` sums and writes them to their place in the output.
HWY_INLINE void write(Vector sums, const Output& out, int64_t row, int64_t column, int64_t count = kLanes) {
  const Finish& finish = out.finish;
  if (finish.factor != nullptr) sums = hn::Mul(sums, load(finish.factor + column, count));
  if (finish.bias != nullptr) sums = hn::Add(sums, load(finish.bias + column, count));
  if (finish.addend != nullptr) sums = hn::Add(sums, load(finish.addend + row * finish.addend_stride + column, count));
  store(at_most(at_least(sums, splat(finish.low)), splat(finish.high)), out.data + row * out.stride + column, count);
}

/// The same for one sum. On some processors, to store part of a vector takes as long as several of these.
HWY_INLINE void write_one(float sum, const Output& out, int64_t row, int64_t column) {
  const Finish& finish = out.finish;
  if (finish.factor != nullptr) sum *= finish.factor[column];
  if (finish.bias != nullptr) sum += finish.bias[column];
  if (finish.addend != nullptr) sum += finish.addend[row * finish.addend_stride + column];
  out.data[row * out.stride + column] = std::min(std::max(sum, finish.low), finish.high);
}

inline HWY_NOINLINE void finish_rows(int64_t rows, int64_t columns, const float* sums, int64_t stride,
                                     const Output& output) {
  const Output out = output;  // Vector stores may alias anything, so arguments are copied before loops.
  if (constexpr int64_t kFewColumns = 4; columns <= kFewColumns) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) write_one(sums[row * stride + column], out, row, column);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row, sums += stride) {
    int64_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) write(load(sums + column), out, row, column);
    if (column < columns) write(load(sums + column, columns - column), out, row, column, columns - column);
  }
}

}  // namespace pumice::cpu::HWY_NAMESPACE

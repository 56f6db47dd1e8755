// Vector loops that reduce f32 and i32 along or across the lines of a block. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

template <ScalarOp Op, typename T>
HWY_INLINE VectorOf<T> identity() {
  using Limits = std::numeric_limits<T>;
  constexpr T kHighest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  constexpr T kLowest = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  return hn::Set(kLanesOf<T>, Op == ScalarOp::kMin ? kHighest : Op == ScalarOp::kMax ? kLowest : T{0});
}

/// Combines `count` vectors of `lanes` lanes, `stride` apart. Four chains hide the latency, and shorten the sums.
template <ScalarOp Op, typename T>
HWY_INLINE VectorOf<T> combine_vectors(const T* data, int64_t stride, int64_t count, int64_t lanes) {
  VectorOf<T> a = identity<Op, T>(), b = a, c = a, d = a;
  for (; count >= 4; count -= 4, data += 4 * stride) {
    a = binary<Op>(a, load(data, lanes));
    b = binary<Op>(b, load(data + stride, lanes));
    c = binary<Op>(c, load(data + 2 * stride, lanes));
    d = binary<Op>(d, load(data + 3 * stride, lanes));
  }
  for (; count > 0; --count, data += stride) a = binary<Op>(a, load(data, lanes));
  return binary<Op>(binary<Op>(a, b), binary<Op>(c, d));
}

template <ScalarOp Op, typename T>
HWY_INLINE T combine_lanes(VectorOf<T> x) {
  if constexpr (Op == ScalarOp::kAdd) return hn::ReduceSum(kLanesOf<T>, x);
  if constexpr (std::is_same_v<T, float>) {
    if (!hn::AllFalse(kFloats, hn::IsNaN(x))) return std::numeric_limits<float>::quiet_NaN();
  }
  return Op == ScalarOp::kMin ? hn::ReduceMin(kLanesOf<T>, x) : hn::ReduceMax(kLanesOf<T>, x);
}

template <ScalarOp Op, typename T>
void reduce_along_lines(const LoopCall& call) {
  const int64_t vectors = call.width / kLanes, rest = call.width % kLanes;
  for (int64_t line = 0; line < call.lines; ++line) {
    const T* data = call.in[0].line<T>(line);
    VectorOf<T> total = combine_vectors<Op>(data, kLanes, vectors, kLanes);
    if (rest > 0) total = binary<Op>(total, hn::LoadNOr(identity<Op, T>(), kLanesOf<T>, data + vectors * kLanes, rest));
    *call.out_line<T>(line) = combine_lanes<Op, T>(total);
  }
}

template <ScalarOp Op, typename T>
void reduce_across_lines(const LoopCall& call) {
  for (int64_t column = 0; column < call.width; column += kLanes) {
    const int64_t lanes = std::min(kLanes, call.width - column);
    const auto total = combine_vectors<Op>(call.in[0].line<T>(0) + column, call.in[0].stride, call.lines, lanes);
    store(total, call.out_line<T>(0) + column, lanes);
  }
}

template <ScalarOp Op, typename T>
Loop reduction_in(Direction direction) {
  return direction == Direction::kAlongLines ? reduce_along_lines<Op, T> : reduce_across_lines<Op, T>;
}

template <typename T>
Loop reduction_of(ScalarOp op, Direction direction) {
  if (op == ScalarOp::kAdd) return reduction_in<ScalarOp::kAdd, T>(direction);
  if (op == ScalarOp::kMin) return reduction_in<ScalarOp::kMin, T>(direction);
  return op == ScalarOp::kMax ? reduction_in<ScalarOp::kMax, T>(direction) : nullptr;
}

inline Loop find_reduction(ScalarOp op, DType dtype, Direction direction) {
  if (dtype == DType::kF32) return reduction_of<float>(op, direction);
  return dtype == DType::kI32 ? reduction_of<int32_t>(op, direction) : nullptr;
}

}  // namespace pumice::cpu::HWY_NAMESPACE

// One vector loop for each scalar operation on f32, and for the common conversions. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

template <typename T>
using VectorOf = hn::Vec<decltype(kLanesOf<T>)>;

/// One line of an operand.
template <typename T>
class LineReader {
 public:
  HWY_INLINE LineReader(const Operand& operand, int64_t line)
      : data_(operand.line<T>(line)), is_splat_(operand.is_splat), first_(hn::Set(kLanesOf<T>, *data_)) {}

  HWY_INLINE VectorOf<T> operator()(int64_t column, int64_t count) const {
    return is_splat_ ? first_ : load(data_ + column, count);
  }

 private:
  const T* data_;
  bool is_splat_;
  VectorOf<T> first_;
};

template <auto Function, typename Out, typename... In>
HWY_INLINE void map_line(int64_t width, Out* out, LineReader<In>... in) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) store(Function(in(column, kLanes)...), out + column);
  if (column < width) store(Function(in(column, width - column)...), out + column, width - column);
}

/// The loop for a function from vectors of `In` to a vector of `Out`.
template <auto Function, typename Out, typename First, typename... Others>
void map_block(const LoopCall& arguments) {
  const LoopCall call = arguments;
  for (int64_t line = 0; line < call.lines; ++line) {
    const LineReader<First> first(call.in[0], line);
    Out* out = call.out_line<Out>(line);
    if constexpr (sizeof...(Others) == 2) {
      map_line<Function>(call.width, out, first, LineReader<float>(call.in[1], line),
                         LineReader<float>(call.in[2], line));
    } else {
      map_line<Function>(call.width, out, first, LineReader<Others>(call.in[1], line)...);
    }
  }
}

template <ScalarOp Op>
HWY_INLINE Vector unary(Vector x) {
  if constexpr (Op == ScalarOp::kNeg) return hn::Neg(x);
  if constexpr (Op == ScalarOp::kAbs) return hn::Abs(x);
  // Where rounding is emulated, a result of zero can lose its sign.
  if constexpr (Op == ScalarOp::kFloor) return hn::CopySign(hn::Floor(x), x);
  if constexpr (Op == ScalarOp::kCeil) return hn::CopySign(hn::Ceil(x), x);
  if constexpr (Op == ScalarOp::kRound) return hn::CopySign(hn::Round(x), x);
  if constexpr (Op == ScalarOp::kSqrt) return hn::Sqrt(x);
}

template <ScalarOp Op>
HWY_INLINE Vector binary(Vector a, Vector b) {
  if constexpr (Op == ScalarOp::kAdd) return hn::Add(a, b);
  if constexpr (Op == ScalarOp::kSub) return hn::Sub(a, b);
  if constexpr (Op == ScalarOp::kMul) return hn::Mul(a, b);
  if constexpr (Op == ScalarOp::kDiv) return hn::Div(a, b);
  if constexpr (Op == ScalarOp::kMin) return minimum(a, b);
  if constexpr (Op == ScalarOp::kMax) return maximum(a, b);
}

template <ScalarOp Op>
HWY_INLINE VectorOf<uint8_t> compare(Vector a, Vector b) {
  const auto holds = Op == ScalarOp::kEqual ? hn::Eq(a, b) : Op == ScalarOp::kLess ? hn::Lt(a, b) : hn::Le(a, b);
  return hn::TruncateTo(kLanesOf<uint8_t>, hn::IfThenElseZero(hn::RebindMask(kWords, holds), hn::Set(kWords, 1)));
}

HWY_INLINE Vector select(VectorOf<uint8_t> condition, Vector if_true, Vector if_false) {
  const auto is_false = hn::Eq(hn::PromoteTo(kInts, condition), hn::Zero(kInts));
  return hn::IfThenElse(hn::RebindMask(kFloats, is_false), if_false, if_true);
}

template <ScalarOp Op>
constexpr Loop kUnary = map_block<unary<Op>, float, float>;
template <ScalarOp Op>
constexpr Loop kBinary = map_block<binary<Op>, float, float, float>;
template <ScalarOp Op>
constexpr Loop kCompare = map_block<compare<Op>, uint8_t, float, float>;

inline Loop f32_loop(ScalarOp op) {
  using enum ScalarOp;
  // clang-format off
  switch (op) {
    case kNeg: return kUnary<kNeg>;
    case kAbs: return kUnary<kAbs>;
    case kFloor: return kUnary<kFloor>;
    case kCeil: return kUnary<kCeil>;
    case kRound: return kUnary<kRound>;
    case kSqrt: return kUnary<kSqrt>;
    case kExp: return map_block<exp, float, float>;
    case kLog: return map_block<log, float, float>;
    case kTanh: return map_block<tanh, float, float>;
    case kErf: return map_block<erf, float, float>;
    case kAdd: return kBinary<kAdd>;
    case kSub: return kBinary<kSub>;
    case kMul: return kBinary<kMul>;
    case kDiv: return kBinary<kDiv>;
    case kMin: return kBinary<kMin>;
    case kMax: return kBinary<kMax>;
    case kEqual: return kCompare<kEqual>;
    case kLess: return kCompare<kLess>;
    case kLessEqual: return kCompare<kLessEqual>;
    case kSelect: return map_block<select, float, uint8_t, float, float>;
    default: return nullptr;
  }
  // clang-format on
}

template <ScalarOp Op>
constexpr float kIdentity = Op == ScalarOp::kMin   ? kInfinity
                            : Op == ScalarOp::kMax ? -kInfinity
                                                   : Op == ScalarOp::kMul;

/// Combines `count` vectors of `lanes` lanes, `stride` apart. Four chains hide the latency, and shorten the sums.
template <ScalarOp Op>
HWY_INLINE Vector combine_vectors(const float* data, int64_t stride, int64_t count, int64_t lanes) {
  Vector a = splat(kIdentity<Op>), b = a, c = a, d = a;
  for (; count >= 4; count -= 4, data += 4 * stride) {
    a = binary<Op>(a, load(data, lanes));
    b = binary<Op>(b, load(data + stride, lanes));
    c = binary<Op>(c, load(data + 2 * stride, lanes));
    d = binary<Op>(d, load(data + 3 * stride, lanes));
  }
  for (; count > 0; --count, data += stride) a = binary<Op>(a, load(data, lanes));
  return binary<Op>(binary<Op>(a, b), binary<Op>(c, d));
}

template <ScalarOp Op>
HWY_INLINE float combine_lanes(Vector x) {
  if constexpr (Op == ScalarOp::kAdd) return hn::ReduceSum(kFloats, x);
  if constexpr (Op == ScalarOp::kMul) {
    float lanes[kLanes];
    store(x, lanes);
    for (int lane = 1; lane < kLanes; ++lane) lanes[0] *= lanes[lane];
    return lanes[0];
  }
  if (!hn::AllFalse(kFloats, hn::IsNaN(x))) return std::numeric_limits<float>::quiet_NaN();
  return Op == ScalarOp::kMin ? hn::ReduceMin(kFloats, x) : hn::ReduceMax(kFloats, x);
}

template <ScalarOp Op>
void reduce_along_lines(const LoopCall& call) {
  const int64_t vectors = call.width / kLanes, rest = call.width % kLanes;
  for (int64_t line = 0; line < call.lines; ++line) {
    const auto* data = call.in[0].line<float>(line);
    Vector total = combine_vectors<Op>(data, kLanes, vectors, kLanes);
    if (rest > 0) total = binary<Op>(total, hn::LoadNOr(splat(kIdentity<Op>), kFloats, data + vectors * kLanes, rest));
    *call.out_line<float>(line) = combine_lanes<Op>(total);
  }
}

template <ScalarOp Op>
void reduce_across_lines(const LoopCall& call) {
  for (int64_t column = 0; column < call.width; column += kLanes) {
    const int64_t lanes = std::min(kLanes, call.width - column);
    const Vector total = combine_vectors<Op>(call.in[0].line<float>(0) + column, call.in[0].stride, call.lines, lanes);
    store(total, call.out_line<float>(0) + column, lanes);
  }
}

template <ScalarOp Op>
Loop reduction(Direction direction) {
  return direction == Direction::kAlongLines ? reduce_along_lines<Op> : reduce_across_lines<Op>;
}

inline Loop f32_reduction(ScalarOp op, Direction direction) {
  if (op == ScalarOp::kAdd) return reduction<ScalarOp::kAdd>(direction);
  if (op == ScalarOp::kMul) return reduction<ScalarOp::kMul>(direction);
  return op == ScalarOp::kMin ? reduction<ScalarOp::kMin>(direction) : reduction<ScalarOp::kMax>(direction);
}

template <typename Integer>
HWY_INLINE Vector from_integer(VectorOf<Integer> x) {
  if constexpr (sizeof(Integer) == sizeof(float)) {
    return hn::ConvertTo(kFloats, x);
  } else {
    return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, x));
  }
}

HWY_INLINE Vector from_bf16(VectorOf<uint16_t> bits) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
}

// Without these instructions Highway's f16 conversions know no infinity or NaN.
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
HWY_INLINE Vector from_f16(VectorOf<uint16_t> bits) {
  return hn::PromoteTo(kFloats, hn::BitCast(kLanesOf<hwy::float16_t>, bits));
}
HWY_INLINE VectorOf<uint16_t> to_f16(Vector x) {
  return hn::BitCast(kLanesOf<uint16_t>, hn::DemoteTo(kLanesOf<hwy::float16_t>, x));
}
constexpr Loop kFromF16 = map_block<from_f16, float, uint16_t>;
constexpr Loop kToF16 = map_block<to_f16, uint16_t, float>;
#else
constexpr Loop kFromF16 = nullptr;
constexpr Loop kToF16 = nullptr;
#endif

inline Loop conversion(DType from, DType to) {
  if (from == DType::kF32 && to == DType::kF16) return kToF16;
  if (to != DType::kF32) return nullptr;
  if (from == DType::kF16) return kFromF16;
  if (from == DType::kBF16) return map_block<from_bf16, float, uint16_t>;
  if (from == DType::kBool || from == DType::kU8) return map_block<from_integer<uint8_t>, float, uint8_t>;
  if (from == DType::kI8) return map_block<from_integer<int8_t>, float, int8_t>;
  if (from == DType::kI32) return map_block<from_integer<int32_t>, float, int32_t>;
  return nullptr;
}

}  // namespace pumice::cpu::HWY_NAMESPACE

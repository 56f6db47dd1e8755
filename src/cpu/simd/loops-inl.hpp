// One vector loop for each scalar operation on f32, and for the common ones on i32, u32 and bool. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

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

template <auto Function, typename Out, typename... In, size_t... Index>
HWY_INLINE void map_lines(const LoopCall call, std::index_sequence<Index...> /*operands*/) {
  for (int64_t line = 0; line < call.lines; ++line) {
    map_line<Function>(call.width, call.out_line<Out>(line), LineReader<In>(call.in[Index], line)...);
  }
}

/// The loop for a function from vectors of `In` to a vector of `Out`.
template <auto Function, typename Out, typename... In>
void map_block(const LoopCall& call) {
  map_lines<Function, Out, In...>(call, std::index_sequence_for<In...>());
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

template <ScalarOp Op, typename Lanes>
HWY_INLINE Lanes binary(Lanes a, Lanes b) {
  constexpr bool kIsFloat = std::is_same_v<Lanes, Vector>;
  if constexpr (Op == ScalarOp::kAdd) return hn::Add(a, b);
  if constexpr (Op == ScalarOp::kSub) return hn::Sub(a, b);
  if constexpr (Op == ScalarOp::kMul) return hn::Mul(a, b);
  if constexpr (Op == ScalarOp::kDiv) return hn::Div(a, b);
  if constexpr (Op == ScalarOp::kMin && kIsFloat) return minimum(a, b);
  if constexpr (Op == ScalarOp::kMax && kIsFloat) return maximum(a, b);
  if constexpr (Op == ScalarOp::kMin && !kIsFloat) return hn::Min(a, b);
  if constexpr (Op == ScalarOp::kMax && !kIsFloat) return hn::Max(a, b);
  if constexpr (Op == ScalarOp::kAnd) return hn::And(a, b);
  if constexpr (Op == ScalarOp::kOr) return hn::Or(a, b);
  if constexpr (Op == ScalarOp::kXor) return hn::Xor(a, b);
}

template <ScalarOp Op, typename Lanes>
HWY_INLINE VectorOf<uint8_t> compare(Lanes a, Lanes b) {
  const auto holds = Op == ScalarOp::kEqual ? hn::Eq(a, b) : Op == ScalarOp::kLess ? hn::Lt(a, b) : hn::Le(a, b);
  return hn::TruncateTo(kLanesOf<uint8_t>, hn::IfThenElseZero(hn::RebindMask(kWords, holds), hn::Set(kWords, 1)));
}

template <typename Lanes>
HWY_INLINE Lanes select(VectorOf<uint8_t> condition, Lanes if_true, Lanes if_false) {
  const auto is_false = hn::Eq(hn::PromoteTo(kInts, condition), hn::Zero(kInts));
  return hn::IfThenElse(hn::RebindMask(hn::DFromV<Lanes>(), is_false), if_false, if_true);
}

HWY_INLINE VectorOf<uint8_t> negate(VectorOf<uint8_t> x) { return hn::Xor(x, hn::Set(kLanesOf<uint8_t>, 1)); }

HWY_INLINE VectorOf<uint32_t> invert(VectorOf<uint32_t> x) { return hn::Not(x); }

template <ScalarOp Op>
constexpr Loop kUnary = map_block<unary<Op>, float, float>;
template <ScalarOp Op, typename T>
constexpr Loop kBinary = map_block<binary<Op, VectorOf<T>>, T, T, T>;
template <ScalarOp Op, typename T>
constexpr Loop kCompare = map_block<compare<Op, VectorOf<T>>, uint8_t, T, T>;

// clang-format off
template <typename T>
Loop number_loop(ScalarOp op) {
  using enum ScalarOp;
  switch (op) {
    case kAdd: return kBinary<kAdd, T>;
    case kSub: return kBinary<kSub, T>;
    case kMul: return kBinary<kMul, T>;
    case kMin: return kBinary<kMin, T>;
    case kMax: return kBinary<kMax, T>;
    case kEqual: return kCompare<kEqual, T>;
    case kLess: return kCompare<kLess, T>;
    case kLessEqual: return kCompare<kLessEqual, T>;
    case kSelect: return map_block<select<VectorOf<T>>, T, uint8_t, T, T>;
    default: return nullptr;
  }
}

inline Loop f32_loop(ScalarOp op) {
  using enum ScalarOp;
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
    case kSin: return map_block<sine<0>, float, float>;
    case kCos: return map_block<sine<1>, float, float>;
    case kDiv: return kBinary<kDiv, float>;
    default: return number_loop<float>(op);
  }
}

inline Loop u32_loop(ScalarOp op) {
  using enum ScalarOp;
  switch (op) {
    case kNot: return map_block<invert, uint32_t, uint32_t>;
    case kAnd: return kBinary<kAnd, uint32_t>;
    case kOr: return kBinary<kOr, uint32_t>;
    case kXor: return kBinary<kXor, uint32_t>;
    default: return number_loop<uint32_t>(op);
  }
}

inline Loop bool_loop(ScalarOp op) {
  using enum ScalarOp;
  switch (op) {
    case kNot: return map_block<negate, uint8_t, uint8_t>;
    case kAnd: return kBinary<kAnd, uint8_t>;
    case kOr: return kBinary<kOr, uint8_t>;
    default: return nullptr;
  }
}
// clang-format on

inline Loop find_loop(ScalarOp op, DType dtype) {
  if (dtype == DType::kF32) return f32_loop(op);
  if (dtype == DType::kI32) return number_loop<int32_t>(op);
  if (dtype == DType::kU32) return u32_loop(op);
  return dtype == DType::kBool ? bool_loop(op) : nullptr;
}

}  // namespace pumice::cpu::HWY_NAMESPACE

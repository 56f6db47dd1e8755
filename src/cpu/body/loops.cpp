// Finds the loop for a scalar operation on any type: a vector one if there is one, and otherwise a plain one.
#include "cpu/body/loops.hpp"

#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

#include "base/check.hpp"

namespace pumice::cpu {
namespace {

template <auto Function, typename Out, typename A, typename B = A>
void map_block(const LoopCall& arguments) {
  const LoopCall call = arguments;
  const auto step = [&](int operand) -> int64_t { return call.in[operand].is_splat ? 0 : 1; };
  for (int64_t line = 0; line < call.lines; ++line) {
    const A* a = call.in[0].line<A>(line);
    const B* b = call.in[1].line<B>(line);
    const B* c = call.in[2].line<B>(line);
    Out* out = call.out_line<Out>(line);
    for (int64_t column = 0; column < call.width; ++column, a += step(0), b += step(1), c += step(2)) {
      if constexpr (std::is_invocable_v<decltype(Function), A>) {
        out[column] = Function(*a);
      } else if constexpr (std::is_invocable_v<decltype(Function), A, B>) {
        out[column] = Function(*a, *b);
      } else {
        out[column] = Function(*a, *b, *c);
      }
    }
  }
}

template <ScalarOp Op, std::floating_point T>
T apply(T a, T b) {
  using enum ScalarOp;
  // clang-format off
  switch (Op) {
    case kNeg: return -a;
    case kAbs: return std::abs(a);
    case kFloor: return std::floor(a);
    case kCeil: return std::ceil(a);
    case kRound: return std::nearbyint(a);
    case kSqrt: return std::sqrt(a);
    case kExp: return std::exp(a);
    case kLog: return std::log(a);
    case kSin: return std::sin(a);
    case kCos: return std::cos(a);
    case kTanh: return std::tanh(a);
    case kErf: return std::erf(a);
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return a / b;
    case kRem: return std::fmod(a, b);
    case kPow: return std::pow(a, b);
    case kAtan2: return std::atan2(a, b);
    case kMin: return std::isnan(b) ? b : std::min(a, b);
    default: return std::isnan(b) ? b : std::max(a, b);
  }
  // clang-format on
}

template <ScalarOp Op, std::integral T>
T apply(T a, T b) {
  using enum ScalarOp;
  // Unsigned arithmetic wraps, where signed arithmetic would be undefined.
  const uint64_t x = static_cast<std::make_unsigned_t<T>>(a), y = static_cast<std::make_unsigned_t<T>>(b);
  const bool shifts_all_out = y >= 8 * sizeof(T);
  // clang-format off
  switch (Op) {
    case kNeg: return -x;
    case kAbs: return std::cmp_less(a, 0) ? -x : x;
    case kNot: return ~x;
    case kAdd: return x + y;
    case kSub: return x - y;
    case kMul: return x * y;
    case kDiv: return b == 0 ? 0 : std::cmp_equal(b, -1) ? static_cast<T>(-x) : a / b;
    case kRem: return b == 0 || std::cmp_equal(b, -1) ? 0 : a % b;
    case kAnd: return a & b;
    case kOr: return a | b;
    case kXor: return a ^ b;
    case kShiftLeft: return shifts_all_out ? 0 : x << y;
    case kShiftRight: return !shifts_all_out ? a >> y : std::cmp_less(a, 0) ? -1 : 0;
    case kMin: return std::min(a, b);
    default: return std::max(a, b);
  }
  // clang-format on
}

template <ScalarOp Op, typename T>
bool compare(T a, T b) {
  return Op == ScalarOp::kEqual ? a == b : Op == ScalarOp::kLess ? a < b : a <= b;
}

template <typename T>
T choose(uint8_t condition, T if_true, T if_false) {
  return condition != 0 ? if_true : if_false;
}

template <typename From, typename To>
To convert(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(x)) return 0;
    if (x <= static_cast<From>(Limits::min())) return Limits::min();
    if (x >= static_cast<From>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(x);  // NOLINT(bugprone-signed-char-misuse): i8 is a number
}

/// By way of the nearest f32, these would be rounded twice.
uint16_t f64_to_f16(double x) { return f32_to_f16(round_to_odd(x)); }

template <typename From>
uint16_t to_bf16(From x) {
  if constexpr (std::is_integral_v<From> && sizeof(From) == 8) {
    // The bits that an f64 has no room for fold into one.
    constexpr uint64_t kLow = 0x7FF;
    const auto bits = static_cast<uint64_t>(x);
    if (std::abs(static_cast<double>(x)) >= 0x1p53) x = static_cast<From>((bits | ((bits & kLow) + kLow)) & ~kLow);
  }
  return f32_to_bf16(round_to_odd(static_cast<double>(x)));
}

template <ScalarOp Op, typename T, Direction Way>
void reduce_block(const LoopCall& call) {
  constexpr bool kIsAlong = Way == Direction::kAlongLines;
  const int64_t results = kIsAlong ? call.lines : call.width, count = kIsAlong ? call.width : call.lines;
  const int64_t step = kIsAlong ? 1 : call.in[0].stride;
  for (int64_t result = 0; result < results; ++result) {
    const T* in = kIsAlong ? call.in[0].line<T>(result) : call.in[0].line<T>(0) + result;
    T total = in[0];
    for (int64_t index = 1; index < count; ++index) total = apply<Op>(total, in[index * step]);
    *(kIsAlong ? call.out_line<T>(result) : call.out_line<T>(0) + result) = total;
  }
}

/// Calls `find` with a value of the C++ type that holds `dtype`. A bool is held as a u8.
template <typename Find>
Loop for_type(DType dtype, const Find& find) {
  // clang-format off
  switch (dtype) {
    case DType::kI8: return find(int8_t{});
    case DType::kI16: return find(int16_t{});
    case DType::kI32: return find(int32_t{});
    case DType::kI64: return find(int64_t{});
    case DType::kBool: case DType::kU8: return find(uint8_t{});
    case DType::kU16: return find(uint16_t{});
    case DType::kU32: return find(uint32_t{});
    case DType::kU64: return find(uint64_t{});
    case DType::kF32: return find(float{});
    case DType::kF64: return find(double{});
    default: return nullptr;
  }
  // clang-format on
}

/// The loop for `op`, if that is one of `Ops`.
template <typename T, ScalarOp... Ops>
Loop loop_among(ScalarOp op) {
  Loop found = nullptr;
  ((found = op == Ops ? map_block<apply<Ops, T>, T, T> : found), ...);
  return found;
}

template <typename T>
Loop plain_loop(ScalarOp op) {
  using enum ScalarOp;
  if (op == kSelect) return map_block<choose<T>, T, uint8_t, T>;
  if (op == kEqual) return map_block<compare<kEqual, T>, bool, T>;
  if (op == kLess) return map_block<compare<kLess, T>, bool, T>;
  if (op == kLessEqual) return map_block<compare<kLessEqual, T>, bool, T>;
  if constexpr (std::is_same_v<T, float>) {
    return loop_among<T, kSin, kCos, kRem, kPow, kAtan2>(op);
  } else if constexpr (std::is_same_v<T, double>) {
    return loop_among<T, kNeg, kAbs, kFloor, kCeil, kRound, kSqrt, kExp, kLog, kSin, kCos, kTanh, kErf, kAdd, kSub,
                      kMul, kDiv, kRem, kPow, kAtan2, kMin, kMax>(op);
  } else {
    // Where the sign makes no difference, the two types share a loop.
    const Loop shared =
        loop_among<std::make_unsigned_t<T>, kNeg, kNot, kAdd, kSub, kMul, kAnd, kOr, kXor, kShiftLeft>(op);
    return shared != nullptr ? shared : loop_among<T, kAbs, kDiv, kRem, kMin, kMax, kShiftRight>(op);
  }
}

template <typename T, Direction Way>
Loop plain_reduction(ScalarOp op) {
  using enum ScalarOp;
  if (op == kAdd) return reduce_block<kAdd, T, Way>;
  if (op == kMul) return reduce_block<kMul, T, Way>;
  return op == kMin ? reduce_block<kMin, T, Way> : reduce_block<kMax, T, Way>;
}

}  // namespace

Loop find_loop(const Simd& simd, ScalarOp op, DType dtype) {
  Loop loop = simd.find_loop(op, dtype);
  if (loop == nullptr) loop = for_type(dtype, [&]<typename T>(T) { return plain_loop<T>(op); });
  if (loop == nullptr) fail<UnsupportedError>("the CPU has no {} of {}", op, dtype);
  return loop;
}

Loop find_reduction(const Simd& simd, ScalarOp op, DType dtype, Direction direction) {
  if (const Loop loop = simd.find_reduction(op, dtype, direction)) return loop;
  return for_type(dtype, [&]<typename T>(T) {
    return direction == Direction::kAlongLines ? plain_reduction<T, Direction::kAlongLines>(op)
                                               : plain_reduction<T, Direction::kAcrossLines>(op);
  });
}

Loop find_conversion(const Simd& simd, DType from, DType to) {
  using enum DType;
  if (const Loop loop = simd.find_conversion(from, to)) return loop;
  if (from == kF16 && to == kF32) return map_block<f16_to_f32, float, uint16_t>;
  if (from == kF32 && to == kF16) return map_block<f32_to_f16, uint16_t, float>;
  if (from == kF64 && to == kF16) return map_block<f64_to_f16, uint16_t, double>;
  if (from == kF32 && to == kBF16) return map_block<f32_to_bf16, uint16_t, float>;
  return for_type(from, [&]<typename From>(From) -> Loop {
    if (to == kBF16 && sizeof(From) >= 4) return map_block<to_bf16<From>, uint16_t, From>;
    if (to == kBool) return map_block<convert<From, bool>, bool, From>;
    return for_type(to, []<typename To>(To) -> Loop { return map_block<convert<From, To>, To, From>; });
  });
}

}  // namespace pumice::cpu

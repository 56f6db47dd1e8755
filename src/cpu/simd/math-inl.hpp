// exp, log, tanh, erf, sin and cos of vectors, each within 2 units in the last place. Part of simd.cpp.
// The polynomials are minimax fits, with the highest power first.

namespace pumice::cpu::HWY_NAMESPACE {

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62e4p-1f;
constexpr float kLn2Low = 1.42860677e-6f;
constexpr float kLog2E = 1.44269504f;
/// Adding this rounds to an integer, which is then in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
constexpr int kFractionBits = 23;

template <typename... Floats>
HWY_INLINE Vector polynomial(Vector x, float highest, Floats... others) {
  Vector sum = splat(highest);
  ((sum = hn::MulAdd(sum, x, splat(others))), ...);
  return sum;
}

/// x * 2^n, for an integer n in the low bits of `exponent`. The result must be a normal number.
template <typename Lanes>
HWY_INLINE Vector scaled(Vector x, Lanes exponent) {
  return hn::BitCast(kFloats,
                     hn::Add(hn::BitCast(kInts, x), hn::ShiftLeft<kFractionBits>(hn::BitCast(kInts, exponent))));
}

/// 2^x, for x between -125 and 127. A NaN stays one.
HWY_INLINE Vector bounded_exp2(Vector x) {
  const Vector rounded = hn::Add(x, splat(kRounder));
  const Vector n = hn::Sub(rounded, splat(kRounder));
  const Vector fraction =
      polynomial(hn::Sub(x, n), 0.00132647238f, 0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f);
  return HWY_TARGET == HWY_AVX3 ? hn::MulByFloorPow2(fraction, n) : hn::Mul(fraction, scaled(splat(1), rounded));
}

HWY_INLINE Vector exp(Vector x) {
  // Arithmetic that underflows is slow on some processors, and masks are full of large negative numbers.
  const auto vanishes = hn::Lt(x, splat(-104.0f));
  x = at_most(hn::IfThenZeroElse(vanishes, x), splat(89.0f));
  const Vector rounded = hn::MulAdd(x, splat(kLog2E), splat(kRounder));
  const Vector n = hn::Sub(rounded, splat(kRounder));
  const Vector rest = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));
  const Vector fraction =
      polynomial(rest, 0.00138131424f, 0.00836941879f, 0.041668456f, 0.166665152f, 0.49999994f, 1.0f, 1.0f);
  if constexpr (HWY_TARGET == HWY_AVX3) return hn::IfThenZeroElse(vanishes, hn::MulByFloorPow2(fraction, n));
  // 2^n comes as two factors, so that the result can be subnormal or infinite.
  const auto exponent = hn::Sub(hn::BitCast(kInts, rounded), hn::BitCast(kInts, splat(kRounder)));
  const auto half = hn::ShiftRight<1>(exponent);
  const Vector result = hn::Mul(hn::Mul(fraction, scaled(splat(1), half)), scaled(splat(1), hn::Sub(exponent, half)));
  return hn::IfThenZeroElse(vanishes, result);
}

HWY_INLINE Vector log(Vector x) {
  const auto is_subnormal = hn::Lt(x, splat(std::numeric_limits<float>::min()));
  const Vector normal = hn::IfThenElse(is_subnormal, hn::Mul(x, splat(0x1p23f)), x);
  // normal = 2^exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const auto exponent =
      hn::ShiftRight<kFractionBits>(hn::Sub(hn::BitCast(kInts, normal), hn::BitCast(kInts, splat(0.70710678f))));
  const Vector f = hn::Sub(scaled(normal, hn::Neg(exponent)), splat(1));
  const Vector n = hn::Sub(hn::ConvertTo(kFloats, exponent), hn::IfThenElseZero(is_subnormal, splat(23)));
  // log(1 + f) = 2 atanh(s) = 2s + s * rest, and 2s = f - s * f, which keeps the leading term exact.
  const Vector s = hn::Div(f, hn::Add(f, splat(2)));
  const Vector square = hn::Mul(s, s);
  const Vector rest = hn::Mul(square, polynomial(square, 0.298721492f, 0.399775267f, 0.666667759f));
  const Vector small = hn::MulAdd(s, hn::Sub(rest, f), hn::Mul(n, splat(kLn2Low)));
  const Vector result = hn::MulAdd(n, splat(kLn2High), hn::Add(f, small));

  const Vector zero = hn::Zero(kFloats);
  const Vector at_or_below_zero =
      hn::IfThenElse(hn::Eq(x, zero), splat(-kInfinity), splat(std::numeric_limits<float>::quiet_NaN()));
  return hn::IfThenElse(hn::Gt(x, zero), hn::IfThenElse(hn::Eq(x, splat(kInfinity)), x, result), at_or_below_zero);
}

HWY_INLINE Vector tanh(Vector x) {
  const Vector size = at_most(hn::Abs(x), splat(10));
  const Vector square = hn::Mul(size, size);
  const Vector series = polynomial(square, -0.00570499059f, 0.0206390899f, -0.0537397154f, 0.133314416f, -0.333332807f);
  const Vector near = hn::MulAdd(hn::Mul(series, square), size, size);
  const Vector far =
      hn::Sub(splat(1), hn::Div(splat(2), hn::Add(bounded_exp2(hn::Mul(size, splat(2 * kLog2E))), splat(1))));
  return hn::CopySign(hn::IfThenElse(hn::Gt(size, splat(0.625f)), far, near), x);
}

HWY_INLINE Vector erf(Vector x) {
  const Vector size = at_most(hn::Abs(x), splat(4));
  const Vector series = polynomial(hn::Mul(size, size), -0.000563156325f, 0.00491759041f, -0.0267113503f, 0.11280182f,
                                   -0.376123279f, 0.128379121f);
  const Vector near = hn::MulAdd(series, size, size);

  const Vector log2_erfc =
      polynomial(size, -0.0013394102f, 0.0189109724f, -0.120781846f, -0.954442978f, -1.60490918f, -0.00585469231f);
  const Vector far = hn::Sub(splat(1), bounded_exp2(log2_erfc));
  return hn::CopySign(hn::IfThenElse(hn::Gt(size, splat(1)), far, near), x);
}

/// sin(x + QuarterTurns * pi / 2), for an x whose number of quarter turns has at most 11 bits.
template <int QuarterTurns>
HWY_INLINE Vector bounded_sine(Vector x) {
  const Vector rounded = hn::MulAdd(x, splat(0.636619772f), splat(kRounder));
  const Vector n = hn::Sub(rounded, splat(kRounder));
  // x - n * pi / 2, by Cody and Waite's method: three of the four parts of pi / 2 have exact products with n.
  const Vector coarse = hn::NegMulAdd(n, splat(0x1.f6ap-13f), hn::NegMulAdd(n, splat(0x1.921p0f), x));
  const Vector third = hn::Mul(n, splat(0x1.11p-26f));
  const Vector fine = hn::Sub(coarse, third);
  const Vector lost = hn::NegMulAdd(n, splat(0x1.68c234p-39f), hn::Sub(hn::Sub(coarse, fine), third));
  const Vector rest = hn::Add(fine, lost);

  const Vector square = hn::Mul(rest, rest);
  const Vector sine_series = polynomial(square, -0.000195138971f, 0.00833215099f, -0.166666538f);
  const Vector sine = hn::MulAdd(hn::Mul(sine_series, square), rest, rest);
  const Vector cosine = polynomial(square, 2.44315706e-05f, -0.00138873025f, 0.0416666456f, -0.5f, 1.0f);
  const auto quadrant = hn::Add(hn::BitCast(kInts, rounded), hn::Set(kInts, QuarterTurns));
  const auto is_odd = hn::RebindMask(kFloats, hn::TestBit(quadrant, hn::Set(kInts, 1)));
  const Vector sign = hn::BitCast(kFloats, hn::ShiftLeft<31>(hn::ShiftRight<1>(quadrant)));
  const Vector result = hn::Xor(hn::IfThenElse(is_odd, cosine, sine), sign);
  return QuarterTurns == 0 ? hn::IfThenElse(hn::Eq(x, hn::Zero(kFloats)), x, result) : result;  // which keeps -0
}

/// The same for any x. Large ones are rare, and go to the C library.
template <int QuarterTurns>
HWY_INLINE Vector sine(Vector x) {
  constexpr float kLargest = 3000;
  const Vector result = bounded_sine<QuarterTurns>(x);
  if (hn::AllFalse(kFloats, hn::Gt(hn::Abs(x), splat(kLargest)))) return result;
  std::array<float, kLanes> angles, results;
  store(x, angles.data());
  store(result, results.data());
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    if (std::abs(angles[lane]) > kLargest)
      results[lane] = QuarterTurns == 0 ? std::sin(angles[lane]) : std::cos(angles[lane]);
  }
  return load(results.data());
}

}  // namespace pumice::cpu::HWY_NAMESPACE

// Functions of f32 with C's edge cases.
#include "gpu/kernels/math.hpp"

#include <array>
#include <cmath>
#include <numbers>

namespace pumice::gpu {
namespace {

constexpr uint32_t kSignBit = 0x80000000;
constexpr double kPi = std::numbers::pi;

Expr bits(Expr x) { return bitcast(x, Type::kU32); }
Expr has_sign_bit(Expr x) { return bits(x) >= kSignBit; }
Expr is_finite(Expr x) { return abs(x) < INFINITY; }

// The constant term comes first.
Expr polynomial(Expr x, std::initializer_list<double> coefficients) {
  Expr sum = *std::rbegin(coefficients);
  for (auto next = std::rbegin(coefficients) + 1; next != std::rend(coefficients); ++next) sum = fma(sum, x, *next);
  return sum;
}

// x P(x^2) / Q(x^2). Each use is a minimax fit, with a relative error of 2e-8 before rounding and 4e-7 after.
Expr odd_rational(Expr x, std::initializer_list<double> p, std::initializer_list<double> q) {
  const Expr square = x * x;
  return x * polynomial(square, p) / polynomial(square, q);
}

// An odd function that rounds to 1 from `limit` on. Comparing so lets a NaN through.
Expr saturating(Expr x, double limit, Expr inside) {
  return select(abs(x) >= limit, copy_sign(Kernel::of({x}).value(1.0, Type::kF32), x), inside);
}

// The angle less the nearest multiple of pi/2, and that multiple.
struct ReducedAngle {
  Expr angle;
  Expr quadrant;
};

// Multiplies the 24-bit mantissa by the 64 bits of 2/pi that decide the product's last two integer bits and its
// fraction (Payne and Hanek). It is exact to 2^-30 of a quadrant at any magnitude, and needs no fused multiply.
ReducedAngle reduce_angle(Expr magnitude) {
  // 2/pi in words, after one of zeros for its integer part.
  constexpr std::array<uint32_t, 7> kTwoOverPi{0,          0xA2F9836E, 0x4E441529, 0xFC2757D1,
                                               0xF534DDC0, 0xDB629599, 0x3C439041};
  const Expr mantissa = (bits(magnitude) & 0x7FFFFF) | 0x800000;
  const Expr skipped = max(bits(magnitude) >> 23, 120) - 120;  // bits of the table that only add whole turns
  const auto word = [&](int ahead) {
    Expr chosen = kTwoOverPi.at(ahead);
    for (int i = 1; i <= 4; ++i) chosen = select(skipped / 32 == i, kTwoOverPi.at(i + ahead), chosen);
    return chosen;
  };
  const auto window = [&](int ahead) {
    return (word(ahead) << (skipped % 32)) | ((word(ahead + 1) >> 1) >> (31 - skipped % 32));
  };
  const Expr low = window(1);
  const Expr carried = (mantissa >> 16) * (low >> 16) + (((mantissa & 0xFFFF) * (low >> 16)) >> 16) +
                       (((mantissa >> 16) * (low & 0xFFFF)) >> 16);
  const Expr turns = mantissa * window(0) + carried + 1;  // quadrants, with 30 bits of fraction
  const Expr quadrant = (turns + (1 << 29)) >> 30;
  const Expr rest = convert(bitcast(turns - (quadrant << 30), Type::kI32), Type::kF32) * (kPi / 2 / (1 << 30));
  const Expr is_small = magnitude < kPi / 4;
  return {select(is_small, magnitude, rest), select(is_small, 0, quadrant)};
}

// sin(|x| + quarter_turns * pi/2), by Taylor's series, which are good to 3e-8 within pi/4.
Expr shifted_sine(Expr x, int quarter_turns) {
  const auto [angle, reduced_by] = reduce_angle(abs(x));
  const Expr quadrant = reduced_by + quarter_turns;
  const Expr square = angle * angle;
  const Expr sine = angle * polynomial(square, {1, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880});
  const Expr cosine = polynomial(square, {1, -1.0 / 2, 1.0 / 24, -1.0 / 720, 1.0 / 40320});
  const Expr value = select((quadrant & 1) == 0, sine, cosine);
  return select(is_finite(x), select((quadrant & 2) == 0, value, -value), NAN);
}

}  // namespace

Expr copy_sign(Expr magnitude, Expr sign) {
  return bitcast((bits(magnitude) & ~kSignBit) | (bits(sign) & kSignBit), Type::kF32);
}

// One step of Newton's method. The operands first move away from the ends of the range, where the reciprocal, the
// residual or the correction would be flushed to zero.
Expr divide(Expr a, Expr b) {
  const bool is_f32 = a.type() == Type::kF32;
  const double lift = is_f32 ? 0x1p48 : 0x1p106;  // twice the bits of precision
  const double far = is_f32 ? 0x1p64 : 0x1p512;
  const auto number = [&](double value) { return Kernel::of({a}).value(value, a.type()); };
  const Expr is_lifted = abs(a) < 0x1p-20;
  const Expr b_factor = select(abs(b) >= far, number(1 / lift), select(abs(b) < 1 / far, number(lift), 1.0));
  a = select(is_lifted, a * lift, a);
  b = b * b_factor;
  const Expr quotient = a / b;
  const Expr refined = fma(Kernel::apply(Op::kResidual, {a, quotient, b}), 1.0 / b, quotient);
  return select(is_finite(refined) & (quotient != 0.0), refined, quotient) *
         select(is_lifted, b_factor * (1 / lift), b_factor);
}

// Long division of the mantissas, eight bits at a time.
Expr remainder(Expr a, Expr b) {
  Kernel& k = Kernel::of({a});
  const auto exponent = [](Expr x) { return max(bits(abs(x)) >> 23, 1); };
  const auto mantissa = [&](Expr x) { return bits(abs(x)) - ((exponent(x) - 1) << 23); };
  const Expr divisor = max(mantissa(b), 1);
  const Expr gap = max(exponent(a), exponent(b)) - exponent(b);
  const Var rest = k.var(mantissa(a) % divisor);
  k.loop(0, gap, 8, [&](Expr done) { rest = (rest << min(gap - done, 8)) % divisor; });
  const Expr scaled = convert(rest, Type::kF32) * 0x1p-23 * bitcast(exponent(b) << 23, Type::kF32);
  const Expr is_defined = is_finite(a) & (abs(b) > 0.0);
  return select(is_defined, select(abs(a) < abs(b), a, copy_sign(scaled, a)), NAN);
}

// Near 1 the device's logarithm promises only an absolute error, so there it is 2 artanh((x - 1) / (x + 1)).
Expr log(Expr x) {
  const Expr ratio = (x - 1.0) / (x + 1.0);
  const Expr series = ratio * polynomial(ratio * ratio, {2, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9});
  const Expr ordinary = select(abs(x - 1.0) < 0.3, series, Kernel::apply(Op::kLog, {x}));
  return select(x > 0.0, select(is_finite(x), ordinary, x), select(x == 0.0, -INFINITY, NAN));
}

Expr pow(Expr x, Expr y) {
  // Small whole exponents go by squaring, which is exact wherever the result is.
  constexpr int kExactBits = 6;
  const Expr is_whole = floor(y) == y;
  const Expr is_small = is_whole & (abs(y) < 1 << kExactBits);
  const Expr count = convert(select(is_small, abs(y), 0.0), Type::kU32);
  Expr product = select((count & 1) == 0, 1.0, abs(x));
  Expr square = abs(x);
  for (int bit = 1; bit < kExactBits; ++bit) {
    square = square * square;
    product = select((count & (1 << bit)) == 0, product, product * square);
  }
  const Expr general = select(abs(x) == 1.0, 1.0, exp(y * log(abs(x))));
  const Expr magnitude =
      select(is_small, select(y < 0.0, divide(Kernel::of({x}).value(1.0, Type::kF32), product), product), general);
  const Expr is_odd = is_whole & (floor(y * 0.5) * 2.0 != y);
  const Expr is_complex = (x < 0.0) & is_finite(x) & ~is_whole;
  return select(is_complex, NAN, select(is_odd & has_sign_bit(x), -magnitude, magnitude));
}

Expr tanh(Expr x) {
  return saturating(x, 8.3,
                    odd_rational(x, {0.999999979, 0.133797216, 0.00349403875, 2.05835451e-05, 1.33191508e-08},
                                 {1, 0.467130368, 0.0258710895, 0.000328309947, 7.76205375e-07}));
}

// The same two fits as on the CPU. Beyond 1 it is 1 - erfc(x), which rounds only once: GELU's tail is made of that bit.
Expr erf(Expr x) {
  const Expr series =
      polynomial(x * x, {0.128379121, -0.376123279, 0.11280182, -0.0267113503, 0.00491759041, -0.000563156325});
  const Expr log_erfc = polynomial(
      abs(x), {-0.004058163468, -1.112438273, -0.6615694592, -0.08371959602, 0.0131080872, -0.0009284084037});
  // The second fit keeps falling past its range, so it saturates by itself.
  return select(abs(x) > 1.0, copy_sign(1.0 - exp(log_erfc), x), fma(series, x, x));
}

Expr sin(Expr x) { return bitcast(bits(shifted_sine(x, 0)) ^ (bits(x) & kSignBit), Type::kF32); }
Expr cos(Expr x) { return shifted_sine(x, 1); }

Expr atan2(Expr y, Expr x) {
  const Expr is_steep = abs(y) > abs(x);
  const Expr small = select(is_steep, abs(x), abs(y));
  const Expr large = select(is_steep, abs(y), abs(x));
  // The quotient of two zeros or two infinities would be NaN.
  const Expr slope = select(small == large, select(large == 0.0, 0.0, 1.0), divide(small, large));
  const Expr acute =
      odd_rational(slope, {0.99999998, 0.898399547, 0.1376141}, {1, 1.23173083, 0.348224355, 0.0123779286});
  const Expr first_quadrant = select(is_steep, kPi / 2 - acute, acute);
  return copy_sign(select(has_sign_bit(x), kPi - first_quadrant, first_quadrant), y);
}

}  // namespace pumice::gpu

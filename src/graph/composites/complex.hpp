// Complex arithmetic on pairs of real tensors.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

struct Complex {
  Value real;
  Value imaginary;
};

inline Complex operator-(const Complex& z) { return {-z.real, -z.imaginary}; }
inline Complex operator+(const Complex& a, const Complex& b) { return {a.real + b.real, a.imaginary + b.imaginary}; }
inline Complex conjugate(const Complex& z) { return {z.real, -z.imaginary}; }
Complex operator*(const Complex& a, const Complex& b);
Complex select(Value condition, const Complex& a, const Complex& b);

// None of these overflows on the way to a result that is finite. Branches are the principal ones, and as in C the sign
// of a zero tells which side of a cut it is on.
Complex operator/(const Complex& a, const Complex& b);
Complex reciprocal(const Complex& z);
Value abs(const Complex& z);
/// z / |z|, or 0.
Complex sign(const Complex& z);
Complex sqrt(const Complex& z);
Complex exp(const Complex& z);
Complex expm1(const Complex& z);
Complex log(const Complex& z);
Complex log1p(const Complex& z);
Complex power(const Complex& base, const Complex& exponent);
Complex logistic(const Complex& z);

Complex sin(const Complex& z);
Complex cos(const Complex& z);
Complex tan(const Complex& z);
Complex sinh(const Complex& z);
Complex cosh(const Complex& z);
Complex tanh(const Complex& z);
Complex asin(const Complex& z);
Complex acos(const Complex& z);
Complex atan(const Complex& z);
Complex asinh(const Complex& z);
Complex acosh(const Complex& z);
Complex atanh(const Complex& z);
Complex atan2(const Complex& y, const Complex& x);

}  // namespace pumice

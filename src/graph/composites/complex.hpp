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

// None of these overflows on the way to a result that is finite. Branches are the principal ones.
Complex operator/(const Complex& a, const Complex& b);
Value abs(const Complex& z);
Complex sqrt(const Complex& z);
Complex exp(const Complex& z);
Complex log(const Complex& z);
Complex power(const Complex& base, const Complex& exponent);
Complex sin(const Complex& z);
Complex cos(const Complex& z);
Complex tanh(const Complex& z);

}  // namespace pumice

// Discrete Fourier transforms, as matmuls: a short one is a single matmul, and a long one is split into short ones as
// by Cooley and Tukey. That is more arithmetic than a radix of 2 needs, but in few kernels, and the fastest.
#include "graph/composites/fourier.hpp"

#include <bit>
#include <cmath>
#include <functional>
#include <numbers>

#include "base/check.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

// The frames of audio models are no longer than this.
constexpr int64_t kMaxDirectLength = 512;
// The tables of a longer transform take over a gigabyte to compute.
constexpr int64_t kMaxLength = int64_t{1} << 24;

Complex each(const Complex& z, const std::function<Value(Value)>& function) {
  return {function(z.real), function(z.imaginary)};
}

// exp(-2 pi i turns(row, column) / period)
Complex phases(Value like, int64_t rows, int64_t columns, int64_t period, int64_t (*turns)(int64_t, int64_t)) {
  std::vector<double> cosines;
  std::vector<double> sines;
  for (int64_t index = 0; index < rows * columns; ++index) {
    const int64_t part = turns(index / columns, index % columns) % period;
    const double angle = -2 * std::numbers::pi * static_cast<double>(part) / static_cast<double>(period);
    cosines.push_back(std::cos(angle));
    sines.push_back(2 * part % period == 0 ? 0 : std::sin(angle));  // so that what must be real is exactly so
  }
  return {like.builder().constant(Literal::of_reals(like.dtype(), {rows, columns}, cosines)),
          like.builder().constant(Literal::of_reals(like.dtype(), {rows, columns}, sines))};
}

Complex roots(Value like, int64_t rows, int64_t columns, int64_t period) {
  return phases(like, rows, columns, period, [](int64_t row, int64_t column) { return row * column; });
}

Complex forward(const Complex& z);

// Bluestein's way for a prime length: a convolution with a chirp, done at a length that does split.
Complex by_chirps(const Complex& z, int64_t length) {
  const auto padded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * length - 1)));
  const Complex chirp = each(phases(z.real, 1, length, 2 * length, [](int64_t, int64_t n) { return n * n; }), flat);
  const Complex filter = each(conjugate(chirp), [&](Value half) {
    return concat({pad_or_crop(half, 0, 0, padded - 2 * length + 1), reverse(slice(half, 0, {1, length - 1}), 0)}, 0);
  });
  const Complex signal = each(z * chirp, [&](Value x) { return pad_or_crop(x, 1, 0, padded - length); });
  const Complex product = forward(signal) * forward(each(filter, [](Value x) { return with_rank(x, 2); }));
  return each(fourier_transform(product, 1, true), [&](Value x) { return slice(x, 1, {0, length}); }) * chirp;
}

// Of [rows, length].
Complex forward(const Complex& z) {
  const int64_t length = Builder::require_static(z.real.size(1));
  require<UnsupportedError>(length <= kMaxLength, "a Fourier transform is at most {} long", kMaxLength);
  if (length <= kMaxDirectLength) {
    const auto [cosines, sines] = roots(z.real, length, length, length);
    return {matmul(z.real, cosines) - matmul(z.imaginary, sines), matmul(z.real, sines) + matmul(z.imaginary, cosines)};
  }
  auto inner = static_cast<int64_t>(std::sqrt(length));
  while (length % inner != 0) --inner;
  if (inner == 1) return by_chirps(z, length);
  const int64_t outer = length / inner;
  const Size rows = z.real.size(0);
  const auto swapped = [&](const Complex& y, int64_t slow, int64_t fast) {
    return each(y, [&](Value x) { return swap_axes(reshape(x, {rows, slow, fast}), 1, 2); });
  };
  const Complex first = fourier_transform(swapped(z, outer, inner), 2, false) * roots(z.real, inner, outer, length);
  const Complex second = fourier_transform(swapped(first, inner, outer), 2, false);
  return each(swapped(second, outer, inner), [&](Value x) { return reshape(x, {rows, length}); });
}

}  // namespace

Complex fourier_transform(const Complex& z, int axis, bool is_inverse) {
  if (element_count(z.real.shape()) == 0) return z;
  if (is_inverse) {
    const Value length = z.real.builder().size_scalar(z.real.dtype(), z.real.size(axis));
    return each(conjugate(fourier_transform(conjugate(z), axis, false)), [&](Value x) { return x / length; });
  }
  const Shape shape = move_axis(z.real, axis, -1).shape();
  const Complex rows = each(z, [&](Value x) { return merge_axes(move_axis(x, axis, -1), 0, x.rank() - 1); });
  return each(forward(rows), [&](Value x) { return move_axis(reshape(x, shape), -1, axis); });
}

Complex real_fourier_transform(Value x, int axis) {
  const int64_t length = Builder::require_static(x.size(axis));
  const int64_t kept = length / 2 + 1;
  if (length <= kMaxDirectLength)
    return each(roots(x, length, kept, length),
                [&](Value table) { return move_axis(matmul(move_axis(x, axis, -1), table), -1, axis); });
  const Complex all = fourier_transform({x, broadcast_to(scalar_like(x, 0), x.shape())}, axis, false);
  return each(all, [&](Value part) { return slice(part, axis, {0, kept}); });
}

// Each frequency that has a mirror image stands for that too, and only the real part of the sum is wanted.
Value inverse_real_fourier_transform(const Complex& z, int axis, int64_t length) {
  axis = z.real.axis(axis);
  const Value frequency = positions(z.real, axis);
  const Value is_mirrored = (frequency > 0) & (frequency * 2 < static_cast<double>(length));
  const Complex doubled{select(is_mirrored, z.real * 2, z.real), select(is_mirrored, z.imaginary * 2, 0)};
  return fourier_transform(each(doubled, [&](Value x) { return pad_or_crop(x, axis, 0, length - x.size(axis)); }), axis,
                           true)
      .real;
}

}  // namespace pumice

// Signal processing: windows, filter banks and Fourier transforms.
#include <cmath>
#include <numbers>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/windows.hpp"

namespace pumice::onnx {
namespace {

// A transform is a product with a matrix of this many rows and columns at most, or is made of such transforms.
constexpr int64_t kMaxTransformLength = 2048;
constexpr int64_t kMaxTableElements = int64_t{1} << 24;
constexpr double kTurn = 2 * std::numbers::pi;

Value table(const Call& call, Integers shape, const std::vector<double>& values) {
  return call.builder().constant(
      Literal::of_reals(call.dtype("output_datatype", DType::kF32), std::move(shape), values));
}

std::vector<double> zeros(const Integers& shape) {
  for (const int64_t size : shape) require<ModelError>(size >= 0, "a size is negative");
  const int64_t count = element_count(to_shape(shape)).constant();
  require<UnsupportedError>(count <= kMaxTableElements, "the result has over {} elements", kMaxTableElements);
  return std::vector<double>(count);
}

// a - b cos(t) + c cos(2 t)
Value cosine_window(const Call& call, double a, double b, double c) {
  const int64_t size = call.constant_integer(0);
  std::vector<double> values = zeros({size});
  const double step = kTurn / static_cast<double>(call.flag("periodic", true) ? size : size - 1);
  for (int64_t i = 0; i < size; ++i)
    values[i] = a - b * std::cos(step * static_cast<double>(i)) + c * std::cos(2 * step * static_cast<double>(i));
  return table(call, {size}, values);
}

Value hamming_window(const Call& call) {
  if (call.opset() < 29) return cosine_window(call, 25.0 / 46, 21.0 / 46, 0);
  return cosine_window(call, call.real("alpha", 0.54F), call.real("beta", 0.46F), 0);
}

Value mel_weight_matrix(const Call& call) {
  const int64_t bands = call.constant_integer(0);
  const int64_t length = call.constant_integer(1);
  require<ModelError>(length >= 0, "the length of the transform is {}", length);
  const int64_t bins = length / 2 + 1;
  std::vector<double> values = zeros({bins, bands});
  const double rate = call.constant_real(2);
  const auto to_mel = [](double hertz) { return 2595 * std::log10(1 + hertz / 700); };
  const double lowest = to_mel(call.constant_real(3));
  const double step = (to_mel(call.constant_real(4)) - lowest) / static_cast<double>(bands + 2);
  const auto bin_of = [&](int64_t edge) {
    const double hertz = 700 * (std::pow(10, (lowest + step * static_cast<double>(edge)) / 2595) - 1);
    return std::floor((static_cast<double>(length) + 1) * hertz / rate);
  };
  for (int64_t band = 0; band < bands; ++band) {
    const double left = bin_of(band);
    const double peak = bin_of(band + 1);
    const double right = bin_of(band + 2);
    for (int64_t index = 0; index < bins; ++index) {
      const auto bin = static_cast<double>(index);
      double& weight = values[index * bands + band];
      if (bin == peak) weight = 1;
      if (bin > left && bin < peak) weight = (bin - left) / (peak - left);
      if (bin > peak && bin < right) weight = (right - bin) / (right - peak);
    }
  }
  return table(call, {bins, bands}, values);
}

// Exact at right angles, so that a bin which must be real has no noise whose sign would decide its phase.
double cosine_of(double turns) { return std::abs(std::fmod(turns, 0.5)) == 0.25 ? 0 : std::cos(kTurn * turns); }

Value fourier_transform(Value x, int64_t length, bool is_inverse, bool is_one_sided);

// One step of Cooley and Tukey's method: complex samples as a matrix, with transforms down it and then across it.
Value factored_transform(Value x, bool is_inverse) {
  const int64_t length = x.size(-2).constant();
  auto rows = static_cast<int64_t>(std::sqrt(length));
  while (length % rows != 0) --rows;
  require<UnsupportedError>(rows > 1, "the length of the transform has the prime factor {}; the most is {}", length,
                            kMaxTransformLength);
  const int64_t columns = length / rows;
  std::vector<double> turns = zeros({2, columns, rows});
  for (int64_t i = 0; i < length; ++i) {
    const int64_t exponent = (i / rows) * (i % rows);
    const double angle = kTurn * static_cast<double>(exponent) / static_cast<double>(is_inverse ? length : -length);
    turns[i] = std::cos(angle);
    turns[length + i] = std::sin(angle);
  }
  const Value twiddles = x.builder().constant(Literal::of_reals(x.dtype(), {2, columns, rows}, turns));
  const Value down = fourier_transform(swap_axes(split_axis(x, -2, {rows, columns}), -3, -2), rows, is_inverse, false);
  const auto term = [&](int part, int factor) { return take(down, -1, part) * take(twiddles, 0, factor); };
  const Value turned = stack({term(0, 0) - term(1, 1), term(0, 1) + term(1, 0)}, x.rank());
  return reshape(swap_axes(fourier_transform(swap_axes(turned, -3, -2), columns, is_inverse, false), -3, -2),
                 x.shape());
}

// Transforms [..., samples, 1 or 2], which is cut or padded with zeros to suit `length`.
Value fourier_transform(Value x, int64_t length, bool is_inverse, bool is_one_sided) {
  require<ModelError>(length > 0 && length <= kMaxElements, "the length of the transform is {}", length);
  const int64_t parts = Builder::require_static(x.size(-1));
  require<ModelError>(parts == 1 || parts == 2, "the last axis of {} must hold a real or a complex number", x.type());
  const bool gives_reals = is_inverse && is_one_sided;
  const int64_t inputs = gives_reals ? length / 2 + 1 : length;
  const int64_t outputs = is_one_sided && !is_inverse ? length / 2 + 1 : length;
  const int64_t output_parts = gives_reals ? 1 : 2;
  if (length > kMaxTransformLength) {
    Value whole = pad_or_crop(pad_or_crop(widen(x), -1, 0, 2 - parts), -2, 0, inputs - x.size(-2));
    if (gives_reals) {
      const Value conjugate = x.builder().constant(Literal::of_reals(whole.dtype(), {2}, std::array{1.0, -1.0}));
      whole = concat({whole, reverse(slice(whole, -2, {1, length - inputs, 1}), -2) * conjugate}, -2);
    }
    Value y = factored_transform(whole, is_inverse);
    if (parts == 1) {  // The bins that must be real are made exactly so, as a single product makes them.
      const Value bin = positions(y, -2);
      const Value is_real = equal(bin, 0) | equal(bin, static_cast<double>(length) - bin);
      y = select(is_real & equal(positions(y, -1), 1), 0, y);
    }
    return cast(slice(slice(y, -2, {0, outputs, 1}), -1, {0, output_parts, 1}), x.dtype());
  }

  std::vector<double> matrix;
  for (int64_t row = 0; row < inputs * parts; ++row) {
    const int64_t sample = row / parts;
    double weight = is_inverse ? 1 / static_cast<double>(length) : 1;
    if (gives_reals && sample != 0 && 2 * sample != length) weight *= 2;  // it stands for its conjugate too
    for (int64_t column = 0; column < outputs * output_parts; ++column) {
      // An imaginary input is a quarter turn ahead, and an imaginary output a quarter turn behind.
      const double turns = static_cast<double>(sample * (column / output_parts) % length) /
                           static_cast<double>(is_inverse ? length : -length);
      matrix.push_back(weight * cosine_of(turns + 0.25 * static_cast<double>(row % parts - column % output_parts)));
    }
  }
  const Value wide = merge_axes(pad_or_crop(widen(x), -2, 0, inputs - x.size(-2)), x.rank() - 2, x.rank());
  const Value factors =
      x.builder().constant(Literal::of_reals(wide.dtype(), {inputs * parts, outputs * output_parts}, matrix));
  return cast(split_axis(matmul(wide, factors), -1, {outputs, output_parts}), x.dtype());
}

Value dft(const Call& call) {
  const Value x = call[0];
  require_float(x);
  const int axis = x.axis(call.has(2) ? call.constant_integer(2) : call.integer("axis", call.opset() < 20 ? 1 : -2));
  require<ModelError>(axis < x.rank() - 1, "the last axis holds the parts of a number, and cannot be transformed");
  const bool is_inverse = call.flag("inverse");
  const bool is_one_sided = call.flag("onesided");
  const Size natural = is_inverse && is_one_sided ? 2 * (x.size(axis) - 1) : x.size(axis);
  const int64_t length = Builder::require_static(call.has(1) ? call.size(1) : natural);
  return move_axis(fourier_transform(move_axis(x, axis, -2), length, is_inverse, is_one_sided), -2, axis);
}

Value stft(const Call& call) {
  const Value signal =
      call[0].rank() == 2 ? unsqueeze(call[0], {2}) : call.ranked(0, 3);  // PyTorch leaves out the last axis
  require_float(signal);
  const Size natural = call.has(2) ? call.ranked(2, 1).size(0) : signal.size(1);
  const int64_t length = Builder::require_static(call.has(3) ? call.size(3) : natural);
  const WindowAxis frame{.size = length, .stride = call.constant_integer(1)};
  require<ModelError>(frame.stride > 0 && length > 0 && length <= kMaxElements,
                      "a frame's step and length must be positive");
  Value frames = gather(signal, window_taps(call.builder(), frame, signal.size(1)), 1, op::Gather::Bounds::kClamped);
  if (call.has(2)) frames = frames * reshape(call[2], {length, 1});
  return fourier_transform(frames, length, false, call.flag("onesided", true));
}

constexpr std::string_view kShort = "a length with no prime factor over 2048, compiled for each length";

constexpr Operator kOperators[] = {
    {"BlackmanWindow", 1, [](const Call& call) { return cosine_window(call, 0.42, 0.5, 0.08); }},
    {"DFT", 3, dft, kShort},
    {"HammingWindow", 1, hamming_window},
    {"HannWindow", 1, [](const Call& call) { return cosine_window(call, 0.5, 0.5, 0); }},
    {"MelWeightMatrix", 5, mel_weight_matrix},
    {"STFT", 4, stft, kShort},
};

}  // namespace

OperatorSection signal_operators() { return {"Signals", kOperators}; }

}  // namespace pumice::onnx

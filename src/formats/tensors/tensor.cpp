// A tensor in host memory, as files hold them.
#include "formats/tensors/tensor.hpp"

#include <cmath>
#include <utility>

#include "base/check.hpp"
#include "base/small_types.hpp"

namespace pumice::formats {
namespace {

bool is_negative(Scalar value) { return value.real() < 0; }

/// `value` in the integer or boolean type `dtype`.
Scalar exactly(Scalar value, DType dtype) {
  if (is_float(held_type(value.dtype()))) {
    const double real = value.real();
    require<InputError>(std::isfinite(real) && real == std::trunc(real),
                        "expected {} elements, but {} is not an integer", dtype, text_of(value));
    const Scalar result = Scalar::of_real(dtype, real);
    // As a double, the highest 64-bit integer rounds up to the first value that is out of range.
    const double end = Scalar::highest(dtype).real() + 1;
    if (result.real() == real && real < end) return result;
  } else {
    const Scalar result = Scalar::of_integer(dtype, value.integer());
    if (result.integer() == value.integer() && is_negative(result) == is_negative(value)) return result;
  }
  fail<InputError>("{} is out of range for {}, which holds {} to {}", text_of(value), dtype,
                   text_of(Scalar::lowest(dtype)), text_of(Scalar::highest(dtype)));
}

}  // namespace

std::string text_of(Scalar value) {
  if (value.dtype() == DType::kBool) return value.bits() != 0 ? "true" : "false";
  if (is_unsigned_integer(value.dtype())) return fmt::to_string(value.bits());
  if (is_integer(value.dtype())) return fmt::to_string(value.integer());
  return value.dtype() == DType::kF64 ? fmt::to_string(value.real()) : fmt::to_string(static_cast<float>(value.real()));
}

Tensor convert(Tensor tensor, DType dtype) {
  if (tensor.dtype == dtype) return tensor;
  std::vector<std::byte> bytes(tensor.size() * size_of(dtype));
  for (size_t index = 0; index < tensor.size(); ++index) {
    const Scalar value = tensor.at(index);
    const Scalar result = is_float(held_type(dtype)) ? Scalar::of_real(dtype, value.real()) : exactly(value, dtype);
    result.store(bytes.data() + index * size_of(dtype));
  }
  tensor.dtype = dtype;
  tensor.bytes = std::move(bytes);
  return tensor;
}

}  // namespace pumice::formats

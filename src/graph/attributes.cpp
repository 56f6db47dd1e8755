// What the readers of attributes share: names, and the checks that the type rules leave out.
#include "graph/attributes.hpp"

#include <algorithm>

#include "base/integers.hpp"

namespace pumice {

bool is_consistent(const QuantizedLiteral& literal) {
  const auto& [code, shape, codes, scaling, dtype, block_type] = literal;
  const bool is_byte = code == DType::kU8 || code == DType::kI8;
  if (!(is_small(code) || is_byte) || shape.empty() || shape.size() > kMaxRank || size_of(codes.dtype()) != 1)
    return false;
  if (std::ranges::any_of(shape, [](int64_t size) { return size <= 0; })) return false;
  const int64_t count = element_count(to_shape(shape)).constant();
  if (block_type != nullptr) {
    return codes.dtype() == DType::kU8 && !scaling && arithmetic_type(dtype) == DType::kF32 &&
           shape.back() % block_type->elements == 0 && count <= kMaxElements &&
           std::ssize(codes.bytes()) == count / block_type->elements * block_type->bytes;
  }
  if (std::ssize(codes.bytes()) != packed_bytes(code, count)) return false;
  if (!scaling) return dtype == code || dtype == held_type(code) || is_float(dtype);

  if (!is_integer(held_type(code)) || arithmetic_type(dtype) != DType::kF32) return false;
  if (scaling->block.size() != shape.size() || !is_float(scaling->scales.dtype())) return false;
  size_t boxes = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (scaling->block[axis] <= 0 || scaling->block[axis] > kWholeAxis) return false;
    boxes *= ceil_div(shape[axis], scaling->block[axis]);
  }
  return scaling->scales.size() == boxes && (scaling->zero_points.size() == 1 || scaling->zero_points.size() == boxes);
}

std::optional<DType> dtype_named(std::string_view name) {
  for (int code = 0; code <= static_cast<int>(DType::kF8E8M0); ++code) {
    if (name_of(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  return std::nullopt;
}

std::optional<ScalarOp> scalar_op_named(std::string_view name) {
  for (int code = 0; code <= static_cast<int>(ScalarOp::kSelect); ++code) {
    if (info(static_cast<ScalarOp>(code)).name == name) return static_cast<ScalarOp>(code);
  }
  return std::nullopt;
}

}  // namespace pumice

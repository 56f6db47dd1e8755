// The scalar operations that elementwise nodes apply, and the ways to reduce.
#include "graph/scalar_op.hpp"

#include <array>

namespace pumice {
namespace {

constexpr bool is_anything(DType /*dtype*/) { return true; }
constexpr bool is_number(DType dtype) { return dtype != DType::kBool; }
constexpr bool is_bits(DType dtype) { return !is_float(dtype); }

// In the order of ScalarOp.
constexpr auto kInfo = std::to_array<ScalarOpInfo>({
    {"cast", 1, is_anything, false, 1},
    {"bitcast", 1, is_number, false, 1},
    {"neg", 1, is_number, false, 1},
    {"abs", 1, is_number, false, 1},
    {"not", 1, is_bits, false, 1},
    {"floor", 1, is_float, false, 1},
    {"ceil", 1, is_float, false, 1},
    {"round", 1, is_float, false, 1},
    {"sqrt", 1, is_float, false, 4},
    {"exp", 1, is_float, false, 10},
    {"log", 1, is_float, false, 10},
    {"sin", 1, is_float, false, 12},
    {"cos", 1, is_float, false, 12},
    {"tanh", 1, is_float, false, 12},
    {"erf", 1, is_float, false, 12},
    {"add", 2, is_number, false, 1},
    {"sub", 2, is_number, false, 1},
    {"mul", 2, is_number, false, 1},
    {"div", 2, is_number, false, 4},
    {"rem", 2, is_number, false, 6},
    {"pow", 2, is_float, false, 20},
    {"atan2", 2, is_float, false, 20},
    {"min", 2, is_number, false, 1},
    {"max", 2, is_number, false, 1},
    {"and", 2, is_bits, false, 1},
    {"or", 2, is_bits, false, 1},
    {"xor", 2, is_bits, false, 1},
    {"shift_left", 2, is_integer, false, 1},
    {"shift_right", 2, is_integer, false, 1},
    {"equal", 2, is_anything, true, 1},
    {"less", 2, is_number, true, 1},
    {"less_equal", 2, is_number, true, 1},
    {"select", 3, is_anything, false, 1},
});
static_assert(kInfo.size() == static_cast<size_t>(ScalarOp::kSelect) + 1);

}  // namespace

const ScalarOpInfo& info(ScalarOp op) { return kInfo.at(static_cast<size_t>(op)); }

Scalar identity_of(ScalarOp op, DType dtype) {
  if (op == ScalarOp::kMin) return Scalar::highest(dtype);
  if (op == ScalarOp::kMax) return Scalar::lowest(dtype);
  return Scalar::of_integer(dtype, op == ScalarOp::kMul ? 1 : 0);
}

}  // namespace pumice

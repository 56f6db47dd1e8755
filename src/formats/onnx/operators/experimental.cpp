// Operators that ONNX once had as experiments, and that old model zoos and converters from Core ML and Caffe still use.
#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

// The border is (left, top, right, bottom). A `scale`, which is a height and a width, stands in for its last two.
Value crop(const Call& call) {
  const Value x = call.ranked(0, 4);
  const Shape border = to_shape(call.integers("border"));
  require<ModelError>(border.size() == 4, "the border has {} values, but must have 4", border.size());
  Shape sizes = to_shape(call.integers("scale", Integers()));
  if (sizes.empty()) sizes = {x.size(2) - border[1] - border[3], x.size(3) - border[0] - border[2]};
  require<ModelError>(sizes.size() == 2, "the scale has {} values, but must have 2", sizes.size());
  return slice(slice(x, 2, {border[1], sizes[0], 1}), 3, {border[0], sizes[1], 1});
}

Value scale_image(const Call& call) {
  const Value x = widen(call.ranked(0, 4));
  const std::vector<double> bias = call.reals("bias", std::vector<double>{0});
  const Value offsets = call.builder().constant(Literal::of_reals(x.dtype(), {std::ssize(bias), 1, 1}, bias));
  return cast(x * call.real("scale", 1) + broadcast_to(offsets, x.shape()), call[0].dtype());
}

constexpr Operator kOperators[] = {
    {"Affine", 1, [](const Call& call) { return call[0] * call.real("alpha", 1) + call.real("beta", 0); }},
    {"Crop", 1, crop},
    {"ImageScaler", 1, scale_image},
    {"ParametricSoftplus", 1,
     [](const Call& call) { return call.real("alpha") * softplus(call[0] * call.real("beta")); }},
    {"Scale", 1, [](const Call& call) { return call[0] * call.real("scale", 1); }},
    {"ScaledTanh", 1, [](const Call& call) { return call.real("alpha") * tanh(call[0] * call.real("beta")); }},
};

}  // namespace

OperatorSection experimental_operators() { return {"Former experiments", kOperators}; }

}  // namespace pumice::onnx

// Operators that draw random numbers.
#include "graph/composites/random.hpp"

#include <bit>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/scope.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

RandomStream stream_of(const Call& call, bool has_integer_seed = false) {
  RandomStream stream{.seed = {}, .name = call.scope().next_stream()};
  if (call.attribute("seed")) {
    stream.seed = has_integer_seed ? static_cast<uint32_t>(call.integer("seed"))
                                   : std::bit_cast<uint32_t>(static_cast<float>(call.real("seed")));
  }
  return stream;
}

// Of the input if there is one, and else of the attributes.
TensorType drawn_type(const Call& call) {
  const TensorType type = call.has(0) ? TensorType{call.dtype("dtype", call[0].dtype()), call[0].shape()}
                                      : TensorType{call.dtype("dtype", DType::kF32), to_shape(call.integers("shape"))};
  require<ModelError>(is_float(type.dtype), "it is to draw {}, but can only draw floats", type.dtype);
  return type;
}

Value uniform(const Call& call) {
  const auto [dtype, shape] = drawn_type(call);
  const Value fraction = cast(random_uniform(call.builder(), shape, stream_of(call)), arithmetic_type(dtype));
  return cast(fraction * (call.real("high", 1) - call.real("low", 0)) + call.real("low", 0), dtype);
}

Value normal(const Call& call) {
  const auto [dtype, shape] = drawn_type(call);
  const Value standard = cast(random_normal(call.builder(), shape, stream_of(call)), arithmetic_type(dtype));
  return cast(standard * call.real("scale", 1) + call.real("mean", 0), dtype);
}

Value bernoulli(const Call& call) {
  const Value chance = widen(call[0]);
  const Value drawn = cast(random_uniform(call.builder(), chance.shape(), stream_of(call)), chance.dtype());
  return cast(drawn < chance, call.dtype("dtype", call[0].dtype()));
}

// A sample is the first class whose running weight passes a draw. A class of no weight is never that one.
Value multinomial(const Call& call) {
  require_float(call[0]);
  const Value logits = unsqueeze(cast(call.ranked(0, 2), DType::kF32), {1});
  const Value weights = exp(logits - reduce(ScalarOp::kMax, logits, {2}));
  const Value totals = select(weights > 0, accumulate(ScalarOp::kAdd, weights, 2), -1);
  const Value drawn =
      random_uniform(call.builder(), {logits.size(0), call.integer("sample_size", 1), 1}, stream_of(call)) *
      reduce(ScalarOp::kMax, totals, {2});
  const Value last = index_scalar(call.builder(), logits.size(2) - 1);
  const Value chosen = reduce(ScalarOp::kMin, select(totals >= drawn, positions(totals, 2), last), {2});
  return cast(squeeze(chosen, {2}), call.dtype("dtype", DType::kI32));
}

Items dropout(const Call& call) {
  const Value x = call[0];
  const DType mask_type = call.opset() < 10 ? x.dtype() : DType::kBool;
  const bool is_training = call.opset() < 7 ? !call.flag("is_test") : call.has(2) && call.constant_real(2) != 0;
  if (!is_training) return {x, broadcast_to(call.builder().scalar(mask_type, 1), x.shape())};
  const Value ratio =
      call.has(1) ? cast(call.scalar(1), DType::kF32) : call.builder().scalar(DType::kF32, call.real("ratio", 0.5));
  const Value is_kept = random_uniform(call.builder(), x.shape(), stream_of(call, true)) >= ratio;
  const Value wide = widen(x);
  return {cast(select(is_kept, wide / (1 - cast(ratio, wide.dtype())), 0), x.dtype()), cast(is_kept, mask_type)};
}

constexpr Operator kOperators[] = {
    {"Bernoulli", 1, bernoulli},       {"Dropout", 3, dropout},         {"Multinomial", 1, multinomial},
    {"RandomNormal", 0, normal},       {"RandomNormalLike", 1, normal}, {"RandomUniform", 0, uniform},
    {"RandomUniformLike", 1, uniform},
};

}  // namespace

OperatorSection random_operators() { return {"Random numbers", kOperators}; }

}  // namespace pumice::onnx

// What the models of ai.onnx.ml share: rows of features on the way in, and scores and labels on the way out.
#include "formats/onnx/operators/scores.hpp"

#include <algorithm>
#include <numbers>

#include "base/check.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

// By Winitzki's approximation of the inverse error function, which ONNX's reference takes as the definition.
Value probit(Value probability) {
  constexpr double kShape = 0.147;
  const Value x = probability * 2 - 1;
  const Value logarithm = log((1 - x) * (1 + x));
  const Value middle = logarithm / 2 + 2 / (std::numbers::pi * kShape);
  const Value size = sqrt(maximum(sqrt(middle * middle - logarithm / kShape) - middle, 0)) * std::numbers::sqrt2;
  return select(x < 0, -size, size);
}

// A score of zero stands for a class that nothing voted for, and stays zero.
Value softmax_of_nonzero(Value scores) {
  constexpr double kZero = 1e-7;
  const Value weights = select(abs(scores) > kZero, exp(scores - reduce(ScalarOp::kMax, scores, {1})), 0);
  return weights / reduce(ScalarOp::kAdd, weights, {1});
}

}  // namespace

Value feature_rows(const Call& call, DType dtype) {
  const Value x = call[0];
  require<ModelError>(x.rank() == 1 || x.rank() == 2, "the features are {}, but must have one or two axes", x.type());
  return cast(with_rank(x, 2), dtype);
}

Value reals_as(const Call& call, std::string_view name, const std::vector<int64_t>& shape) {
  const std::vector<double> reals = call.reals(name);
  require<ModelError>(element_count(to_shape(shape)) == std::ssize(reals),
                      "{:?} has {} numbers, but must have the shape {}", name, reals.size(), to_string(shape));
  return call.builder().constant(Literal::of_reals(DType::kF32, shape, reals));
}

PostTransform post_transform_of(const Call& call) {
  const std::initializer_list<std::string_view> names = {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"};
  return static_cast<PostTransform>(std::ranges::find(names, call.choice("post_transform", names)) - names.begin());
}

Value transform_scores(Value scores, PostTransform transform) {
  if (transform == PostTransform::kProbit) return probit(scores);
  if (transform == PostTransform::kNone || scores.size(1) == 1) return scores;
  if (transform == PostTransform::kLogistic) return sigmoid(scores);
  return transform == PostTransform::kSoftmax ? softmax(scores, {1}) : softmax_of_nonzero(scores);
}

Value scores_of_both(Value score, PostTransform transform, bool is_probability) {
  if (transform == PostTransform::kProbit) return concat({probit(1 - score), probit(score)}, 1);
  if (is_probability) return concat({1 - score, score}, 1);
  return transform == PostTransform::kLogistic ? concat({sigmoid(-score), sigmoid(score)}, 1)
                                               : concat({-score, score}, 1);
}

Integers class_labels(const Call& call, std::string_view name) {
  require<UnsupportedError>(call.texts("classlabels_strings", {}).empty(),
                            "only the main graph can have text as labels");
  Integers labels = call.integers(name, Integers());
  require<ModelError>(!labels.empty(), "there are no class labels");
  return labels;
}

Value label_of_best(Value scores, const Integers& labels) {
  require<ModelError>(scores.size(1) == std::ssize(labels), "there are {} class labels for {} scores", labels.size(),
                      scores.size(1));
  const Value best = flat(position_of_extreme(ScalarOp::kMax, scores, 1, false));
  const auto is_position = [&](const int64_t& label) { return label == &label - labels.data(); };
  if (std::ranges::all_of(labels, is_position)) return cast(best, DType::kI64);
  const Value table = scores.builder().constant(Literal::of_integers(DType::kI64, {std::ssize(labels)}, labels));
  return gather(table, best, 0, op::Gather::Bounds::kClamped);
}

Value label_of_two(Value is_second, const Integers& labels) {
  const auto label = [&](size_t index) {
    return is_second.builder().constant(Literal(Scalar::of_integer(DType::kI64, labels.at(index))));
  };
  return flat(select(is_second, label(1), label(0)));
}

}  // namespace pumice::onnx

// The linear models and support-vector machines of ai.onnx.ml.
#include <algorithm>
#include <numeric>

#include "base/check.hpp"
#include "base/integers.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/operators/scores.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/recurrent.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

constexpr int64_t kMostPairWeights = int64_t{1} << 28;

// An attribute that holds `rows` vectors, each as long as a row of `x`.
Value vectors_like(const Call& call, std::string_view name, int64_t rows, Value x) {
  const auto count = std::ssize(call.reals(name));
  require<ModelError>(rows > 0 && count >= rows && count % rows == 0, "{:?} has {} numbers, which are not {} vectors",
                      name, count, rows);
  require<ModelError>(call.builder().assume_equal(x.size(1), count / rows),
                      "the features are {}, but the model takes {}", x.type(), count / rows);
  return reals_as(call, name, {rows, count / rows});
}

Value products_with(const Call& call, std::string_view name, int64_t rows) {
  const Value x = feature_rows(call);
  return matmul(x, swap_axes(vectors_like(call, name, rows, x), 0, 1));
}

Value linear_regressor(const Call& call) {
  const int64_t targets = call.integer("targets", 1);
  Value scores = products_with(call, "coefficients", targets);
  if (std::ssize(call.reals("intercepts", std::vector<double>())) == targets)
    scores = scores + reals_as(call, "intercepts", {targets});
  return transform_scores(scores, post_transform_of(call));
}

Items linear_classifier(const Call& call) {
  const Integers labels = class_labels(call, "classlabels_ints");
  const auto intercepts = std::ssize(call.reals("intercepts", std::vector<double>()));
  Value scores = products_with(call, "coefficients", intercepts > 0 ? intercepts : std::ssize(labels));
  if (intercepts > 0) scores = scores + reals_as(call, "intercepts", {intercepts});
  const PostTransform transform = post_transform_of(call);
  if (intercepts == 1 && labels.size() == 2)
    return {label_of_two(scores > 0, labels), scores_of_both(scores, transform, true)};
  return {label_of_best(scores, labels), transform_scores(scores, transform)};
}

// |x - v|² is |x|² - 2 x.v + |v|², which is a matmul, but loses to rounding in proportion to those squares. So the
// origin moves to the middle of the vectors, and where `gamma` would still make the loss show, the differences are
// taken.
Value squared_distances(Value x, Value vectors, double gamma) {
  constexpr double kMostHarmlessSquare = 32;
  const auto squares = [](Value rows, int axis) { return reduce(ScalarOp::kAdd, rows * rows, {axis}); };
  const Value middle = reduce(ScalarOp::kAdd, vectors, {0}) / static_cast<double>(vectors.size(0).constant());
  const Value centred = swap_axes(vectors - middle, 0, 1);
  const Value lengths = squares(centred, 0);
  if (x.builder().require_constant(reduce(ScalarOp::kMax, lengths, {1}))[0].real() * std::abs(gamma) <=
      kMostHarmlessSquare)
    return maximum(matmul(x - middle, centred * -2) + lengths + squares(x - middle, 1), 0);

  // The differences are never stored, but they count towards the limit on a tensor's elements. So they come in parts.
  constexpr int64_t kMostParts = 16;
  const int64_t features = vectors.size(1).constant();
  const int64_t step = std::max<int64_t>(32, ceil_div(features, kMostParts));
  std::optional<Value> total;
  for (int64_t first = 0; first < features; first += step) {
    const auto part_of = [&](Value rows) { return slice(rows, 1, {first, std::min(step, features - first), 1}); };
    const Value part = squeeze(squares(unsqueeze(part_of(x), {1}) - part_of(vectors), 2), {2});
    total = total ? *total + part : part;
  }
  return total.value();
}

// [rows, vectors]
Value kernel_values(const Call& call, int64_t count) {
  const std::string_view kernel = call.choice("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"});
  std::vector<double> parameters = call.reals("kernel_params", std::vector<double>());
  parameters.resize(3);
  const double gamma = parameters[0], offset = parameters[1], degree = parameters[2];
  if (kernel == "RBF") {
    const Value x = feature_rows(call);
    return exp(squared_distances(x, vectors_like(call, "support_vectors", count, x), gamma) * -gamma);
  }
  const Value products = products_with(call, "support_vectors", count);
  if (kernel == "LINEAR") return products;
  return kernel == "POLY" ? power(products * gamma + offset, degree) : tanh(products * gamma + offset);
}

double first_intercept(const Call& call) {
  const std::vector<double> rho = call.reals("rho");
  require<ModelError>(!rho.empty(), "\"rho\" is empty");
  return rho[0];
}

Value svm_regressor(const Call& call) {
  const int64_t count = call.integer("n_supports", 0);
  const Value sums = count > 0 ? matmul(kernel_values(call, count), reals_as(call, "coefficients", {count, 1}))
                               : products_with(call, "coefficients", 1);
  const Value score = sums + first_intercept(call);
  return call.flag("one_class") ? select(score > 0, scalar_like(score, 1), -1) : score;
}

// Calls `visit(pair, first, second)` for each two classes, in the order in which a machine lists its classifiers.
void for_each_pair(int64_t classes, const auto& visit) {
  for (int64_t first = 0, pair = 0; first < classes; ++first) {
    for (int64_t second = first + 1; second < classes; ++second) visit(pair++, first, second);
  }
}

// [rows, pairs]: positive where a pair's first class wins. The vectors are listed class by class, and each has a
// coefficient against each of the other classes.
Value pair_margins(const Call& call, const Integers& sizes, int64_t pairs) {
  Integers starts{0};
  for (const int64_t size : sizes) {
    require<ModelError>(size >= 0 && size <= kMaxElements, "a class has {} support vectors", size);
    starts.push_back(starts.back() + size);
  }
  const int64_t count = starts.back();
  require<UnsupportedError>(std::max<int64_t>(count, std::ssize(sizes)) <= kMostPairWeights / pairs,
                            "{} support vectors are too many for {} classes", count, sizes.size());
  const std::vector<double> coefficients = call.reals("coefficients");
  require<ModelError>(std::ssize(coefficients) >= (std::ssize(sizes) - 1) * count,
                      "{} coefficients are too few for {} vectors in {} classes", coefficients.size(), count,
                      sizes.size());
  std::vector<double> weights(count * pairs);
  for_each_pair(std::ssize(sizes), [&](int64_t pair, int64_t first, int64_t second) {
    for (const auto& [own, against] : {std::pair(first, second - 1), std::pair(second, first)}) {
      for (int64_t vector = starts[own]; vector < starts[own + 1]; ++vector)
        weights[vector * pairs + pair] = coefficients[against * count + vector];
    }
  });
  return matmul(kernel_values(call, count),
                call.builder().constant(Literal::of_reals(DType::kF32, {count, pairs}, weights))) +
         reals_as(call, "rho", {pairs});
}

// [rows, classes]: how many of its pairs each class wins.
Value count_wins(Value margins, int64_t classes) {
  const int64_t pairs = margins.size(1).constant();
  std::vector<double> gains(pairs * classes), as_second(classes);
  for_each_pair(classes, [&](int64_t pair, int64_t first, int64_t second) {
    gains[pair * classes + first] = 1;
    gains[pair * classes + second] = -1;
    as_second[second] += 1;
  });
  Builder& builder = margins.builder();
  return matmul(cast(margins > 0, DType::kF32),
                builder.constant(Literal::of_reals(DType::kF32, {pairs, classes}, gains))) +
         builder.constant(Literal::of_reals(DType::kF32, {classes}, as_second));
}

// From the chance of each pair's first class, [rows, pairs], to that of each class, [class, opponent, rows].
Value by_opponent(Value chances, int64_t classes) {
  Integers places(classes * classes);
  for_each_pair(classes, [&](int64_t pair, int64_t first, int64_t second) {
    places[first * classes + second] = places[second * classes + first] = pair;
  });
  const Value table = chances.builder().constant(Literal::of_integers(DType::kI32, {classes, classes}, places));
  const Value of_first = gather(swap_axes(chances, 0, 1), table, 0, op::Gather::Bounds::kClamped);
  const Value own = positions(of_first, 0), other = positions(of_first, 1);
  return select(own < other, of_first, select(own > other, 1 - of_first, 0));
}

// The probabilities of the classes, [classes, rows], from each one's chance against each other. This is the second
// method of Wu, Lin and Weng (2004), which minimises p Q p. A row stops early where LIBSVM would, since that shows in
// the result.
Value couple_pairwise(Value chances) {
  constexpr int kMostSweeps = 100;
  const Size& classes = chances.size(0);
  const double tolerance = 0.005 / static_cast<double>(classes.constant());
  const auto sum = [](Value x, int axis) { return reduce(ScalarOp::kAdd, x, {axis}); };
  const Value mirrored = swap_axes(chances, 0, 1);
  const Value diagonal = sum(mirrored * mirrored, 1);
  const Value q = select(equal(positions(chances, 0), positions(chances, 1)), diagonal, -(chances * mirrored));

  // p, Q p, p Q p, and which rows have further to go.
  const auto assess = [&](Value p, Value matrix) -> Values {
    const Value gradient = squeeze(sum(matrix * p, 1), {1});
    const Value objective = sum(p * gradient, 0);
    return {p, gradient, objective, reduce(ScalarOp::kMax, abs(gradient - objective), {0}) >= tolerance};
  };
  const auto any = [](Value mask) { return reshape(reduce(ScalarOp::kMax, cast(mask, DType::kI32), {1}) > 0, {}); };
  // The method scales p to a sum of 1 after each class. That comes to the same as keeping the sum, and scaling once.
  const auto improve_class = [](Value index, const Values& now, const Values& given) -> Values {
    const Value gradient = now[0], objective = now[1], total = now[2];
    const Value own = at_step(gradient, index), curvature = at_step(given[1], index);
    const Value change = (objective / total - own) / curvature;
    return {gradient + change * at_step(given[0], index), objective + change * (change * curvature + 2 * own),
            total + change, flat(change)};
  };
  const auto sweep = [&](const Values& now, const Values& given) {
    const Values swept =
        run_over_time(now[0].builder(), classes, {now[3], now[4], broadcast_to(scalar_like(now[4], 1), now[4].shape())},
                      given, improve_class);
    Values next = assess(select(now[5], (now[2] + swept[3]) / swept[2], now[2]), given[0]);
    next.insert(next.begin(), {any(next[3]) & (now[1] > 1), now[1] - 1});
    return next;
  };
  Values state =
      assess(broadcast_to(scalar_like(q, 1 / static_cast<double>(classes.constant())), {classes, q.size(2)}), q);
  state.insert(state.begin(), {any(state[3]), index_scalar(q.builder(), kMostSweeps)});
  return repeat_while(state, {q, diagonal}, sweep)[2];
}

Items svm_classifier(const Call& call) {
  const Integers labels = class_labels(call, "classlabels_ints");
  const Integers sizes = call.integers("vectors_per_class", Integers());
  const PostTransform transform = post_transform_of(call);
  const int64_t classes = std::ssize(labels);
  if (std::ranges::count(sizes, 0) == std::ssize(sizes)) {
    const Value scores = products_with(call, "coefficients", classes) + first_intercept(call);
    return {label_of_best(scores, labels), transform_scores(scores, transform)};
  }
  require<ModelError>(classes > 1 && sizes.size() == labels.size(),
                      "there are support vectors for {} classes, and {} labels", sizes.size(), classes);
  const int64_t pairs = classes * (classes - 1) / 2;
  const Value margins = pair_margins(call, sizes, pairs);
  const Value label =
      classes == 2 ? label_of_two(~(margins > 0), labels) : label_of_best(count_wins(margins, classes), labels);
  if (call.reals("prob_a", std::vector<double>()).empty()) {
    return {label, classes == 2 ? scores_of_both(margins, transform, transform != PostTransform::kNone)
                                : transform_scores(margins, transform)};
  }
  constexpr double kLeastChance = 1e-7;
  const Value odds = margins * reals_as(call, "prob_a", {pairs}) + reals_as(call, "prob_b", {pairs});
  const Value chances = clamp(sigmoid(-odds), kLeastChance, 1 - kLeastChance);
  return {label, transform_scores(swap_axes(couple_pairwise(by_opponent(chances, classes)), 0, 1), transform)};
}

constexpr Operator kOperators[] = {
    {"ai.onnx.ml.LinearClassifier", 1, linear_classifier},
    {"ai.onnx.ml.LinearRegressor", 1, linear_regressor},
    {"ai.onnx.ml.SVMClassifier", 1, svm_classifier},
    {"ai.onnx.ml.SVMRegressor", 1, svm_regressor},
};

}  // namespace

OperatorSection linear_model_operators() { return {"Linear models and support-vector machines", kOperators}; }

}  // namespace pumice::onnx

// Operators that write at indices.
#include "graph/composites/scatter.hpp"

#include <algorithm>
#include <functional>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

using Scatterer = std::function<Value(Value data, Value updates, std::optional<ScalarOp> combine)>;

// The data counts as one of the terms. A mean of integers is rounded down.
Value scatter_mean(Value data, Value updates, const Scatterer& scatter) {
  require<ModelError>(data.dtype() != DType::kBool && updates.dtype() == data.dtype(), "{} and {} have no mean",
                      data.type(), updates.type());
  DType wide = arithmetic_type(data.dtype());
  if (is_integer(wide)) wide = is_unsigned_integer(wide) ? DType::kU64 : DType::kI64;
  const auto ones = [](Value x) { return broadcast_to(index_scalar(x.builder(), 1), x.shape()); };
  const Value counts = cast(scatter(ones(data), ones(updates), ScalarOp::kAdd), wide);
  const Value sums = scatter(cast(data, wide), cast(updates, wide), ScalarOp::kAdd);
  return cast(is_float(wide) ? sums / counts : sums / counts - cast(sums % counts < 0, wide), data.dtype());
}

Value with_reduction(const Call& call, const Scatterer& scatter) {
  const std::string_view name = call.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  if (name == "mean") return scatter_mean(call[0], call[2], scatter);
  std::optional<ScalarOp> combine;
  if (name == "add" || name == "mul") combine = name == "add" ? ScalarOp::kAdd : ScalarOp::kMul;
  if (name == "max" || name == "min") combine = name == "max" ? ScalarOp::kMax : ScalarOp::kMin;
  return scatter(call[0], call[2], combine);
}

Value elements(const Call& call) {
  return with_reduction(call, [&](Value data, Value updates, std::optional<ScalarOp> combine) {
    return scatter_elements(data, call[1], updates, call.axis(data, 0), combine);
  });
}

Value slices(const Call& call) {
  return with_reduction(call, [&](Value data, Value updates, std::optional<ScalarOp> combine) {
    if (call[1].size(-1) != 0) return scatter_slices(data, call[1], updates, combine);
    // An index of no coordinates names the whole tensor.
    return squeeze(scatter_slices(unsqueeze(data, {0}), pad_or_crop(call[1], -1, 0, 1), updates, combine), {0});
  });
}

Value tensor_scatter(const Call& call) {
  Builder& builder = call.builder();
  const Value cache = call[0];
  const Value update = call.ranked(1, cache.rank());
  const int axis = call.axis(cache, -2);
  require<ModelError>(axis > 0 && builder.assume_at_most(update.size(axis), cache.size(axis)),
                      "the update {} does not fit in {} along axis {}", update.type(), cache.type(), axis);
  Value places = cast(positions(update, axis), DType::kI64);
  if (call.has(2)) places = places + along_axis(cast(call.ranked(2, 1), DType::kI64), 0, cache.rank());
  if (call.choice("mode", {"linear", "circular"}) == "circular")
    places = floor_mod(places, builder.size_scalar(DType::kI64, cache.size(axis)));
  return scatter(cache, select(places < 0, kMaxElements, places), update, axis);
}

// The indices count through the whole of the tensor that was pooled.
Value max_unpool(const Call& call) {
  const Value x = call[0];
  const Integers window = call.integers("kernel_shape");
  const Integers strides = call.integers("strides", Integers(window.size(), 1));
  const Integers pads = call.integers("pads", Integers(2 * window.size(), 0));
  require<ModelError>(
      window.size() + 2 == x.shape().size() && strides.size() == window.size() && pads.size() == 2 * window.size(),
      "kernel_shape, strides and pads do not suit {}", x.type());
  Shape shape = x.shape();
  for (size_t i = 0; i < window.size(); ++i)
    shape[i + 2] = (shape[i + 2] - 1) * strides[i] + window[i] - pads[i] - pads[i + window.size()];
  if (call.has(2)) {
    const Shape given = call.sizes(2);
    require<ModelError>(given.size() == shape.size(), "output_shape has {} sizes for {}", given.size(), x.type());
    shape = given;
  }
  const Value zeros = broadcast_to(scalar_like(x, 0), {element_count(shape)});
  return reshape(scatter_along(zeros, reshape(call[1], {element_count(x.shape())}), flat(x), 0), shape);
}

// How often each of the n-grams, the rows of `grams`, occurs in each row of `tokens`.
Value count_grams(Value tokens, Value grams, int64_t most_skipped) {
  const int64_t length = grams.size(1).constant();
  Value total = broadcast_to(tokens.builder().scalar(DType::kF32, 0), {tokens.size(0), grams.size(0)});
  for (int64_t gap = 1; gap <= (length == 1 ? 1 : most_skipped + 1); ++gap) {
    const Size starts = tokens.builder().likely_max(tokens.size(1) - gap * (length - 1), 0);
    if (starts == 0) break;
    Value matches = tokens.builder().scalar(DType::kBool, 1);
    for (int64_t i = 0; i < length; ++i)
      matches = matches & equal(unsqueeze(slice(tokens, 1, {i * gap, starts, 1}), {1}), slice(grams, 1, {i, 1, 1}));
    total = total + squeeze(reduce(ScalarOp::kAdd, cast(matches, DType::kF32), {2}), {2});
  }
  return total;
}

Value tf_idf(const Call& call) {
  constexpr int64_t kMaxSpan = 64;
  Builder& builder = call.builder();
  const auto list = [&](const Integers& values) {
    return builder.constant(Literal::of_integers(DType::kI64, {std::ssize(values)}, values));
  };
  require<UnsupportedError>(!call.attribute("pool_strings"), "strings are not supported");
  require<UnsupportedError>(std::max(call.integer("max_gram_length"), call.integer("max_skip_count")) <= kMaxSpan,
                            "n-grams and skips of over {} are not supported", kMaxSpan);
  const Value tokens = with_rank(cast(call[0], DType::kI64), 2);
  const Value pool = list(call.integers("pool_int64s"));
  const Integers places = call.integers("ngram_indexes");
  require<ModelError>(!places.empty() && std::ranges::min(places) >= 0, "ngram_indexes is empty or negative");
  Integers starts = call.integers("ngram_counts");
  starts.push_back(pool.size(0).constant());

  Value counts = broadcast_to(builder.scalar(DType::kF32, 0), {tokens.size(0), Size(std::ranges::max(places)) + 1});
  Size passed = 0;
  for (int64_t length = 1; length < std::ssize(starts) && length <= call.integer("max_gram_length"); ++length) {
    const Size count = floor_div(Size(starts[length]) - starts[length - 1], length);
    const Value grams = reshape(slice(pool, 0, {starts[length - 1], count * length, 1}), {count, length});
    if (length >= call.integer("min_gram_length")) {
      counts = scatter_along(counts, slice(list(places), 0, {passed, count, 1}),
                             count_grams(tokens, grams, call.integer("max_skip_count")), 1, ScalarOp::kAdd);
    }
    passed = passed + count;
  }
  const std::string_view mode = call.choice("mode", {"TF", "IDF", "TFIDF"});
  if (mode == "IDF") counts = minimum(counts, 1);
  if (mode != "TF" && call.attribute("weights")) {
    // Weights are in the order of the pool, and so go where their n-grams do.
    const std::vector<double> given = call.reals("weights");
    require<ModelError>(given.size() == places.size(), "there are {} weights for {} n-grams", given.size(),
                        places.size());
    const Value weights = builder.constant(Literal::of_reals(DType::kF32, {std::ssize(given)}, given));
    counts = counts * scatter_along(broadcast_to(builder.scalar(DType::kF32, 0), {counts.size(1)}), list(places),
                                    weights, 0, std::nullopt);
  }
  return call[0].rank() == 2 ? counts : flat(counts);
}

constexpr Operator kOperators[] = {
    {"MaxUnpool", 3, max_unpool},         {"Scatter", 3, elements},
    {"ScatterElements", 3, elements},     {"ScatterND", 3, slices},
    {"TensorScatter", 3, tensor_scatter}, {"TfIdfVectorizer", 1, tf_idf, "integers, in n-grams and skips of up to 64"},
};

}  // namespace

OperatorSection scatter_operators() { return {"Scattering", kOperators}; }

}  // namespace pumice::onnx

// The operators of ai.onnx.ml that prepare features, or present results. They see text as numbers: see labels.hpp.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/operators/scores.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

Literal list_of(const Integers& values) { return Literal::of_integers(DType::kI64, {std::ssize(values)}, values); }
Literal list_of(const std::vector<double>& values) {
  return Literal::of_reals(DType::kF32, {std::ssize(values)}, values);
}

// One number for all features of `x`, or one for each.
Value per_feature(Value x, const Literal& values, std::string_view name) {
  require<ModelError>(values.size() == 1 || (x.rank() > 0 && x.builder().assume_equal(x.size(-1), values.shape()[0])),
                      "{:?} has {} numbers, which do not suit the features {}", name, values.size(), x.type());
  return cast(x.builder().constant(values.size() == 1 ? values.reshaped({}) : values), x.dtype());
}

Value scaler(const Call& call) {
  const Value x = call[0].dtype() == DType::kF64 ? call[0] : cast(call[0], DType::kF32);
  const auto numbers = [&](std::string_view name, double fallback) {
    return per_feature(x, list_of(call.reals(name, {{fallback}})), name);
  };
  return cast((x - numbers("offset", 0)) * numbers("scale", 1), DType::kF32);
}

Value imputer(const Call& call) {
  const Value x = call[0];
  if (!is_float(x.dtype())) {
    const Value missing =
        call.builder().constant(Literal(Scalar::of_integer(DType::kI64, call.integer("replaced_value_int64", 0))));
    return select(equal(cast(x, DType::kI64), missing),
                  per_feature(x, list_of(call.integers("imputed_value_int64s")), "imputed_value_int64s"), x);
  }
  const double missing = call.real("replaced_value_float", 0);
  return select(std::isnan(missing) ? is_nan(x) : equal(x, missing),
                per_feature(x, list_of(call.reals("imputed_value_floats")), "imputed_value_floats"), x);
}

Value binarizer(const Call& call) {
  const Value x = call[0];
  return cast((is_float(x.dtype()) ? widen(x) : cast(x, DType::kF32)) > call.real("threshold", 0), x.dtype());
}

Value normalizer(const Call& call) {
  const Value x = feature_rows(call);
  const std::string_view norm = call.choice("norm", {"MAX", "L1", "L2"});
  const Value size = norm == "MAX"  ? reduce(ScalarOp::kMax, x, {1})
                     : norm == "L1" ? reduce(ScalarOp::kAdd, abs(x), {1})
                                    : sqrt(reduce(ScalarOp::kAdd, x * x, {1}));
  return reshape(x / select(equal(size, 0), 1, size), call[0].shape());
}

Value array_feature_extractor(const Call& call) {
  require<ModelError>(call[0].rank() > 0, "the features are a scalar");
  return gather(with_rank(call[0], std::max(call[0].rank(), 2)), flat(call[1]), -1);
}

Value feature_vectorizer(const Call& call) {
  const Integers widths = call.integers("inputdimensions");
  std::vector<Value> parts = call.tensors();
  require<ModelError>(widths.size() == parts.size(), "there are {} inputdimensions for {} inputs", widths.size(),
                      parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    require<ModelError>(widths[i] >= 0 && widths[i] <= kMaxElements, "input {} cannot have {} features", i, widths[i]);
    const Value rows =
        cast(parts[i].rank() < 2 ? with_rank(parts[i], 2) : merge_axes(parts[i], 1, parts[i].rank()), DType::kF32);
    parts[i] = pad_or_crop(rows, 1, 0, widths[i] - rows.size(1));
  }
  return concat(parts, 1);
}

// For each element, the position of the last key that equals it, or the number of keys. All NaNs are equal here.
Value position_among(Value x, const Literal& keys) {
  Builder& builder = x.builder();
  const auto count = static_cast<int64_t>(keys.size());
  if (count == 0) return broadcast_to(index_scalar(builder, 0), x.shape());
  const DType dtype = is_float(keys.dtype()) ? arithmetic_type(keys.dtype()) : DType::kI64;
  const auto comparable = [&](Value y) { return is_float(dtype) ? ordered_bits(cast(y, dtype)) : cast(y, dtype); };
  const auto at = [](Value table, Value place) { return gather(table, place, 0, op::Gather::Bounds::kClamped); };
  const Value listed = flat(builder.constant(keys));
  const Value order = argsort(listed, 0);
  const Value sorted = at(comparable(listed), order);
  const Value wanted = comparable(x);

  // Bisection finds the last key that is at most the element. A probe beyond the end reads the last.
  Value place = broadcast_to(index_scalar(builder, 0), x.shape());
  for (uint64_t step = std::bit_floor(static_cast<uint64_t>(count - 1)); step > 0; step /= 2) {
    const Value probe = place + static_cast<double>(step);
    place = select(at(sorted, probe) <= wanted, probe, place);
  }
  return select(equal(at(sorted, place), wanted), at(order, place), static_cast<double>(count));
}

// `stem` is "keys" or "values".
Literal encoder_column(const Call& call, const std::string& stem) {
  if (call.attribute(stem + "_tensor")) return call.literal(stem + "_tensor");
  if (call.attribute(stem + "_floats")) return list_of(call.reals(stem + "_floats"));
  require<UnsupportedError>(call.attribute(stem + "_int64s") != nullptr, "the {} are not numbers", stem);
  return list_of(call.integers(stem + "_int64s"));
}

Value label_encoder(const Call& call) {
  Builder& builder = call.builder();
  const Literal keys = encoder_column(call, "keys");
  const Literal values = encoder_column(call, "values");
  require<ModelError>(keys.size() == values.size(), "there are {} keys, but {} values", keys.size(), values.size());
  require<ModelError>(is_float(keys.dtype()) == is_float(call[0].dtype()), "the keys are {}, but the input is {}",
                      keys.dtype(), call[0].type());
  const Literal fallback = call.attribute("default_tensor") ? call.literal("default_tensor")
                           : is_float(values.dtype())       ? list_of(std::vector{call.real("default_float", -0.0)})
                                                            : list_of(Integers{call.integer("default_int64", -1)});
  const Value table =
      concat({flat(builder.constant(values)), cast(reshape(builder.constant(fallback), {1}), values.dtype())}, 0);
  return gather(table, position_among(call[0], keys), 0, op::Gather::Bounds::kClamped);
}

Value one_hot_encoder(const Call& call) {
  require<UnsupportedError>(call.attribute("cats_int64s") != nullptr, "the categories are not numbers");
  const Literal listed = list_of(call.integers("cats_int64s"));
  const Value categories = call.builder().constant(listed);
  Value x = cast(call[0], DType::kI64);
  // Without `zeros`, an unknown category must fail the run, which looking it up does.
  if (!call.flag("zeros", true)) x = gather(categories, position_among(x, listed), 0);
  return cast(equal(unsqueeze(x, {x.rank()}), categories), DType::kF32);
}

// The rows stay a matrix, whose columns the output's Labels name.
Value zip_map(const Call& call) {
  const Value rows = feature_rows(call);
  const size_t count =
      std::max(call.texts("classlabels_strings", {}).size(), call.integers("classlabels_int64s", Integers()).size());
  require<ModelError>(call.builder().assume_equal(rows.size(1), static_cast<int64_t>(count)),
                      "there are {} labels for the scores {}", count, call[0].type());
  return rows;
}

constexpr std::string_view kNoTextInputs = "text only from the model's own constants";

constexpr Operator kOperators[] = {
    {"ai.onnx.ml.ArrayFeatureExtractor", 2, array_feature_extractor},
    {"ai.onnx.ml.Binarizer", 1, binarizer},
    {"ai.onnx.ml.CategoryMapper", 1, label_encoder, kNoTextInputs},
    {"ai.onnx.ml.FeatureVectorizer", kAnyCount, feature_vectorizer},
    {"ai.onnx.ml.Imputer", 1, imputer},
    {"ai.onnx.ml.LabelEncoder", 1, label_encoder, kNoTextInputs},
    {"ai.onnx.ml.Normalizer", 1, normalizer},
    {"ai.onnx.ml.OneHotEncoder", 1, one_hot_encoder, kNoTextInputs},
    {"ai.onnx.ml.Scaler", 1, scaler},
    {"ai.onnx.ml.ZipMap", 1, zip_map, "only as an output of the model"},
};

}  // namespace

OperatorSection preprocessing_operators() { return {"Features and labels", kOperators}; }

}  // namespace pumice::onnx

// Softmax, normalisations and losses.
#include "graph/composites/normalization.hpp"

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

double epsilon(const Call& call) { return call.real("epsilon", 1e-5); }

// Before opset 13, the softmax family works on all the axes from the given one.
Axes softmax_axes(const Call& call) {
  if (call.opset() >= 13) return {call.axis(call[0], -1)};
  return axis_range(call.axis(call[0], call[0].rank() > 1 ? 1 : 0), call[0].rank());
}

// ONNX wants a confident class's log-probability to keep its digits, where PyTorch's rounds to 0. Each maximum adds 1
// to the sum and would swallow the small terms, so the maxima are counted apart.
Value precise_log_softmax(Value x, const Axes& axes) {
  const Value shifted = widen(x) - widen(reduce(ScalarOp::kMax, x, axes));
  const Value is_greatest = equal(shifted, 0);
  const Value ties = reduce(ScalarOp::kAdd, cast(is_greatest, shifted.dtype()), axes) - 1;
  const Value others = reduce(ScalarOp::kAdd, select(is_greatest, 0, exp(shifted)), axes);
  return cast(shifted - log1p(ties + others), x.dtype());
}

Value hardmax(const Call& call) {
  const Axes axes = softmax_axes(call);
  const Value rows = merge_axes(call[0], axes.front(), axes.back() + 1);
  const Value chosen = equal(positions(rows, axes[0]), position_of_extreme(ScalarOp::kMax, rows, axes[0], false));
  return reshape(cast(chosen, rows.dtype()), call[0].shape());
}

// An input that runs along the channels of input 0.
Value per_channel(const Call& call, size_t index) {
  const Value x = call[0];
  return x.rank() < 2 ? call[index] : broadcast_to(along_axis(call[index], 1, x.rank()), x.shape());
}

// Scales and shifts a widened value, and narrows it to `dtype`.
Value affine(Value standardized, Value scale, std::optional<Value> bias, DType dtype) {
  return cast(scale_and_shift(standardized, scale, bias), dtype);
}

Items batch_norm_in_training(const Call& call) {
  const Value x = call[0];
  Axes axes = axis_range(2, x.rank());
  axes.push_back(0);
  const Standardized standardized = standardize(x, axes, epsilon(call));
  const double momentum = call.real("momentum", 0.9);
  const auto running = [&](Value stored, Value current) {
    return cast(cast(stored, current.dtype()) * momentum + reshape(current, stored.shape()) * (1 - momentum),
                stored.dtype());
  };
  return {affine(standardized.result, per_channel(call, 1), per_channel(call, 2), x.dtype()),
          running(call[3], standardized.mean), running(call[4], standardized.variance)};
}

Items batch_normalization(const Call& call) {
  require_float(call[0]);
  if (call.flag("training_mode")) return batch_norm_in_training(call);
  require<UnsupportedError>(call.opset() >= 14 || call.output_count() == 1,
                            "training mode is not supported before opset 14");
  return {batch_norm(call[0], per_channel(call, 1), per_channel(call, 2), per_channel(call, 3), per_channel(call, 4),
                     epsilon(call))};
}

Value instance_normalization(const Call& call) {
  const Value x = call[0];
  return affine(standardize(x, axis_range(2, x.rank()), epsilon(call)).result, per_channel(call, 1),
                per_channel(call, 2), x.dtype());
}

Value group_normalization(const Call& call) {
  const Value x = call[0];
  const Size groups = call.integer("num_groups");
  // Before opset 21, there is one scale and one bias for each group.
  const auto parameter = [&](size_t index) {
    const Value values = call.ranked(index, 1);
    const bool is_per_group = call.opset() < 21 && values.size(0) == groups;
    return along_axis(is_per_group ? repeat_each(values, 0, floor_div(x.size(1), groups)) : values, 1, x.rank());
  };
  return affine(standardize_groups(x, groups, epsilon(call)).result, parameter(1), parameter(2), x.dtype());
}

Axes trailing_axes(const Call& call) { return axis_range(call.axis(call[0], -1), call[0].rank()); }

Items layer_normalization(const Call& call) {
  const Standardized standardized = standardize(call[0], trailing_axes(call), epsilon(call));
  const DType stash = call.dtype("stash_type", DType::kF32);
  return {affine(standardized.result, call[1], call.optional(2), call[0].dtype()), cast(standardized.mean, stash),
          cast(standardized.inverse_deviation, stash)};
}

Items rms_normalization(const Call& call) {
  const Standardized standardized = standardize_about_zero(call[0], trailing_axes(call), epsilon(call));
  return {affine(standardized.result, call[1], {}, call[1].dtype()),
          cast(standardized.inverse_deviation, call.dtype("stash_type", DType::kF32))};
}

template <bool kIsCentred>
Items skip_layer_normalization(const Call& call) {
  const size_t bias_index = kIsCentred ? 4 : 3;
  Value sum = call[0] + call[1];
  if (call.has(bias_index)) sum = sum + call[bias_index];
  const Standardized standardized =
      (kIsCentred ? standardize : standardize_about_zero)(sum, {-1}, call.real("epsilon", 1e-12));
  return {affine(standardized.result, call[2], kIsCentred ? call.optional(3) : std::nullopt, sum.dtype()),
          broadcast_to(standardized.mean, standardized.inverse_deviation.shape()), standardized.inverse_deviation, sum};
}

Items embed_layer_normalization(const Call& call) {
  const Value words = call.ranked(0, 2);
  Value sum = gather(call.ranked(2, 2), words, 0) +
              gather(call.ranked(3, 2), call.optional(8).value_or(positions(words, 1)), 0);
  if (call.has(1)) sum = sum + gather(call.ranked(4, 2), call[1], 0);
  const Value y = affine(standardize(sum, {-1}, call.real("epsilon", 1e-12)).result, call[5], call[6], sum.dtype());
  if (!call.has(7)) return {y, broadcast_to(call.builder().scalar(DType::kI32, 0), {words.size(0)}), sum};
  return {y, squeeze(reduce(ScalarOp::kAdd, cast(equal(call.ranked(7, 2), 1), DType::kI32), {1}), {1}), sum};
}

Value lp_normalization(const Call& call) {
  const Value x = widen(call[0]);
  const Axes axes{call.axis(x, -1)};
  const int64_t p = call.integer("p", 2);
  require<ModelError>(p == 1 || p == 2, "p is {}, but must be 1 or 2", p);
  // With its largest element scaled to 1, a row's norm can neither overflow nor vanish.
  const Value largest = reduce(ScalarOp::kMax, abs(x), axes);
  const Value unit = x / select(largest < INFINITY, largest, 1);
  const Value norm = p == 1 ? reduce(ScalarOp::kAdd, abs(unit), axes) : sqrt(reduce(ScalarOp::kAdd, unit * unit, axes));
  return cast(select(equal(largest, 0), 0, unit / norm), call[0].dtype());
}

Value mean_variance_normalization(const Call& call) {
  const Value x = widen(call[0]);
  // The two flags are those of the experiment that came before opset 9.
  const Integers usual = call.flag("across_channels") ? Integers{0, 1, 2, 3} : Integers{0, 2, 3};
  Axes axes = checked_axes(to_shape(call.integers("axes", usual)), x.rank());
  if (axes.empty()) axes = axis_range(0, x.rank());
  const Value centred = x - mean(x, axes);
  if (!call.flag("normalize_variance", true)) return cast(centred, call[0].dtype());
  return cast(centred / (sqrt(mean(centred * centred, axes)) + call.real("epsilon", 1e-9)), call[0].dtype());
}

Value local_response_normalization(const Call& call) {
  const Value x = widen(call[0]);
  const int64_t size = call.integer("size");
  require<ModelError>(size > 0, "the size must be positive");
  const Value neighbours = unsqueeze(call.builder().iota(x.size(1)), {1}) + call.builder().iota(size) -
                           static_cast<double>(floor_div(size - 1, 2).constant());
  const Value exists =
      along_axis((neighbours >= 0) & (neighbours < index_scalar(call.builder(), x.size(1))), 1, x.rank() + 1);
  const Value values = select(exists, gather(x, neighbours, 1, op::Gather::Bounds::kClamped), 0);
  const Value energy = squeeze(mean(values * values, {2}), {2});
  return cast(x / power(call.real("bias", 1) + energy * call.real("alpha", 1e-4), call.real("beta", 0.75)),
              call[0].dtype());
}

Value negative_log_likelihood(const Call& call, Value log_probabilities) {
  const Value scores = widen(log_probabilities);
  Value is_ignored = broadcast_to(call.builder().scalar(DType::kBool, 0), call[1].shape());
  if (call.attribute("ignore_index")) is_ignored = equal(call[1], static_cast<double>(call.integer("ignore_index")));
  const Value target = select(is_ignored, 0, call[1]);
  const Value weight =
      select(is_ignored, 0, call.has(2) ? gather(widen(call.ranked(2, 1)), target, 0) : scalar_like(scores, 1));
  Value loss = select(is_ignored, 0, -squeeze(gather_elements(scores, unsqueeze(target, {1}), 1), {1}) * weight);
  const auto total = [](Value x) { return reshape(reduce(ScalarOp::kAdd, x, axis_range(0, x.rank())), {}); };
  const std::string_view reduction = call.choice("reduction", {"mean", "sum", "none"});
  if (reduction != "none") loss = total(loss);
  return cast(reduction == "mean" ? loss / total(weight) : loss, log_probabilities.dtype());
}

Items softmax_cross_entropy(const Call& call) {
  const Value log_probabilities = precise_log_softmax(call[0], {1});
  return {negative_log_likelihood(call, log_probabilities), log_probabilities};
}

constexpr Operator kOperators[] = {
    {"BatchNormalization", 5, batch_normalization, "training mode only from opset 14"},
    {"GroupNormalization", 3, group_normalization},
    {"Hardmax", 1, hardmax},
    {"InstanceNormalization", 3, instance_normalization},
    {"LayerNormalization", 3, layer_normalization},
    {"LogSoftmax", 1, [](const Call& call) { return precise_log_softmax(call[0], softmax_axes(call)); }},
    {"LpNormalization", 1, lp_normalization},
    {"LRN", 1, local_response_normalization},
    {"MeanVarianceNormalization", 1, mean_variance_normalization},
    {"NegativeLogLikelihoodLoss", 3, [](const Call& call) { return negative_log_likelihood(call, call[0]); }},
    {"RMSNormalization", 2, rms_normalization},
    {"SimplifiedLayerNormalization", 2, rms_normalization},
    {"Softmax", 1, [](const Call& call) { return softmax(call[0], softmax_axes(call)); }},
    {"SoftmaxCrossEntropyLoss", 3, softmax_cross_entropy},
    {"com.microsoft.EmbedLayerNormalization", 9, embed_layer_normalization},
    {"com.microsoft.SkipLayerNormalization", 5, skip_layer_normalization<true>},
    {"com.microsoft.SkipSimplifiedLayerNormalization", 4, skip_layer_normalization<false>},
};

}  // namespace

OperatorSection normalization_operators() { return {"Softmax, normalisation and losses", kOperators}; }

}  // namespace pumice::onnx

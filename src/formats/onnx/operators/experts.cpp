// Mixtures of experts: each token is multiplied by the weights of the few experts that it selects.
//
// The selections are sorted by expert into tiles of one size, and a loop applies one expert to one tile in each
// iteration. So the work is at most twice what the selections need. Each expert with constant weights has a branch of
// its own in that loop, where its matmuls read them as they read any others: packed, and perhaps quantised.
#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/captures.hpp"
#include "graph/composites/experts.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/quantization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

// A copy in `builder` of one expert's part of a constant. The weights themselves are shared.
Value constant_part(Builder& builder, Value all, int64_t expert) {
  const auto* stored = all.as<op::Constant>();
  if (!stored) {
    Values none;
    return gather(capture(builder, {all}, none)[0], index_scalar(builder, expert), 0);
  }
  const auto whole = std::make_shared<const Literal>(stored->value);
  const size_t bytes = whole->bytes().size() / whole->shape()[0];
  return builder.constant({whole->dtype(), to_constants(sizes_between(all, 1, all.rank())),
                           whole->bytes().subspan(expert * bytes, bytes), whole});
}

// `branch(index, x)` for an index from `first` up to `end` that is known only in a run, by bisection.
Value switch_on(Value index, int64_t first, int64_t end, Value x, const std::function<Value(int64_t, Value)>& branch) {
  if (end - first == 1) return branch(first, x);
  const int64_t middle = (first + end) / 2;
  std::vector<Graph> regions;
  for (const auto& [low, high] : {std::pair(first, middle), std::pair(middle, end)}) {
    Builder region = x.builder().nested();
    const Value own_index = region.parameter(index.type());
    const Value result = switch_on(own_index, low, high, region.parameter(x.type()), branch);
    regions.push_back(std::move(region).finish({result}));
  }
  return x.builder().add(op::If{}, {index < static_cast<double>(middle), index, x}, std::move(regions))[0];
}

struct Experts {
  Size count;
  Size outputs;                // for each token
  std::vector<size_t> inputs;  // those of the call that have a part for each expert, along their first axis
  // Gives one expert's results for rows of tokens. In the call, those inputs are that expert's parts.
  Value (*apply)(const Call& expert, Value x);
};

// [tokens, inputs] and [tokens, selections] -> [tokens, selections, outputs]
Value apply_experts(const Call& call, Value x, Value selections, Experts experts) {
  Builder& builder = call.builder();
  require<ModelError>(builder.assume_equal(selections.size(0), x.size(0)), "there are selections for {} of {} tokens",
                      selections.size(0), x.size(0));
  std::erase_if(experts.inputs, [&](size_t index) { return !call.has(index); });
  for (const size_t index : experts.inputs) {
    require<ModelError>(builder.assume_equal(call[index].size(0), experts.count),
                        "input {} is {}, but there are {} experts", index, call[index].type(), experts.count);
  }
  if (element_count(selections.shape()) == 0)
    return broadcast_to(scalar_like(x, 0), joined(selections.shape(), {experts.outputs}));
  require<ModelError>(experts.count != 0, "there are no experts");

  const Size count = element_count(selections.shape());
  const ExpertTiles tiles =
      sort_into_tiles(selections, experts.count, min(count, 2 * experts.count), ceil_div(count, experts.count));
  const bool are_constant =
      std::ranges::all_of(experts.inputs, [&](size_t index) { return builder.is_constant(call[index]); });
  const auto branch = [&](int64_t expert, Value rows) {
    if (expert == call[experts.inputs[0]].size(0))
      return broadcast_to(scalar_like(rows, 0), {rows.size(0), experts.outputs});
    Items parts = call.items();
    for (const size_t index : experts.inputs) parts[index] = constant_part(rows.builder(), call[index], expert);
    return reshape(experts.apply(call.with_inputs(parts), rows), {rows.size(0), experts.outputs});
  };
  Values fixed{x, tiles.experts, tiles.tokens};
  for (const size_t index : experts.inputs) {
    if (!are_constant) fixed.push_back(call[index]);
  }
  const auto iteration = [&](Value tile, const Values& /*carried*/, const Values& given) -> Values {
    const auto read = [](Value data, Value index) { return gather(data, index, 0, op::Gather::Bounds::kClamped); };
    const Value expert = read(given[1], tile);
    const Value rows = read(given[0], read(given[2], tile));
    if (are_constant) return {switch_on(expert, 0, call[experts.inputs[0]].size(0).constant() + 1, rows, branch)};
    Items parts = call.items();
    for (size_t i = 0; i < experts.inputs.size(); ++i) parts[experts.inputs[i]] = read(given[3 + i], expert);
    return {experts.apply(call.with_inputs(parts), rows)};
  };
  const Value results = repeat(builder, tiles.experts.size(0), {}, fixed, iteration)[0];
  return gather(merge_axes(results, 0, 2), tiles.rows, 0, op::Gather::Bounds::kClamped);
}

// The weights are [outputs, inputs].
Value linear_layer(Value x, Value weights, std::optional<Value> bias) {
  const Value product = matmul(x, swap_axes(weights, 0, 1));
  return bias ? product + reshape(*bias, {weights.size(0)}) : product;
}

Value grouped_matmul(const Call& call) {
  const auto apply = [](const Call& expert, Value x) {
    return linear_layer(x, expert.flag("transB") ? expert[1] : swap_axes(expert[1], 0, 1), expert.optional(3));
  };
  const Value weights = call.ranked(1, 3);
  return apply_experts(call, call.ranked(0, 2), call.ranked(2, 2),
                       {weights.size(0), weights.size(call.flag("transB") ? 1 : 2), {1, 3}, apply});
}

// Phi's router. Each of two experts is weighed against just those that come close to it, and are not yet taken.
Value sparse_mixer_weights(Value logits, const Ranked& best) {
  constexpr double kJitter = 0.01;
  const Value all = unsqueeze(logits, {1});
  const Value own = unsqueeze(best.values, {2});
  const Value is_far = (own - all) / maximum(abs(all), own) > 2 * kJitter;
  const Value is_taken =
      (positions(own, 1) > 0) & equal(positions(all, 2), along_axis(take(best.positions, 1, 0), 0, 3));
  return 1 / squeeze(reduce(ScalarOp::kAdd, select(is_far | is_taken, 0, exp(all - own)), {2}), {2});
}

// Each token's experts, and the weight of each.
Ranked route(const Call& call, bool normalizes_by_default) {
  const Value logits = widen(call.ranked(1, 2));
  const int64_t count = call.integer("k", 1);
  require<ModelError>(count > 0 && call.builder().assume_at_most(count, logits.size(1)),
                      "k is {}, but there are {} experts", count, logits.size(1));
  const Ranked best = top_k(logits, 1, count, true);
  if (call.flag("use_sparse_mixer")) {
    require<ModelError>(count == 2, "k is {}, but the sparse mixer selects 2 experts", count);
    return {sparse_mixer_weights(logits, best), best.positions};
  }
  if (call.flag("normalize_routing_weights", normalizes_by_default)) return {softmax(best.values, {1}), best.positions};
  return {exp(best.values - log_sum_exp(logits, {1})), best.positions};
}

// The gate and the linear part come from two layers, or else from one that has them interleaved or side by side.
Value swiglu(const Call& call, Value gate, std::optional<Value> linear) {
  if (!linear) {
    const bool is_interleaved = call.integer("swiglu_fusion", 0) != 2;
    const Size half = floor_div(gate.size(1), 2);
    linear = slice(gate, 1, {is_interleaved ? 1 : half, half, is_interleaved ? 2 : 1});
    gate = slice(gate, 1, {0, half, is_interleaved ? 2 : 1});
  }
  const double limit = call.real("swiglu_limit", INFINITY);
  gate = minimum(gate, limit);
  return gate * sigmoid(gate * call.real("activation_alpha", 1)) *
         (clamp(*linear, -limit, limit) + call.real("activation_beta", 0));
}

Value activate(const Call& call, Value x, std::optional<Value> linear) {
  const std::string_view activation = call.choice("activation_type", {"relu", "gelu", "silu", "swiglu", "identity"});
  if (activation == "swiglu") return swiglu(call, x, linear);
  if (activation == "relu") x = relu(x);
  if (activation == "gelu") x = gelu_tanh(x);
  if (activation == "silu") x = x * sigmoid(x);
  return linear ? x * *linear : x;
}

// Every input after the router's scores has a part for each expert.
Value mix(const Call& call, const Ranked& routes, Value (*apply)(const Call&, Value)) {
  const Value x = call[0];
  Experts experts{call[1].size(1), x.size(-1), {2}, apply};
  for (size_t index = 3; index < call.items().size(); ++index) experts.inputs.push_back(index);
  const Value results = widen(apply_experts(call, merge_axes(x, 0, x.rank() - 1), routes.positions, experts));
  const Value sum = reduce(ScalarOp::kAdd, results * unsqueeze(routes.values, {2}), {1});
  return reshape(cast(sum, x.dtype()), x.shape());
}

// Each layer has weights and a bias. The third layer's results multiply the first one's.
Value float_expert(const Call& expert, Value x) {
  const auto layer = [&](Value input, size_t first) {
    // Older files state the two sizes of the weights the other way round, but hold the same rows.
    const Size outputs = floor_div(element_count(expert[first].shape()), input.size(1));
    return linear_layer(input, reshape(expert[first], {outputs, input.size(1)}), expert.optional(first + 1));
  };
  return layer(activate(expert, layer(x, 2), expert.has(6) ? std::optional(layer(x, 6)) : std::nullopt), 4);
}

// The inputs from `first` on are codes, scales and a bias. A row has one scale, or one for each block.
Value quantized_layer(const Call& expert, Value x, size_t first, size_t zero_point) {
  const int64_t bits = expert.integer("expert_weight_bits", 4);
  require<UnsupportedError>(bits == 2 || bits == 4 || bits == 8, "codes of {} bits are not supported", bits);
  const DType code = bits == 8 ? DType::kU8 : (bits == 4 ? DType::kU4 : DType::kU2);
  const Value codes = unpack(expert.ranked(first, 2), code);
  const Value given = expert[first + 1];
  require<UnsupportedError>(x.builder().assume_equal(codes.size(0), given.size(0)),
                            "an expert's weights {} do not have a row for each of its scales {}. They may be laid out "
                            "for one of ONNX Runtime's CUDA kernels",
                            expert[first].type(), given.type());
  const int64_t block = given.rank() > 1 ? expert.integer("block_size") : kWholeAxis;
  require<ModelError>(block > 0, "block_size is {}, but must be positive", block);
  const Value zero_points = expert.has(zero_point)
                                ? slice_between(unpack(expert[zero_point], code), -1, 0, given.size(-1), 1)
                                : x.builder().scalar(DType::kU8, 1 << (bits - 1));
  const Value weights =
      dequantize(codes, along_axis(given, 0, 2), along_axis(zero_points, 0, 2), {1, block}, x.dtype());
  return linear_layer(x, weights, expert.optional(first + 2));
}

Value quantized_expert(const Call& expert, Value x) {
  const std::optional<Value> linear = expert.has(8) ? std::optional(quantized_layer(expert, x, 8, 13)) : std::nullopt;
  return quantized_layer(expert, activate(expert, quantized_layer(expert, x, 2, 11), linear), 5, 12);
}

constexpr Operator kOperators[] = {
    {"GroupedMatMul", 4, grouped_matmul},
    {"com.microsoft.MoE", 8, [](const Call& call) { return mix(call, route(call, false), float_expert); }},
    // On the CPU, ONNX Runtime normalises this operator's weights, unlike MoE's, without being asked to.
    {"com.microsoft.QMoE", 14, [](const Call& call) { return mix(call, route(call, true), quantized_expert); },
     "integer codes of 2, 4 or 8 bits, not prepacked"},
};

}  // namespace

OperatorSection expert_operators() { return {"Mixtures of experts", kOperators}; }

}  // namespace pumice::onnx

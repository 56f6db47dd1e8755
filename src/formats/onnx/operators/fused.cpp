// What ONNX Runtime's optimisers make of several standard operators, or of one with its channels last. Each is taken
// apart again, since the plan fuses by itself.
#include "base/check.hpp"
#include "formats/onnx/definitions.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

// Applies the operator that the attribute `activation` names, with these attributes.
Value activate(const Call& call, Value x, std::vector<Attribute> attributes) {
  const std::string_view name = call.choice(
      "activation", {"", "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu",
                     "ScaledTanh", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"});
  if (name.empty()) return x;
  const NodeDef node{.domain = call.node().domain, .attributes = std::move(attributes)};
  return lower_as(name, Call(call.scope(), node), {x});
}

Value fused_conv(const Call& call) {
  const std::vector<double> given = call.reals("activation_params", std::vector<double>());
  require<ModelError>(given.size() <= 2, "there are {} activation_params, but the most is 2", given.size());
  const bool is_clip = call.text("activation", "") == "Clip";
  std::vector<Attribute> attributes;
  if (!given.empty()) attributes.push_back({is_clip ? "min" : "alpha", given[0]});
  if (given.size() > 1) attributes.push_back({is_clip ? "max" : "beta", given[1]});
  const Value y = lower_as("Conv", call, {call[0], call[1], call.has(2) ? call.item(2) : Item()});
  return activate(call, call.has(3) ? y + call[3] : y, std::move(attributes));
}

Value fused_gemm(const Call& call) {
  std::vector<Attribute> attributes;
  for (const std::string name : {"alpha", "beta", "gamma"}) {
    if (call.attribute("activation_" + name)) attributes.push_back({name, call.real("activation_" + name)});
  }
  return activate(call, lower_as("Gemm", call, call.items()), std::move(attributes));
}

Value gemm_fast_gelu(const Call& call) {
  const Value product = matmul(call[0], call[1]);
  return gelu_tanh(call.has(2) ? product + call[2] : product);
}

Value bias_split_gelu(const Call& call) {
  const std::vector<Value> halves = split_evenly(call[0] + call[1], -1, 2);
  return halves[0] * gelu(halves[1]);
}

// The standard operator, with the channels of the first `count` inputs and of the result last.
Value with_channels_last(std::string_view name, const Call& call, size_t count) {
  Items inputs = call.items();
  for (size_t i = 0; i < count; ++i) inputs.at(i) = move_axis(call[i], -1, 1);
  return move_axis(lower_as(name, call, std::move(inputs)), 1, -1);
}

Value contrib_qlinear_conv(const Call& call) {
  return call.flag("channels_last") ? with_channels_last("QLinearConv", call, 1)
                                    : lower_as("QLinearConv", call, call.items());
}

// GroupNorm is SkipGroupNorm without its last two inputs, which are added first: a skip connection and a bias.
Items group_norm(const Call& call) {
  const bool is_last = call.flag("channels_last", true);
  const auto channels_first = [&](Value x) { return is_last ? move_axis(x, -1, 1) : x; };
  const auto as_given = [&](Value x) { return is_last ? move_axis(x, 1, -1) : x; };
  const auto per_channel = [&](size_t index) { return along_axis(call.ranked(index, 1), 1, 4); };
  Value x = channels_first(call.ranked(0, 4));
  if (call.has(3)) x = x + (call[3].rank() == 2 ? along_axis(call[3], 0, 4) : channels_first(call.ranked(3, 4)));
  if (call.has(4)) x = x + per_channel(4);
  const Value standardized = standardize_groups(x, call.integer("groups"), call.real("epsilon", 1e-5)).result;
  const Value y = scale_and_shift(standardized, per_channel(1), per_channel(2));
  return {as_given(cast(call.flag("activation") ? y * sigmoid(y) : y, x.dtype())), as_given(x)};
}

constexpr Operator kOperators[] = {
    {"MemcpyFromHost", 1, [](const Call& call) { return call.items(); }},
    {"MemcpyToHost", 1, [](const Call& call) { return call.items(); }},
    {"com.microsoft.BiasAdd", 3, [](const Call& call) { return call[0] + call[1] + call[2]; }},
    {"com.microsoft.BiasSplitGelu", 2, bias_split_gelu},
    {"com.microsoft.FusedConv", 4, fused_conv},
    {"com.microsoft.FusedGemm", 3, fused_gemm},
    {"com.microsoft.GemmFastGelu", 3, gemm_fast_gelu},
    {"com.microsoft.GroupNorm", 3, group_norm},
    {"com.microsoft.NhwcConv", 3, [](const Call& call) { return with_channels_last("Conv", call, 2); }},
    {"com.microsoft.NhwcMaxPool", 1, [](const Call& call) { return with_channels_last("MaxPool", call, 1); }},
    {"com.microsoft.QLinearConv", 9, contrib_qlinear_conv},
    {"com.microsoft.SkipGroupNorm", 5, group_norm},
};

}  // namespace

OperatorSection fused_operators() { return {"Fused by ONNX Runtime", kOperators}; }

}  // namespace pumice::onnx

// Finds where PyTorch's exporters have spelled out the phase of a spectrum.
#include "formats/onnx/phases.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/hash_map.hpp"

namespace pumice::onnx {
namespace {

// These move or scale the elements of their first input, so its zeros stay zeros.
constexpr std::string_view kKeepingZeros[] = {"Cast",    "CastLike", "Div",   "Gather",  "Identity",  "Mul",
                                              "Reshape", "Slice",    "Split", "Squeeze", "Transpose", "Unsqueeze"};

bool is_standard(const NodeDef& node, std::string_view op_type) {
  return node.domain.empty() && node.op_type == op_type && !node.inputs.empty();
}

bool is_fourier_transform(const NodeDef& node) { return is_standard(node, "STFT") || is_standard(node, "DFT"); }

// Exporters cast their constants, and tools that convert a model to f16 put casts between its nodes.
bool keeps_values(const NodeDef& node) {
  constexpr int64_t kFloatCodes[] = {1, 10, 11, 16};  // of TensorProto.DataType
  if (!is_standard(node, "Cast")) return is_standard(node, "Identity") || is_standard(node, "CastLike");
  const auto to = std::ranges::find(node.attributes, "to", &Attribute::name);
  const auto* code = to == node.attributes.end() ? nullptr : std::get_if<int64_t>(&to->value);
  return code && std::ranges::count(kFloatCodes, *code) > 0;
}

// What the nodes so far have said about each name.
class PhaseMatcher {
 public:
  explicit PhaseMatcher(const GraphDef& graph) {
    for (const auto& [name, value] : graph.initializers) note_constant(name, value);
  }

  void note(const NodeDef& node) {
    const auto keeps_zeros = [&](std::string_view op_type) { return is_standard(node, op_type); };
    const bool is_spectral = is_fourier_transform(node) ||
                             (std::ranges::any_of(kKeepingZeros, keeps_zeros) && spectra_.contains(node.inputs[0]));
    for (const std::string_view name : node.outputs) {
      if (name.empty()) continue;
      if (is_spectral) spectra_.insert(name);
      if (keeps_values(node)) origins_.emplace(name, origin(node.inputs[0]));
      producers_.emplace(name, &node);
      if (node.op_type != "Constant" || node.attributes.size() != 1) continue;
      if (const auto* tensor = std::get_if<Literal>(&node.attributes[0].value)) note_constant(name, *tensor);
      if (const auto* number = std::get_if<double>(&node.attributes[0].value)) numbers_.emplace(name, *number);
    }
  }

  // The division in Where(x < 0, Where(y > 0, a + pi, a - pi), a), where a is Atan(y / x) and y is of a spectrum.
  const NodeDef* match(const NodeDef& node) const {
    if (!is_standard(node, "Where") || node.inputs.size() != 3) return nullptr;
    const NodeDef* turned = producer(node.inputs[1], "Where", 3);
    const NodeDef* angle = producer(node.inputs[2], "Atan", 1);
    const NodeDef* slope = angle ? producer(angle->inputs[0], "Div", 2) : nullptr;
    if (!turned || !slope || !spectra_.contains(slope->inputs[0])) return nullptr;
    const bool is_spelled = applies(node.inputs[0], "Less", slope->inputs[1], 0) &&
                            applies(turned->inputs[0], "Greater", slope->inputs[0], 0) &&
                            applies(turned->inputs[1], "Add", node.inputs[2], std::numbers::pi) &&
                            applies(turned->inputs[2], "Sub", node.inputs[2], std::numbers::pi);
    return is_spelled ? slope : nullptr;
  }

 private:
  void note_constant(std::string_view name, const Literal& value) {
    if (value.shape().empty()) numbers_.emplace(name, value[0].real());
  }

  std::string_view origin(std::string_view name) const {
    const auto found = origins_.find(name);
    return found == origins_.end() ? name : found->second;
  }

  const NodeDef* producer(std::string_view name, std::string_view op_type, size_t inputs) const {
    const auto found = producers_.find(origin(name));
    const NodeDef* node = found == producers_.end() ? nullptr : found->second;
    return node && is_standard(*node, op_type) && node->inputs.size() == inputs ? node : nullptr;
  }

  // Whether `result` is op_type(operand, number), with the number perhaps rounded to 16 bits.
  bool applies(std::string_view result, std::string_view op_type, std::string_view operand, double number) const {
    constexpr double kRounding = 0x1p-11;
    const NodeDef* node = producer(result, op_type, 2);
    if (!node || origin(node->inputs[0]) != origin(operand)) return false;
    const auto given = numbers_.find(origin(node->inputs[1]));
    return given != numbers_.end() && std::abs(given->second - number) <= kRounding * number;
  }

  HashMap<std::string_view, const NodeDef*> producers_;
  HashMap<std::string_view, std::string_view> origins_;  // what a cast or a copy was first made from
  HashMap<std::string_view, double> numbers_;
  HashSet<std::string_view> spectra_;
};

}  // namespace

void recognize_phases(GraphDef& graph) {
  if (std::ranges::none_of(graph.nodes, is_fourier_transform)) return;
  PhaseMatcher matcher(graph);
  for (NodeDef& node : graph.nodes) {
    if (const NodeDef* slope = matcher.match(node)) {
      node.inputs = {slope->inputs[0], slope->inputs[1], node.inputs[2]};
      node.role = NodeDef::Role::kPhase;
    }
    matcher.note(node);
  }
  put_in_order(graph);
}

}  // namespace pumice::onnx

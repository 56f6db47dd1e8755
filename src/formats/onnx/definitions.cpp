// What an ONNX file defines, and the order of its nodes.
#include "formats/onnx/definitions.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "base/check.hpp"
#include "base/hash_map.hpp"

namespace pumice::onnx {
namespace {

struct ElementType {
  std::string_view name;
  std::optional<DType> dtype = {};
};

// In the order of TensorProto.DataType, from 1.
constexpr auto kElementTypes = std::to_array<ElementType>({
    {"FLOAT", DType::kF32},
    {"UINT8", DType::kU8},
    {"INT8", DType::kI8},
    {"UINT16", DType::kU16},
    {"INT16", DType::kI16},
    {"INT32", DType::kI32},
    {"INT64", DType::kI64},
    {"STRING"},
    {"BOOL", DType::kBool},
    {"FLOAT16", DType::kF16},
    {"DOUBLE", DType::kF64},
    {"UINT32", DType::kU32},
    {"UINT64", DType::kU64},
    {"COMPLEX64"},
    {"COMPLEX128"},
    {"BFLOAT16", DType::kBF16},
    {"FLOAT8E4M3FN", DType::kF8E4M3FN},
    {"FLOAT8E4M3FNUZ", DType::kF8E4M3FNUZ},
    {"FLOAT8E5M2", DType::kF8E5M2},
    {"FLOAT8E5M2FNUZ", DType::kF8E5M2FNUZ},
    {"UINT4", DType::kU4},
    {"INT4", DType::kI4},
    {"FLOAT4E2M1", DType::kF4E2M1},
    {"FLOAT8E8M0", DType::kF8E8M0},
    {"UINT2", DType::kU2},
    {"INT2", DType::kI2},
    {"FLOAT6E2M3"},
    {"FLOAT6E3M2"},
});

const ElementType& element_type(int64_t code) {
  require<ModelError>(code > 0 && code <= std::ssize(kElementTypes), "{} is not the number of an element type", code);
  return kElementTypes[code - 1];
}

// For each name that a graph defines, the index of its node, or kGiven.
using Producers = HashMap<std::string_view, size_t>;
constexpr size_t kGiven = SIZE_MAX;

Producers find_producers(const GraphDef& graph) {
  Producers producers;
  for (const std::string& name : graph.inputs) {
    require<ModelError>(producers.emplace(name, kGiven).second, "two inputs are named {:?}", name);
  }
  for (const Initializer& initializer : graph.initializers) producers.emplace(initializer.name, kGiven);
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    for (const std::string& name : graph.nodes[index].outputs) {
      if (name.empty() || producers.emplace(name, index).second) continue;
      fail<ModelError>("{}: its output {:?} is defined twice", graph.nodes[index].label(), name);
    }
  }
  return producers;
}

// Depth first with a stack of its own, because a chain of nodes can be long. A sorted graph keeps its order.
std::vector<size_t> sorted_nodes(const GraphDef& graph, const Producers& producers) {
  enum class State : uint8_t { kUnseen, kOpen, kPlaced };
  std::vector<State> states(graph.nodes.size(), State::kUnseen);
  std::vector<size_t> order;
  std::vector<size_t> stack;
  for (size_t index = graph.nodes.size(); index-- > 0;) stack.push_back(index);
  while (!stack.empty()) {
    const size_t index = stack.back();
    if (states[index] != State::kUnseen) {
      if (std::exchange(states[index], State::kPlaced) == State::kOpen) order.push_back(index);
      stack.pop_back();
      continue;
    }
    states[index] = State::kOpen;
    for (const std::string_view name : graph.nodes[index].names_read()) {
      const auto producer = producers.find(name);
      if (producer == producers.end() || producer->second == kGiven) continue;
      if (states[producer->second] == State::kOpen) {
        fail<ModelError>("{}: it is part of a cycle, through its input {:?}", graph.nodes[index].label(), name);
      }
      stack.push_back(producer->second);
    }
  }
  return order;
}

}  // namespace

std::string NodeDef::operator_name() const {
  return (domain.empty() ? "" : domain + ".") + op_type + (overload.empty() ? "" : ":" + overload);
}

std::string NodeDef::label() const {
  const std::string quoted = fmt::format("{:?}", op_type);
  return fmt::format("node {:?} ({})", name, quoted.substr(1, quoted.size() - 2));
}

std::vector<const GraphDef*> NodeDef::subgraphs() const {
  std::vector<const GraphDef*> graphs;
  for (const Attribute& attribute : attributes) {
    if (const auto* graph = std::get_if<std::shared_ptr<const GraphDef>>(&attribute.value))
      graphs.push_back(graph->get());
  }
  return graphs;
}

std::vector<std::string_view> NodeDef::names_read() const {
  std::vector<std::string_view> names(inputs.begin(), inputs.end());
  for (const GraphDef* graph : subgraphs()) names.insert(names.end(), graph->captures.begin(), graph->captures.end());
  std::erase(names, "");
  return names;
}

std::optional<DType> dtype_from_code(int64_t code) { return element_type(code).dtype; }
std::string_view type_name_from_code(int64_t code) { return element_type(code).name; }

void split_off_trims(GraphDef& graph) {
  constexpr std::string_view kSelecting[] = {"Compress", "NonMaxSuppression", "NonZero", "Unique",
                                             "com.microsoft.Unique"};
  std::vector<NodeDef> nodes;
  nodes.reserve(graph.nodes.size());
  for (NodeDef& node : graph.nodes) {
    const size_t index = nodes.size();
    nodes.push_back(std::move(node));
    if (std::ranges::count(kSelecting, nodes[index].operator_name()) == 0) continue;
    for (const std::string& output : std::exchange(nodes[index].outputs, {})) {
      const std::string padded = output.empty() ? "" : output + " (before it is trimmed)";
      const std::string shape = output.empty() ? "" : output + " (its trimmed shape)";
      nodes[index].outputs.insert(nodes[index].outputs.end(), {padded, shape});
      nodes.push_back({.name = nodes[index].name,
                       .op_type = nodes[index].op_type,
                       .inputs = {padded, shape},
                       .outputs = {output},
                       .role = NodeDef::Role::kTrim});
    }
  }
  graph.nodes = std::move(nodes);
}

void put_in_order(GraphDef& graph) {
  graph.captures.clear();
  const Producers producers = find_producers(graph);
  std::vector<size_t> order = sorted_nodes(graph, producers);

  HashSet<std::string_view> used(graph.outputs.begin(), graph.outputs.end());
  const auto is_used = [&](const std::string& name) { return used.contains(name); };
  std::vector<size_t> needed;
  for (; !order.empty(); order.pop_back()) {
    const NodeDef& node = graph.nodes[order.back()];
    if (std::ranges::none_of(node.outputs, is_used)) continue;
    needed.push_back(order.back());
    for (const std::string_view name : node.names_read()) used.insert(name);
  }
  for (const std::string_view name : used) {
    if (!producers.contains(name)) graph.captures.emplace_back(name);
  }
  std::ranges::sort(graph.captures);

  // The names in `used` point into the nodes, so nothing moves until the last of them is read.
  std::erase_if(graph.initializers, [&](const Initializer& initializer) { return !is_used(initializer.name); });
  for (const size_t index : needed) std::ranges::replace_if(graph.nodes[index].outputs, std::not_fn(is_used), "");
  std::vector<NodeDef> nodes;
  nodes.reserve(needed.size());
  for (; !needed.empty(); needed.pop_back()) nodes.push_back(std::move(graph.nodes[needed.back()]));
  graph.nodes = std::move(nodes);
}

}  // namespace pumice::onnx

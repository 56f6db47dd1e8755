// Inputs and outputs that are sequences, optionals or maps.
#include "formats/onnx/containers.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/check.hpp"
#include "graph/primitives.hpp"

namespace pumice::onnx {
namespace {

NodeDef conversion_node(NodeDef::Role role, const std::string& from, const std::string& to, const Container& form) {
  return {.name = role == NodeDef::Role::kPack ? from : to,
          .op_type = "Identity",
          .inputs = {from},
          .outputs = {to},
          .attributes = {{"dtype", static_cast<int64_t>(form.dtype)},
                         {"is_sequence", int64_t{form.is_sequence}},
                         {"is_optional", int64_t{form.is_optional}}},
          .role = role};
}

// Each DictVectorizer that reads the map becomes a Gather of its vocabulary from the row. Gives the row's keys.
template <typename Key>
std::vector<Key> gather_from_row(ModelDef& model, const std::string& map, std::string_view vocabulary_name) {
  std::vector<Key> keys;
  std::map<Key, int64_t> positions;
  for (NodeDef& node : model.graph.nodes) {
    if (std::ranges::count(node.names_read(), map) == 0) continue;
    if (node.operator_name() != "ai.onnx.ml.DictVectorizer" || node.outputs.size() != 1) {
      model.unsupported_types.emplace("maps that are read by anything but DictVectorizer");
      continue;
    }
    const auto found = std::ranges::find(node.attributes, vocabulary_name, &Attribute::name);
    const auto* vocabulary = found != node.attributes.end() ? std::get_if<std::vector<Key>>(&found->value) : nullptr;
    require<ModelError>(vocabulary != nullptr, "{}: it has no {}", node.label(), vocabulary_name);
    std::vector<int64_t> columns;
    for (const Key& key : *vocabulary) {
      const auto [position, is_new] = positions.try_emplace(key, std::ssize(keys));
      if (is_new) keys.push_back(key);
      columns.push_back(position->second);
    }
    const std::string name = node.outputs[0] + " (its columns)";
    model.graph.initializers.push_back({name, Literal::of_integers(DType::kI64, {std::ssize(columns)}, columns)});
    node = {.name = node.name,
            .op_type = "Gather",
            .inputs = {map, name},
            .outputs = node.outputs,
            .attributes = {{"axis", int64_t{1}}}};
  }
  return keys;
}

TensorInfo row_of_map(ModelDef& model, const std::string& name, Container& form, Container::Keys& keys) {
  if (auto* texts = std::get_if<std::vector<std::string>>(&keys)) {
    *texts = gather_from_row<std::string>(model, name, "string_vocabulary");
  } else {
    keys = gather_from_row<int64_t>(model, name, "int64_vocabulary");
  }
  const int64_t count = std::visit([](const auto& list) -> int64_t { return std::ssize(list); }, keys);
  return {name, form.dtype, std::vector<Dimension>{int64_t{1}, count}};
}

TensorInfo packed_port(const std::string& name) { return {name, DType::kU8, std::vector<Dimension>(1)}; }

Literal pack_container(const HostCall& call, const Container& form) {
  const Datum& datum = call.inputs[0];
  const bool is_empty = std::holds_alternative<std::monostate>(datum);
  const auto* sequence = std::get_if<std::vector<ScriptTensor>>(&datum);
  require<ModelError>(is_empty ? form.is_optional : (sequence != nullptr) == form.is_sequence,
                      "the output is not what the model declares");
  if (is_empty) return {DType::kU8, {0}, std::vector<std::byte>()};

  std::vector<std::byte> bytes;
  const auto append = [&](std::span<const std::byte> more) { bytes.insert(bytes.end(), more.begin(), more.end()); };
  const auto append_number = [&](int64_t number) { append(std::as_bytes(std::span(&number, 1))); };
  const auto tensors = sequence ? std::span(*sequence) : std::span(&std::get<ScriptTensor>(datum), 1);
  append_number(std::ssize(tensors));
  for (const ScriptTensor& tensor : tensors) {
    const Literal value = call.host.read(tensor);
    require<ModelError>(value.dtype() == form.dtype, "the output is declared to hold {}, but holds {}", form.dtype,
                        value.dtype());
    append_number(std::ssize(value.shape()));
    std::ranges::for_each(value.shape(), append_number);
    append(value.bytes());
    require<UnsupportedError>(std::ssize(bytes) <= kMaxElements, "the output has over {} bytes", kMaxElements);
  }
  const int64_t size = std::ssize(bytes);
  return {DType::kU8, {size}, std::move(bytes)};
}

Datum unpack_container(const HostCall& call, const Container& form) {
  const Literal packed = call.host.read(std::get<ScriptTensor>(call.inputs[0]));
  std::span<const std::byte> rest = packed.bytes();
  if (rest.empty() && form.is_optional) return {};

  const auto check = [](bool holds) {
    require<ModelError>(holds, "the input is not a packed sequence or optional, which only Python makes of a list");
  };
  const auto take = [&](size_t count) {
    check(count <= rest.size());
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  const auto take_number = [&](int64_t limit) {
    int64_t number = 0;
    std::memcpy(&number, take(sizeof number).data(), sizeof number);
    check(number >= 0 && number <= limit);
    return number;
  };
  std::vector<ScriptTensor> tensors;
  for (int64_t count = take_number(kMaxElements); count > 0; --count) {
    std::vector<int64_t> shape(take_number(kMaxRank));
    int64_t elements = 1;
    for (int64_t& size : shape) {
      size = take_number(kMaxElements);
      elements = std::min(elements * size, kMaxElements + 1);  // too many to take, and too few to overflow
    }
    const std::span<const std::byte> bytes = take(elements * size_of(form.dtype));
    tensors.emplace_back(Literal(form.dtype, std::move(shape), std::vector(bytes.begin(), bytes.end())));
  }
  check(rest.empty() && (form.is_sequence || tensors.size() == 1));
  return form.is_sequence ? Datum(std::move(tensors)) : Datum(tensors[0]);
}

}  // namespace

void pass_containers_as_tensors(ModelDef& model) {
  if (model.input_containers.empty() && model.output_containers.empty()) return;
  GraphDef& graph = model.graph;
  for (size_t index = 0; index < model.inputs.size(); ++index) {
    const std::string name = model.inputs[index].name;
    const auto found = model.input_containers.find(name);
    if (found == model.input_containers.end()) continue;
    Container& form = found->second;
    model.inputs[index] = form.keys ? row_of_map(model, name, form, *form.keys) : packed_port(name);
    if (form.keys) continue;
    graph.inputs[index] = name + " (before it is unpacked)";
    graph.nodes.push_back(conversion_node(NodeDef::Role::kUnpack, graph.inputs[index], name, form));
  }
  for (size_t index = 0; index < model.outputs.size(); ++index) {
    const std::string name = model.outputs[index].name;
    const auto found = model.output_containers.find(name);
    if (found == model.output_containers.end()) continue;
    model.outputs[index] = packed_port(name);
    graph.outputs[index] = fmt::format("{} (packed as output {})", name, index);
    graph.nodes.push_back(conversion_node(NodeDef::Role::kPack, name, graph.outputs[index], found->second));
  }
  model.opsets.try_emplace("", 13);  // a model that has only ai.onnx.ml's operators need not import the standard ones
  put_in_order(graph);
}

Data convert_container(const HostCall& call) {
  const Container form{static_cast<DType>(call.integer("dtype")), call.flag("is_sequence"), call.flag("is_optional")};
  return {call.node().role == NodeDef::Role::kPack ? ScriptTensor(pack_container(call, form))
                                                   : unpack_container(call, form)};
}

}  // namespace pumice::onnx

// What Python needs to know of an ONNX model beyond its tensors, as JSON.
#include "formats/onnx/description.hpp"

#include <nlohmann/json.hpp>

#include "base/visit.hpp"

namespace pumice::onnx {
namespace {

using nlohmann::json;

std::string dumped(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

json json_of(const std::vector<Dimension>& dimensions) {
  json list = json::array();
  for (const Dimension& dimension : dimensions) {
    list.push_back(match(
        dimension, [](std::monostate) { return json(); }, [](int64_t size) { return json(size); },
        [](const std::string& name) { return json(name); }));
  }
  return list;
}

json json_of(const std::map<std::string, Container>& containers) {
  json forms = json::object();
  for (const auto& [name, container] : containers) {
    json& form = forms[name];
    form["dtype"] = name_of(container.dtype);
    form["is_sequence"] = container.is_sequence;
    form["is_optional"] = container.is_optional;
    if (container.shape) form["shape"] = json_of(*container.shape);
    if (!container.keys) continue;
    form["has_text_keys"] = std::holds_alternative<std::vector<std::string>>(*container.keys);
    std::visit([&](const auto& keys) { form["keys"] = keys; }, *container.keys);
  }
  return forms;
}

}  // namespace

std::string describe_containers(const ModelDef& model) {
  if (model.input_containers.empty() && model.output_containers.empty()) return "";
  json ports;
  ports["inputs"] = json_of(model.input_containers);
  ports["outputs"] = json_of(model.output_containers);
  return dumped(ports);
}

std::string describe_file(const ModelDef& model) {
  const Metadata& metadata = model.metadata;
  json file;
  file["metadata"] = metadata.texts;
  file["metadata"]["version"] = metadata.version;
  file["metadata"]["custom_metadata_map"] = metadata.properties;
  for (const auto& [denotation, dimensions] : metadata.denotations)
    file["denotations"][denotation] = json_of(dimensions);
  for (const TensorInfo& tensor : model.overridable_initializers) {
    const json shape = tensor.shape ? json_of(*tensor.shape) : json();
    file["overridable"].push_back(json::array({tensor.name, name_of(tensor.dtype), shape}));
  }
  return dumped(file);
}

}  // namespace pumice::onnx

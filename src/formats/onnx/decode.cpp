// Reads the protocol buffer of an ONNX model.
#include "formats/onnx/decode.hpp"

#include <onnx-ml.upb.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/check.hpp"
#include "base/hash_map.hpp"
#include "formats/onnx/containers.hpp"
#include "formats/onnx/labels.hpp"
#include "formats/onnx/phases.hpp"
#include "formats/tensors/bytes.hpp"
#include "graph/quantized.hpp"

namespace pumice::onnx {
namespace {

// Each graph inside a node takes three levels of messages.
constexpr uint16_t kMaxMessageDepth = 100;

std::string text(upb_StringView view) { return view.size == 0 ? std::string() : std::string(view.data, view.size); }

template <typename Element, typename Message>
std::span<const Element> repeated(const Element* (*field)(const Message*, size_t*),
                                  const std::type_identity_t<Message>* message) {
  size_t count = 0;
  const Element* elements = field(message, &count);
  return {elements, count};
}

std::vector<std::string> texts(std::span<const upb_StringView> views) {
  std::vector<std::string> strings(views.size());
  std::ranges::transform(views, strings.begin(), text);
  return strings;
}

std::string domain_name(upb_StringView view) { return text(view) == "ai.onnx" ? "" : text(view); }

Opsets opsets(std::span<const onnx_OperatorSetIdProto* const> imports) {
  Opsets versions;
  for (const auto* entry : imports) {
    versions[domain_name(onnx_OperatorSetIdProto_domain(entry))] = onnx_OperatorSetIdProto_version(entry);
  }
  return versions;
}

// What people pass for an ONNX file by mistake, told by its first bytes.
std::string_view diagnose(std::span<const std::byte> bytes) {
  const std::string_view start = formats::as_text(bytes);
  if (start.empty()) return "it is empty";
  if (start.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer; fetch the file with `git lfs pull`";
  if (start.starts_with("PK\3\4"))
    return "it is a zip archive, such as a PyTorch or Keras checkpoint; export the model to ONNX";
  if (start.starts_with("\x80\2") || start.starts_with("\x80\4"))
    return "it is a pickle, such as a PyTorch checkpoint; export the model to ONNX";
  if (start.size() > 8 && start.substr(8).starts_with("{\""))
    return "it is a safetensors file, which has weights but no graph";
  if (start.starts_with("GGUF")) return "it is a GGUF file";
  if (start.starts_with("<")) return "it is a web page or other markup, perhaps from a failed download";
  if (start.size() >= INT32_MAX) return "it is over 2 GiB, the limit of a protocol buffer";
  return start.starts_with("\x08") ? "it is truncated or damaged" : "it has another format";
}

size_t parse_count(std::string_view key, std::string_view digits) {
  size_t count = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
  require<ModelError>(error == std::errc() && end == digits.data() + digits.size(),
                      "the {} of its external data is {:?}, which is not a count of bytes", key, digits);
  return count;
}

Size count_elements(std::span<const int64_t> shape) {
  require<ModelError>(std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }),
                      "the shape {} has a negative size", to_string(shape));
  return element_count(to_shape(shape));
}

// Values in the typed fields are at least as wide as their elements, whose bits are the low ones.
template <typename T>
std::vector<std::byte> narrowed(std::span<const T> values, DType dtype) {
  const size_t width = size_of(dtype);
  std::vector<std::byte> bytes(values.size() * width);
  for (size_t i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * width], &values[i], width);
  return bytes;
}

std::vector<std::byte> typed_data(const onnx_TensorProto* tensor, DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return narrowed(repeated(onnx_TensorProto_float_data, tensor), dtype);
    case DType::kF64:
      return narrowed(repeated(onnx_TensorProto_double_data, tensor), dtype);
    case DType::kI64:
      return narrowed(repeated(onnx_TensorProto_int64_data, tensor), dtype);
    case DType::kU32:
    case DType::kU64:
      return narrowed(repeated(onnx_TensorProto_uint64_data, tensor), dtype);
    default:
      return narrowed(repeated(onnx_TensorProto_int32_data, tensor), dtype);
  }
}

Metadata read_metadata(const onnx_ModelProto* proto) {
  const onnx_GraphProto* graph = onnx_ModelProto_graph(proto);
  Metadata metadata{.texts = {{"producer_name", text(onnx_ModelProto_producer_name(proto))},
                              {"domain", text(onnx_ModelProto_domain(proto))},
                              {"description", text(onnx_ModelProto_doc_string(proto))},
                              {"graph_name", text(onnx_GraphProto_name(graph))},
                              {"graph_description", text(onnx_GraphProto_doc_string(graph))}},
                    .version = onnx_ModelProto_model_version(proto)};
  for (const auto* entry : repeated(onnx_ModelProto_metadata_props, proto))
    metadata.properties[text(onnx_StringStringEntryProto_key(entry))] = text(onnx_StringStringEntryProto_value(entry));
  return metadata;
}

class Decoder {
 public:
  explicit Decoder(Storage& storage) : storage_(storage) {}

  ModelDef read_model(const onnx_ModelProto* proto, const std::set<std::string>& as_inputs) && {
    const onnx_GraphProto* graph = onnx_ModelProto_graph(proto);
    model_.opsets = opsets(repeated(onnx_ModelProto_opset_import, proto));
    // ONNX Runtime lets a model use these without importing them, and its older tools wrote such models.
    model_.opsets.insert({{"com.microsoft", 1}, {"ai.onnx.ml", 5}});
    model_.metadata = read_metadata(proto);
    model_.graph = read_graph(graph, as_inputs);
    labels_.encode(model_.graph, model_.unsupported_types);
    read_inputs(proto, as_inputs);
    for (const auto* output : repeated(onnx_GraphProto_output, graph)) model_.outputs.push_back(read_output(output));
    for (const auto* function : repeated(onnx_ModelProto_functions, proto)) read_function(function);
    pass_containers_as_tensors(model_);
    return std::move(model_);
  }

  Initializer read_lone_tensor(const onnx_TensorProto* proto) && {
    Literal value = read_tensor(proto);
    if (!model_.unsupported_types.empty())
      fail<ModelError>("the element type {} is not supported", *model_.unsupported_types.begin());
    return {text(onnx_TensorProto_name(proto)), std::move(value)};
  }

 private:
  std::optional<DType> read_dtype(int32_t code) {
    const std::optional<DType> dtype = dtype_from_code(code);
    if (!dtype) model_.unsupported_types.emplace(type_name_from_code(code));
    return dtype;
  }

  void read_inputs(const onnx_ModelProto* proto, const std::set<std::string>& as_inputs) {
    const onnx_GraphProto* graph = onnx_ModelProto_graph(proto);
    const HashSet<std::string> inputs(model_.graph.inputs.begin(), model_.graph.inputs.end());
    for (const auto* input : repeated(onnx_GraphProto_input, graph)) {
      const onnx_TypeProto* type = onnx_ValueInfoProto_type(input);
      const onnx_TypeProto_Tensor* tensor = type ? onnx_TypeProto_tensor_type(type) : nullptr;
      const bool is_input = inputs.contains(text(onnx_ValueInfoProto_name(input)));
      if (is_input) model_.inputs.push_back(read_port(input, true));
      if (!tensor) continue;
      if (is_input) read_denotations(tensor);
      // Before version 4 of the format, every initializer had to be listed as an input.
      const bool has_default = !is_input || as_inputs.contains(model_.inputs.back().name);
      if (has_default && onnx_ModelProto_ir_version(proto) >= 4 && onnx_TypeProto_Tensor_elem_type(tensor) != 0) {
        if (const std::optional<DType> dtype = dtype_from_code(onnx_TypeProto_Tensor_elem_type(tensor)))
          model_.overridable_initializers.push_back(
              {text(onnx_ValueInfoProto_name(input)), *dtype, read_shape(tensor)});
      }
    }
    for (const auto* tensor : repeated(onnx_GraphProto_initializer, graph)) {
      const std::string name = text(onnx_TensorProto_name(tensor));
      if (!as_inputs.contains(name) || inputs.contains(name)) continue;
      const auto sizes = repeated(onnx_TensorProto_dims, tensor);
      model_.graph.inputs.push_back(name);
      model_.inputs.push_back({name, read_dtype(onnx_TensorProto_data_type(tensor)).value_or(DType::kF32),
                               std::vector<Dimension>(sizes.begin(), sizes.end())});
      std::erase(model_.graph.captures, name);
    }
  }

  void read_denotations(const onnx_TypeProto_Tensor* tensor) {
    const onnx_TensorShapeProto* shape = onnx_TypeProto_Tensor_shape(tensor);
    if (!shape) return;
    for (const auto* dimension : repeated(onnx_TensorShapeProto_dim, shape)) {
      const std::string denotation = text(onnx_TensorShapeProto_Dimension_denotation(dimension));
      if (!denotation.empty()) model_.metadata.denotations[denotation].push_back(read_dimension(dimension));
    }
  }

  // A sequence of tensors, an optional tensor or sequence, or for an input a map of numbers.
  std::optional<Container> read_container(const onnx_TypeProto* type, bool is_input) {
    Container container;
    if (const auto* map = onnx_TypeProto_map_type(type); map && is_input) {
      const bool has_text_keys = onnx_TypeProto_Map_key_type(map) == onnx_TensorProto_STRING;
      container.keys = has_text_keys ? Container::Keys(std::vector<std::string>()) : Container::Keys();
      type = onnx_TypeProto_Map_value_type(map);
    } else {
      if (const auto* optional = onnx_TypeProto_optional_type(type)) {
        container.is_optional = true;
        type = onnx_TypeProto_Optional_elem_type(optional);
      }
      if (const auto* sequence = type ? onnx_TypeProto_sequence_type(type) : nullptr) {
        container.is_sequence = true;
        type = onnx_TypeProto_Sequence_elem_type(sequence);
      }
    }
    const onnx_TypeProto_Tensor* tensor = type ? onnx_TypeProto_tensor_type(type) : nullptr;
    if (!tensor) return std::nullopt;
    container.dtype = read_dtype(onnx_TypeProto_Tensor_elem_type(tensor)).value_or(DType::kF32);
    container.shape = read_shape(tensor);
    return container;
  }

  TensorInfo read_port(const onnx_ValueInfoProto* proto, bool is_input) {
    TensorInfo port{text(onnx_ValueInfoProto_name(proto)), DType::kF32, std::nullopt};
    const onnx_TypeProto* type = onnx_ValueInfoProto_type(proto);
    const onnx_TypeProto_Tensor* tensor = type ? onnx_TypeProto_tensor_type(type) : nullptr;
    if (type && !tensor && onnx_TypeProto_value_case(type) != onnx_TypeProto_value_NOT_SET) {
      if (const std::optional<Container> container = read_container(type, is_input)) {
        (is_input ? model_.input_containers : model_.output_containers).emplace(port.name, *container);
      } else {
        model_.unsupported_types.emplace("sparse tensors or nested containers as inputs or outputs");
      }
      return port;
    }
    const int32_t code = tensor ? onnx_TypeProto_Tensor_elem_type(tensor) : 0;
    require<ModelError>(code != 0 || !is_input, "the input {:?} has no element type", port.name);
    if (code == 0) {
      model_.untyped_outputs.insert(port.name);
      return port;
    }
    port.dtype = read_dtype(code).value_or(DType::kF32);
    port.shape = read_shape(tensor);
    return port;
  }

  static std::optional<std::vector<Dimension>> read_shape(const onnx_TypeProto_Tensor* tensor) {
    const onnx_TensorShapeProto* shape = onnx_TypeProto_Tensor_shape(tensor);
    if (!shape) return std::nullopt;
    std::vector<Dimension> dimensions;
    for (const auto* dimension : repeated(onnx_TensorShapeProto_dim, shape))
      dimensions.push_back(read_dimension(dimension));
    return dimensions;
  }

  TensorInfo read_output(const onnx_ValueInfoProto* proto) {
    const std::string name = text(onnx_ValueInfoProto_name(proto));
    std::optional<Labels> labels = labels_.labels_of(name);
    if (!labels) return read_port(proto, false);
    if (labels->of == Labels::Of::kColumns)
      return {name, DType::kF32, std::vector<Dimension>{{}, std::ssize(labels->values)}, std::move(labels)};
    const onnx_TypeProto* type = onnx_ValueInfoProto_type(proto);
    const onnx_TypeProto_Tensor* tensor = type ? onnx_TypeProto_tensor_type(type) : nullptr;
    return {name, DType::kI64, tensor ? read_shape(tensor) : std::nullopt, std::move(labels)};
  }

  // Some exporters write an unknown size as -1 or "?".
  static Dimension read_dimension(const onnx_TensorShapeProto_Dimension* proto) {
    const int64_t size = onnx_TensorShapeProto_Dimension_dim_value(proto);
    if (onnx_TensorShapeProto_Dimension_has_dim_value(proto) && size >= 0) return size;
    std::string name = text(onnx_TensorShapeProto_Dimension_dim_param(proto));
    return name.empty() || name == "?" ? Dimension() : Dimension(std::move(name));
  }

  GraphDef read_graph(const onnx_GraphProto* proto, const std::set<std::string>& as_inputs = {}) {
    const bool was_in_main = std::exchange(is_in_main_, !std::exchange(has_entered_main_, true));
    GraphDef graph;
    HashSet<std::string> initialized;
    for (const auto* tensor : repeated(onnx_GraphProto_initializer, proto)) {
      const std::string name = text(onnx_TensorProto_name(tensor));
      if (as_inputs.contains(name)) continue;
      require<ModelError>(initialized.insert(name).second, "two initializers are named {:?}", name);
      graph.initializers.push_back({name, read_tensor(tensor)});
    }
    for (const auto* sparse : repeated(onnx_GraphProto_sparse_initializer, proto)) {
      const Literal value = read_sparse(sparse);
      const std::string name = text(onnx_TensorProto_name(onnx_SparseTensorProto_values(sparse)));
      require<ModelError>(initialized.insert(name).second, "two initializers are named {:?}", name);
      graph.initializers.push_back({name, value});
    }
    for (const auto* input : repeated(onnx_GraphProto_input, proto)) {
      std::string name = text(onnx_ValueInfoProto_name(input));
      if (!initialized.contains(name)) graph.inputs.push_back(std::move(name));
    }
    for (const auto* output : repeated(onnx_GraphProto_output, proto)) {
      const onnx_TypeProto* type = onnx_ValueInfoProto_type(output);
      const onnx_TypeProto_Tensor* tensor = type ? onnx_TypeProto_tensor_type(type) : nullptr;
      if (!is_in_main_ && tensor && onnx_TypeProto_Tensor_elem_type(tensor) != 0)
        graph.declared_outputs.emplace(graph.outputs.size(), read_port(output, false));
      graph.outputs.push_back(text(onnx_ValueInfoProto_name(output)));
    }
    for (const auto* node : repeated(onnx_GraphProto_node, proto)) graph.nodes.push_back(read_node(node));
    split_off_trims(graph);
    put_in_order(graph);
    recognize_phases(graph);
    is_in_main_ = was_in_main;
    return graph;
  }

  void read_function(const onnx_FunctionProto* proto) {
    FunctionDef function;
    function.opsets = opsets(repeated(onnx_FunctionProto_opset_import, proto));
    function.opsets.insert(model_.opsets.begin(), model_.opsets.end());
    for (const auto* fallback : repeated(onnx_FunctionProto_attribute_proto, proto))
      function.defaults.push_back(read_attribute(fallback));
    function.body.inputs = texts(repeated(onnx_FunctionProto_input, proto));
    function.body.outputs = texts(repeated(onnx_FunctionProto_output, proto));
    for (const auto* node : repeated(onnx_FunctionProto_node, proto)) function.body.nodes.push_back(read_node(node));
    split_off_trims(function.body);
    put_in_order(function.body);
    recognize_phases(function.body);
    const NodeDef call{.op_type = text(onnx_FunctionProto_name(proto)),
                       .domain = domain_name(onnx_FunctionProto_domain(proto)),
                       .overload = text(onnx_FunctionProto_overload(proto))};
    model_.functions.emplace(call.operator_name(), std::move(function));
  }

  NodeDef read_node(const onnx_NodeProto* proto) {
    NodeDef node{.name = text(onnx_NodeProto_name(proto)),
                 .op_type = text(onnx_NodeProto_op_type(proto)),
                 .domain = domain_name(onnx_NodeProto_domain(proto)),
                 .overload = text(onnx_NodeProto_overload(proto)),
                 .inputs = texts(repeated(onnx_NodeProto_input, proto)),
                 .outputs = texts(repeated(onnx_NodeProto_output, proto))};
    for (const std::string& output : node.outputs) {
      if (node.name.empty()) node.name = output;
    }
    try {
      for (const auto* attribute : repeated(onnx_NodeProto_attribute, proto))
        node.attributes.push_back(read_attribute(attribute));
    } catch (const ModelError& error) {
      fail<ModelError>("{}: {}", node.label(), error.what());
    }
    return node;
  }

  Attribute read_attribute(const onnx_AttributeProto* proto) {
    const std::string name = text(onnx_AttributeProto_name(proto));
    if (std::string target = text(onnx_AttributeProto_ref_attr_name(proto)); !target.empty()) {
      return {name, Attribute::Reference{std::move(target)}};
    }
    if (const auto* tensor = onnx_AttributeProto_t(proto)) return {name, read_tensor(tensor)};
    if (const auto* sparse = onnx_AttributeProto_sparse_tensor(proto)) return {name, read_sparse(sparse)};
    if (const auto* graph = onnx_AttributeProto_g(proto))
      return {name, std::make_shared<const GraphDef>(read_graph(graph))};
    const auto integers = repeated(onnx_AttributeProto_ints, proto);
    const auto reals = repeated(onnx_AttributeProto_floats, proto);
    switch (onnx_AttributeProto_type(proto)) {
      case onnx_AttributeProto_INT:
        return {name, onnx_AttributeProto_i(proto)};
      case onnx_AttributeProto_FLOAT:
        return {name, double{onnx_AttributeProto_f(proto)}};
      case onnx_AttributeProto_STRING:
        return {name, text(onnx_AttributeProto_s(proto))};
      case onnx_AttributeProto_INTS:
        return {name, std::vector<int64_t>(integers.begin(), integers.end())};
      case onnx_AttributeProto_FLOATS:
        return {name, std::vector<double>(reals.begin(), reals.end())};
      case onnx_AttributeProto_STRINGS:
        return {name, texts(repeated(onnx_AttributeProto_strings, proto))};
      default:
        return {name, {}};
    }
  }

  Literal read_tensor(const onnx_TensorProto* proto) {
    try {
      const auto dimensions = repeated(onnx_TensorProto_dims, proto);
      if (is_in_main_ && onnx_TensorProto_data_type(proto) == onnx_TensorProto_STRING)
        return labels_.add_tensor({dimensions.begin(), dimensions.end()},
                                  texts(repeated(onnx_TensorProto_string_data, proto)));
      const std::optional<DType> dtype = read_dtype(onnx_TensorProto_data_type(proto));
      if (!dtype) return Literal(Scalar::of_integer(DType::kBool, 0));
      return read_elements(proto, *dtype, {dimensions.begin(), dimensions.end()});
    } catch (const ModelError& error) {
      fail<ModelError>("tensor {:?}: {}", text(onnx_TensorProto_name(proto)), error.what());
    }
  }

  // As a dense tensor. Each value has its row-major position, or its coordinates.
  Literal read_sparse(const onnx_SparseTensorProto* proto) {
    constexpr int64_t kMaxDenseElements = int64_t{1} << 26;
    require<ModelError>(onnx_SparseTensorProto_has_values(proto) && onnx_SparseTensorProto_has_indices(proto),
                        "a sparse tensor lacks its values or its indices");
    const Literal values = read_tensor(onnx_SparseTensorProto_values(proto));
    const std::vector<int64_t> indices = read_tensor(onnx_SparseTensorProto_indices(proto)).integers();
    const auto shape = repeated(onnx_SparseTensorProto_dims, proto);
    const int64_t count = count_elements(shape).constant();
    require<UnsupportedError>(count <= kMaxDenseElements, "a sparse tensor has over {} elements", kMaxDenseElements);
    const std::span<const int64_t> extents = indices.size() == values.size() ? std::span(&count, 1) : shape;
    require<ModelError>(indices.size() == values.size() * extents.size(),
                        "a sparse tensor's indices do not suit its values");
    const size_t width = size_of(values.dtype());
    std::vector<std::byte> bytes(count * width);
    auto index = indices.begin();
    for (size_t i = 0; i < values.size(); ++i) {
      int64_t position = 0;
      for (const int64_t extent : extents) {
        require<ModelError>(*index >= 0 && *index < extent, "a sparse tensor's index {} is out of range", *index);
        position = position * extent + *index++;
      }
      std::memcpy(&bytes[position * width], &values.bytes()[i * width], width);
    }
    return {values.dtype(), {shape.begin(), shape.end()}, std::move(bytes)};
  }

  Literal read_elements(const onnx_TensorProto* proto, DType dtype, std::vector<int64_t> shape) {
    if (is_small(dtype) && small_type(dtype).bits < 8) {
      const int64_t bytes = packed_bytes(dtype, count_elements(shape).constant());
      return Literal::of_packed(dtype, std::move(shape), read_elements(proto, DType::kU8, {bytes}));
    }
    if (onnx_TensorProto_data_location(proto) == onnx_TensorProto_EXTERNAL)
      return read_external(proto, dtype, std::move(shape));
    const upb_StringView raw = onnx_TensorProto_raw_data(proto);
    if (raw.size == 0) return {dtype, std::move(shape), typed_data(proto, dtype)};
    const auto bytes = std::as_bytes(std::span(raw.data, raw.size));
    const SharedBytes& whole = storage_.model();
    // The decoder copies what lies in the last few bytes of its input.
    if (std::less()(bytes.data(), whole.bytes.data()) || std::less()(&whole.bytes.back(), bytes.data())) {
      return {dtype, std::move(shape), {bytes.begin(), bytes.end()}};
    }
    return {dtype, std::move(shape), bytes, whole.owner, whole.backing};
  }

  Literal read_external(const onnx_TensorProto* proto, DType dtype, std::vector<int64_t> shape) {
    std::string location;
    size_t offset = 0;
    size_t length = (count_elements(shape) * static_cast<int64_t>(size_of(dtype))).constant();
    for (const auto* entry : repeated(onnx_TensorProto_external_data, proto)) {
      const std::string key = text(onnx_StringStringEntryProto_key(entry));
      const std::string value = text(onnx_StringStringEntryProto_value(entry));
      if (key == "location") location = value;
      if (key == "offset") offset = parse_count(key, value);
      if (key == "length") length = parse_count(key, value);
    }
    require<ModelError>(!location.empty(), "its external data has no location");
    const SharedBytes file = storage_.external(location);
    require<ModelError>(offset <= file.bytes.size() && length <= file.bytes.size() - offset,
                        "its data is {} bytes from offset {} of {:?}, but that file has only {} bytes", length, offset,
                        location, file.bytes.size());
    return {dtype, std::move(shape), file.bytes.subspan(offset, length), file.owner, file.backing};
  }

  Storage& storage_;
  ModelDef model_;
  LabelCoder labels_;
  bool has_entered_main_ = false;
  bool is_in_main_ = false;  // and not in one of its subgraphs
};

/// A message whose strings lie in the bytes that it was parsed from.
template <typename Message>
struct Parsed {
  Parsed(std::span<const std::byte> bytes, const upb_MiniTable& table)
      : message(arena ? reinterpret_cast<Message*>(upb_Message_New(&table, arena.get())) : nullptr) {
    if (!message) throw std::bad_alloc();
    if (bytes.empty() || bytes.size() >= INT32_MAX) return;
    const auto options = static_cast<int>(kUpb_DecodeOption_AliasString | upb_DecodeOptions_MaxDepth(kMaxMessageDepth));
    status = upb_Decode(reinterpret_cast<const char*>(bytes.data()), bytes.size(),
                        reinterpret_cast<upb_Message*>(message), &table, nullptr, options, arena.get());
    if (status == kUpb_DecodeStatus_OutOfMemory) throw std::bad_alloc();
  }

  std::unique_ptr<upb_Arena, void (*)(upb_Arena*)> arena{upb_Arena_New(), upb_Arena_Free};
  Message* message;
  upb_DecodeStatus status = kUpb_DecodeStatus_Malformed;
};

}  // namespace

Initializer decode_tensor(Storage& storage) {
  const auto [arena, proto, status] = Parsed<onnx_TensorProto>(storage.model().bytes, onnx__TensorProto_msg_init);
  require<ModelError>(status == kUpb_DecodeStatus_Ok && onnx_TensorProto_has_data_type(proto),
                      "it is not an ONNX tensor, or is damaged");
  return Decoder(storage).read_lone_tensor(proto);
}

ModelDef decode(Storage& storage, const std::set<std::string>& as_inputs) {
  const std::span<const std::byte> bytes = storage.model().bytes;
  const auto [arena, proto, status] = Parsed<onnx_ModelProto>(bytes, onnx__ModelProto_msg_init);
  require<UnsupportedError>(status != kUpb_DecodeStatus_MaxDepthExceeded, "{} nests graphs more than {} deep",
                            storage.description(), kMaxMessageDepth / 3 - 3);
  // The operator sets come after the graph, so a file that is cut between them lacks them.
  if (status != kUpb_DecodeStatus_Ok || !onnx_ModelProto_has_graph(proto) ||
      repeated(onnx_ModelProto_opset_import, proto).empty()) {
    fail<ModelError>("{} is not an ONNX model: {}", storage.description(), diagnose(bytes));
  }
  return Decoder(storage).read_model(proto, as_inputs);
}

}  // namespace pumice::onnx

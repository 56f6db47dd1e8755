// Text and maps as a model's outputs.
#include "formats/onnx/labels.hpp"

#include <algorithm>
#include <numeric>

#include "formats/onnx/attributes.hpp"
#include "formats/onnx/scope.hpp"

namespace pumice::onnx {
namespace {

// Of TensorProto.DataType.
constexpr int64_t kInt64Code = 7;
constexpr int64_t kStringCode = 8;

// These move the elements of their first input, and take only numbers beside it.
constexpr std::string_view kMovingElements[] = {"Expand",
                                                "Flatten",
                                                "Gather",
                                                "GatherElements",
                                                "GatherND",
                                                "Identity",
                                                "Reshape",
                                                "Slice",
                                                "Squeeze",
                                                "Tile",
                                                "Transpose",
                                                "Unsqueeze",
                                                "ai.onnx.ml.ArrayFeatureExtractor"};

Attribute* find_attribute(NodeDef& node, std::string_view name) {
  const auto found = std::ranges::find(node.attributes, name, &Attribute::name);
  return found == node.attributes.end() ? nullptr : &*found;
}

void set_attribute(NodeDef& node, Attribute attribute) {
  std::erase_if(node.attributes, [&](const Attribute& other) { return other.name == attribute.name; });
  node.attributes.push_back(std::move(attribute));
}

Labels keys_of_map(const NodeDef& zip_map) {
  const Attributes attributes(zip_map, nullptr);
  Labels keys{Labels::Of::kColumns};
  for (const std::string& key : attributes.texts("classlabels_strings", {})) keys.values.emplace_back(key);
  if (!keys.values.empty()) return keys;
  for (const int64_t key : attributes.integers("classlabels_int64s")) keys.values.emplace_back(key);
  return keys;
}

// CategoryMapper and the first LabelEncoder go either way between two lists. Names them as keys and values.
void orient_lookup(NodeDef& node, bool takes_text) {
  if (Attribute* classes = find_attribute(node, "classes_strings")) {
    Integers positions(Attributes(node, nullptr).texts(classes->name, {}).size());
    std::iota(positions.begin(), positions.end(), 0);
    classes->name = "cats_strings";
    set_attribute(node, {"cats_int64s", positions});
  }
  if (Attribute* strings = find_attribute(node, "cats_strings"))
    strings->name = takes_text ? "keys_strings" : "values_strings";
  if (Attribute* numbers = find_attribute(node, "cats_int64s"))
    numbers->name = takes_text ? "values_int64s" : "keys_int64s";
}

}  // namespace

std::vector<int64_t> LabelCoder::codes_of(const std::vector<std::string>& strings) {
  std::vector<int64_t> codes;
  for (const std::string& string : strings) {
    const auto [entry, is_new] = codes_.try_emplace(string, std::ssize(strings_.values));
    if (is_new) strings_.values.emplace_back(string);
    codes.push_back(entry->second);
  }
  return codes;
}

Literal LabelCoder::add_tensor(std::vector<int64_t> shape, const std::vector<std::string>& strings) {
  const std::vector<int64_t> codes = codes_of(strings);
  const auto bytes = std::as_bytes(std::span(codes));
  return tensors_.emplace_back(DType::kI64, std::move(shape), std::vector(bytes.begin(), bytes.end()));
}

// Copies of a literal share their elements, and no other has those.
bool LabelCoder::is_text(const Literal& literal) const {
  return literal.dtype() == DType::kI64 && literal.size() > 0 &&
         std::ranges::any_of(tensors_,
                             [&](const Literal& text) { return text.bytes().data() == literal.bytes().data(); });
}

bool LabelCoder::is_text(const NodeDef& node, size_t input) const {
  return input < node.inputs.size() && text_values_.contains(node.inputs[input]);
}

bool LabelCoder::recode(NodeDef& node, std::string_view name, std::string new_name) {
  const std::vector<std::string> strings = Attributes(node, nullptr).texts(name, {});
  std::erase_if(node.attributes, [&](const Attribute& attribute) { return attribute.name == name; });
  if (!strings.empty()) set_attribute(node, {std::move(new_name), codes_of(strings)});
  return !strings.empty();
}

LabelCoder::Result LabelCoder::encode_lookup(NodeDef& node) {
  orient_lookup(node, is_text(node, 0));
  const auto has_text = [&](const std::string& stem) {
    const bool is_tensor = find_attribute(node, stem + "_tensor") != nullptr;
    return is_tensor ? is_text(Attributes(node, nullptr).literal(stem + "_tensor"))
                     : recode(node, stem + "_strings", stem + "_int64s");
  };
  if (has_text("keys") != is_text(node, 0)) return Result::kRefused;
  if (!has_text("values")) return Result::kNumbers;
  if (find_attribute(node, "default_tensor"))
    return is_text(Attributes(node, nullptr).literal("default_tensor")) ? Result::kText : Result::kRefused;
  set_attribute(node, {"default_int64", codes_of({Attributes(node, nullptr).text("default_string", "_Unused")})[0]});
  return Result::kText;
}

// For a node that reads text.
LabelCoder::Result LabelCoder::follow_text(NodeDef& node) const {
  const std::string name = node.operator_name();
  const auto is_text_between = [&](size_t first, size_t end) {
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      if (is_text(node, input) != (input >= first && input < end)) return false;
    }
    return true;
  };
  const auto provided = [](bool condition, Result result) { return condition ? result : Result::kRefused; };
  if (std::ranges::count(kMovingElements, name) > 0) return provided(is_text_between(0, 1), Result::kText);
  if (name == "Concat") return provided(is_text_between(0, node.inputs.size()), Result::kText);
  if (name == "Where") return provided(is_text_between(1, 3), Result::kText);
  if (name == "Equal" || name == "Shape" || name == "Size") return provided(is_text_between(0, 2), Result::kNumbers);
  if (name != "Cast" || Attributes(node, nullptr).integer("to") != kStringCode) return Result::kRefused;
  set_attribute(node, {"to", kInt64Code});
  return Result::kText;
}

LabelCoder::Result LabelCoder::encode_node(NodeDef& node) {
  const std::vector<std::string_view> read = node.names_read();
  const bool reads_text =
      std::ranges::any_of(read, [&](std::string_view name) { return text_values_.contains(std::string(name)); });
  const auto gives_text_if = [](bool condition) { return condition ? Result::kText : Result::kNumbers; };
  if (node.domain == "ai.onnx.ml") {
    if (node.op_type == "LabelEncoder" || node.op_type == "CategoryMapper") return encode_lookup(node);
    if (node.op_type == "OneHotEncoder")
      return recode(node, "cats_strings", "cats_int64s") == reads_text ? Result::kNumbers : Result::kRefused;
    if (node.op_type.ends_with("Classifier") && !reads_text)
      return gives_text_if(recode(node, "classlabels_strings",
                                  node.op_type.starts_with("Tree") ? "classlabels_int64s" : "classlabels_ints"));
  }
  if (reads_text) return follow_text(node);
  const bool is_constant = node.operator_name() == "Constant";
  if (is_constant && recode(node, "value_strings", "value_ints")) return Result::kText;
  const auto holds_text = [&](const Attribute& attribute) {
    return std::holds_alternative<Literal>(attribute.value) && is_text(std::get<Literal>(attribute.value));
  };
  if (std::ranges::none_of(node.attributes, holds_text)) return Result::kNumbers;
  return is_constant ? Result::kText : Result::kRefused;
}

void LabelCoder::encode(GraphDef& graph, std::set<std::string>& unsupported) {
  for (const auto& [name, value] : graph.initializers) {
    if (is_text(value)) text_values_.insert(name);
  }
  for (NodeDef& node : graph.nodes) {
    if (node.domain != "ai.onnx.ml" && node.op_type != "Constant" && strings_.values.empty() && maps_.empty()) continue;
    const std::string first_output = node.outputs.at(0);
    naming_errors(node, [&] {
      const Result result = encode_node(node);
      if (result == Result::kRefused) unsupported.emplace("STRING");
      if (result == Result::kText && !first_output.empty()) text_values_.insert(first_output);
      if (node.operator_name() == "ai.onnx.ml.ZipMap") maps_.emplace(first_output, keys_of_map(node));
    });
    for (const std::string_view name : node.names_read()) {
      const auto map = maps_.find(std::string(name));
      if (map == maps_.end()) continue;
      if (node.operator_name() != "Identity") unsupported.emplace("maps that are not outputs");
      maps_.emplace(first_output, map->second);
    }
  }
}

std::optional<Labels> LabelCoder::labels_of(const std::string& name) const {
  if (text_values_.contains(name)) return strings_;
  const auto map = maps_.find(name);
  return map == maps_.end() ? std::nullopt : std::optional(map->second);
}

}  // namespace pumice::onnx

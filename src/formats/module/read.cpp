// Reads a module file's manifest, and gives each of its functions as a source.
#include <algorithm>
#include <set>

#include "base/check.hpp"
#include "base/log.hpp"
#include "formats/module/graphs.hpp"
#include "formats/module/module_file.hpp"
#include "formats/onnx/import.hpp"
#include "formats/tensors/bytes.hpp"
#include "graph/fixed_inputs.hpp"

namespace pumice::module_file {
namespace {

void require_distinct_names(const auto& items, std::string_view kind) {
  std::set<std::string_view> names;
  for (const auto& item : items)
    require<ModelError>(names.insert(item.name).second, "it has two {} named {:?}", kind, item.name);
}

std::optional<Labels> read_labels(const Entry& tensor) {
  const bool names_columns = tensor.has("column_labels");
  if (!names_columns && !tensor.has("labels")) return std::nullopt;
  Labels labels{names_columns ? Labels::Of::kColumns : Labels::Of::kElements};
  for (const Entry& label : tensor[names_columns ? "column_labels" : "labels"].items()) {
    if (label.is_integer()) {
      labels.values.emplace_back(label.integer());
    } else {
      labels.values.emplace_back(label.text());
    }
  }
  return labels;
}

std::vector<TensorInfo> read_tensors(const Entry& list) {
  std::vector<TensorInfo> tensors;
  for (const Entry& entry : list.items()) {
    TensorInfo& tensor = tensors.emplace_back(entry["name"].text(), entry["dtype"].dtype());
    tensor.labels = read_labels(entry);
    if (entry["shape"].is_null()) continue;
    tensor.shape.emplace();
    for (const Entry& size : entry["shape"].items()) {
      Dimension& dimension = tensor.shape->emplace_back();
      if (size.is_integer()) dimension = size.integer(0);
      if (!size.is_integer() && !size.is_null()) dimension = size.text();
    }
  }
  return tensors;
}

/// A graph, and the calls that it is for: each size is a constant or a bare symbol.
struct Case {
  std::vector<Argument> pattern;
  std::string_view graph;

  /// What each of its symbols stands for, if these inputs fit.
  std::optional<std::vector<Size>> bind(Builder& builder, std::span<const Value> inputs) const {
    std::vector<Size> symbols(count_symbols(pattern), 1);
    std::vector<bool> is_bound(symbols.size());
    const auto fits = [&](const Size& wanted, const Size& given) {
      if (wanted.is_constant()) return wanted == given;
      const int index = wanted.symbol_index();
      if (!is_bound[index]) symbols[index] = given;
      is_bound[index] = true;
      return symbols[index] == given && builder.assume_at_most(wanted.bounds().low, given);
    };
    const auto is_size = [&](const Size& value) { return builder.assume_at_most(value, kMaxElements); };
    for (size_t i = 0; i < pattern.size(); ++i) {
      if (!std::ranges::equal(pattern[i].type.shape, inputs[i].shape(), fits)) return std::nullopt;
      if (!pattern[i].sizes) continue;
      const std::vector<Size> values = builder.require_sizes(inputs[i]);
      if (!std::ranges::equal(*pattern[i].sizes, values, fits) || !std::ranges::all_of(values, is_size))
        return std::nullopt;
    }
    return symbols;
  }
};

std::vector<Size> read_pattern(const Entry& list) {
  constexpr int64_t kMaxSymbol = 1 << 20;
  std::vector<Size> sizes;
  for (const Entry& size : list.items()) {
    if (size.is_integer()) {
      sizes.emplace_back(size.integer(0));
      continue;
    }
    const auto symbol = static_cast<int>(size["symbol"].integer(0, kMaxSymbol));
    sizes.push_back(size.has("from_zero") && size["from_zero"].flag() ? Size::symbol_from_zero(symbol)
                                                                      : Size::symbol(symbol));
  }
  return sizes;
}

Case read_case(const Entry& entry, std::span<const TensorInfo> inputs, const SizePolicy& policy,
               const SharedBytes& data) {
  Case result{{}, formats::as_text(section_of(data, entry["graph"].extent()).bytes)};
  const std::vector<Entry> shapes = entry["shapes"].items();
  const std::vector<Entry> values = entry.items_if_any("values");
  if (shapes.size() != inputs.size()) entry["shapes"].refuse("as many as the inputs");
  for (size_t i = 0; i < shapes.size(); ++i) {
    Argument& argument = result.pattern.emplace_back(Argument{{inputs[i].dtype, read_pattern(shapes[i])}});
    if (!policy.size_inputs.contains(inputs[i].name)) continue;
    if (values.size() != inputs.size()) entry["values"].refuse("as many as the inputs");
    if (!is_static(argument.type.shape)) entry["shapes"].refuse("fixed for an input of sizes");
    argument.sizes = read_pattern(values[i]);
  }
  return result;
}

SizePolicy read_policy(const Entry& function, std::span<const TensorInfo> inputs) {
  const auto is_short = [](const Dimension& dimension) {
    const auto* size = std::get_if<int64_t>(&dimension);
    return size && *size <= 4 * kMaxRank;
  };
  SizePolicy policy;
  for (const Entry& name : function.items_if_any("size_inputs")) {
    const auto input = std::ranges::find(inputs, name.text(), &TensorInfo::name);
    if (input == inputs.end()) continue;  // it has been fixed as a weight
    if (input->dtype != DType::kI64 || !input->shape || input->shape->size() > 1 ||
        !std::ranges::all_of(*input->shape, is_short))
      name.refuse("inputs that are i64 scalars or short vectors");
    policy.size_inputs.insert(input->name);
  }
  return policy;
}

void add_constants(const Entry& graph, const SharedBytes& data, int depth, std::vector<Literal>& constants) {
  require<ModelError>(depth <= kMaxRegionDepth, "regions nest more than {} deep", kMaxRegionDepth);
  for (const Entry& node : graph["nodes"].items()) {
    const std::string kind = node["op"].text();
    if (kind == op::Constant::kName) constants.push_back(node["value"].literal(data));
    if (kind == op::Dequantize::kName) {
      constants.push_back(node["value"]["codes"].literal(data));
      if (const Entry scaling = node["value"]["scaling"]; !scaling.is_null())
        constants.insert(constants.end(), {scaling["scales"].literal(data), scaling["zero_points"].literal(data)});
    }
    for (const Entry& region : node.items_if_any("regions")) add_constants(region, data, depth + 1, constants);
  }
}

class StoredFunction final : public Source {
 public:
  StoredFunction(const Entry& entry, Container file)
      : file_(std::move(file)),
        name_(entry["name"].text()),
        inputs_(read_tensors(entry["inputs"])),
        outputs_(read_tensors(entry["outputs"])),
        policy_(read_policy(entry, inputs_)) {
    require_distinct_names(inputs_, "inputs");
    for (const Entry& item : entry["cases"].items()) cases_.push_back(read_case(item, inputs_, policy_, file_.data));
    for (const Entry& node : entry.items_if_any("source_nodes")) node_types_[node["name"].text()] = node["type"].text();
  }

  const std::vector<TensorInfo>& inputs() const override { return inputs_; }
  const std::vector<TensorInfo>& outputs() const override { return outputs_; }
  std::map<std::string, std::string> node_types() const override { return node_types_; }
  SizePolicy size_policy() const override { return policy_; }

  std::vector<Literal> constants() const override {
    std::vector<Literal> constants;
    for (const Case& known : cases_) add_constants(Entry::parse(known.graph)["body"], file_.data, 1, constants);
    return constants;
  }

  std::vector<std::vector<Argument>> cases() const override {
    const auto is_general = [](const Argument& argument) {
      return std::ranges::all_of(argument.type.shape,
                                 [](const Size& size) { return size.is_constant() || size.bounds().low == 0; });
    };
    if (cases_.size() == 1 && std::ranges::all_of(cases_[0].pattern, is_general)) return {};
    std::vector<std::vector<Argument>> patterns;
    for (const Case& known : cases_) patterns.push_back(known.pattern);
    return patterns;
  }

  std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const override {
    std::string obstacle = "it was saved with no graph for inputs of these shapes";
    for (const Case& candidate : cases_) {
      std::optional<std::vector<Size>> symbols = candidate.bind(builder, inputs);
      if (!symbols) continue;
      try {
        std::vector<Value> results = read_graph(candidate.graph, file_, builder, inputs, std::move(*symbols));
        require<ModelError>(results.size() == outputs_.size(), "its graph gives {} outputs, and not {}", results.size(),
                            outputs_.size());
        return results;
      } catch (const ModelError& error) {
        obstacle = error.what();
      }
    }
    fail<ModelError>("the module's function {:?}: {}", name_, obstacle);
  }

 private:
  Container file_;
  std::string name_;
  std::vector<TensorInfo> inputs_;
  std::vector<TensorInfo> outputs_;
  SizePolicy policy_;
  std::vector<Case> cases_;
  std::map<std::string, std::string> node_types_;
};

std::shared_ptr<const Source> read_source(const Entry& function, const Container& container) {
  if (!function.has("onnx")) return std::make_shared<StoredFunction>(function, container);
  const SharedBytes& data = container.data;
  std::map<std::string, SharedBytes> files;
  for (const Entry& file : function["onnx"]["files"].items())
    files[file["location"].text()] = section_of(data, file["data"].extent());
  std::set<std::string> fixed;  // a weight may have replaced an initializer
  for (const Entry& weight : function["onnx"].items_if_any("weights")) fixed.insert(weight["name"].text());
  const std::shared_ptr<const Source> source =
      onnx::open(formats::Storage::part(section_of(data, function["onnx"]["model"].extent()), std::move(files)), fixed);
  std::map<std::string, Literal> weights;
  for (const Entry& weight : function["onnx"].items_if_any("weights")) {
    const Literal value = weight["value"].literal(data);
    const auto input = std::ranges::find(source->inputs(), weight["name"].text(), &TensorInfo::name);
    if (input == source->inputs().end() || input->dtype != value.dtype())
      weight.refuse("values for the model's inputs");
    weights.emplace(input->name, value);
  }
  return with_fixed_inputs(source, weights);
}

std::vector<Variable> read_variables(const Entry& list, const SharedBytes& data) {
  std::vector<Variable> variables;
  for (const Entry& entry : list.items()) variables.push_back({entry["name"].text(), entry["value"].literal(data)});
  require_distinct_names(variables, "states");
  return variables;
}

std::vector<TuningHints> read_tuning(const Entry& manifest) try {
  std::vector<TuningHints> tuning;
  for (const Entry& entry : manifest.items_if_any("tuning")) {
    TuningHints& hints = tuning.emplace_back(entry["device"].text());
    for (const Entry& winner : entry["winners"].items()) {
      const std::vector<Entry> words = winner.items();
      auto& record = hints.winners.emplace_back();
      if (words.size() != record.size()) winner.refuse("records of five words");
      std::ranges::transform(words, record.begin(), &Entry::word);
    }
  }
  return tuning;
} catch (const ModelError& error) {
  log_message(LogLevel::kDebug, fmt::format("the module's tuning results are dropped: {}", error.what()));
  return {};
}

}  // namespace

Bundle read(const formats::Storage& storage) try {
  const Container container = Container::open(storage.model());
  const SharedBytes& data = container.data;
  const Entry manifest = Entry::parse(container.manifest);
  Bundle bundle;
  Bundle::Saved& saved = bundle.saved;
  for (const Entry& function : manifest["functions"].items()) {
    bundle.functions.push_back({function["name"].text(), read_source(function, container),
                                function.has("nesting") ? function["nesting"].text() : ""});
  }
  require<ModelError>(!bundle.functions.empty(), "it has no functions");
  require_distinct_names(bundle.functions, "functions");
  bundle.variables = read_variables(manifest["variables"], data);
  for (const Entry& dim : manifest["dims"].items()) saved.dims[dim["name"].text()] = dim["size"].integer(0);
  for (const Entry& link : manifest["state"].items()) saved.state[link["output"].text()] = link["input"].text();
  if (manifest.has("outputs")) saved.outputs.emplace();
  for (const Entry& name : manifest.items_if_any("outputs")) saved.outputs->push_back(name.text());
  if (manifest.has("precision")) {
    if (manifest["precision"].text() != "f16") manifest["precision"].refuse("\"f16\"");
    saved.precision = Precision::kF16;
  }
  saved.snapshot = read_variables(manifest["snapshot"], data);
  saved.tuning = read_tuning(manifest);
  return bundle;
} catch (const ModelError& error) {
  fail<ModelError>("cannot load {} as a module: {}", storage.description(), error.what());
}

}  // namespace pumice::module_file

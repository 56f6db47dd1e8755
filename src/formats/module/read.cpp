// Reads a module file's manifest, and gives each of its functions as a source.
#include <algorithm>
#include <set>

#include "base/check.hpp"
#include "base/log.hpp"
#include "formats/module/graphs.hpp"
#include "formats/module/module_file.hpp"
#include "formats/onnx/import.hpp"
#include "formats/tensors/bytes.hpp"

namespace pumice::module_file {
namespace {

void require_distinct_names(const auto& items, std::string_view kind) {
  std::set<std::string_view> names;
  for (const auto& item : items)
    require<ModelError>(names.insert(item.name).second, "it has two {} named {:?}", kind, item.name);
}

std::vector<TensorInfo> read_tensors(const Entry& list) {
  std::vector<TensorInfo> tensors;
  for (const Entry& entry : list.items()) {
    TensorInfo& tensor = tensors.emplace_back(entry["name"].text(), entry["dtype"].dtype());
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
  std::optional<std::vector<Size>> bind(std::span<const Value> inputs) const {
    std::vector<Size> symbols;
    const auto fits = [&](const Size& wanted, const Size& given) {
      if (wanted.is_constant()) return wanted == given;
      if (wanted.symbol_index() == std::ssize(symbols)) symbols.push_back(given);
      return given != 0 && symbols[wanted.symbol_index()] == given;
    };
    for (size_t i = 0; i < pattern.size(); ++i) {
      if (!std::ranges::equal(pattern[i].type.shape, inputs[i].shape(), fits)) return std::nullopt;
    }
    return symbols;
  }
};

Case read_case(const Entry& entry, std::span<const TensorInfo> inputs, const SharedBytes& data) {
  Case result{{}, formats::as_text(section_of(data, entry["graph"].extent()).bytes)};
  const std::vector<Entry> shapes = entry["shapes"].items();
  if (shapes.size() != inputs.size()) entry["shapes"].refuse("as many as the inputs");
  int64_t symbols = 0;
  for (size_t i = 0; i < shapes.size(); ++i) {
    Shape& shape = result.pattern.emplace_back(Argument{{inputs[i].dtype, {}}, std::nullopt}).type.shape;
    for (const Entry& size : shapes[i].items()) {
      if (size.is_integer()) {
        shape.emplace_back(size.integer(0));
      } else {
        const int64_t symbol = size["symbol"].integer(0, symbols);  // they are numbered as they first appear
        symbols = std::max(symbols, symbol + 1);
        shape.push_back(Size::symbol(static_cast<int>(symbol)));
      }
    }
  }
  return result;
}

class StoredFunction final : public Source {
 public:
  StoredFunction(const Entry& entry, SharedBytes data)
      : data_(std::move(data)),
        name_(entry["name"].text()),
        inputs_(read_tensors(entry["inputs"])),
        outputs_(read_tensors(entry["outputs"])) {
    require_distinct_names(inputs_, "inputs");
    for (const Entry& item : entry["cases"].items()) cases_.push_back(read_case(item, inputs_, data_));
    for (const Entry& node : entry.items_if_any("source_nodes")) node_types_[node["name"].text()] = node["type"].text();
  }

  const std::vector<TensorInfo>& inputs() const override { return inputs_; }
  const std::vector<TensorInfo>& outputs() const override { return outputs_; }
  std::map<std::string, std::string> node_types() const override { return node_types_; }
  const std::vector<Case>& cases() const { return cases_; }

  std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const override {
    std::string obstacle = "it was saved with no graph for inputs of these shapes";
    for (const Case& candidate : cases_) {
      const std::optional<std::vector<Size>> symbols = candidate.bind(inputs);
      if (!symbols) continue;
      try {
        std::vector<Value> results = read_graph(candidate.graph, data_, builder, inputs, *symbols);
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
  SharedBytes data_;
  std::string name_;
  std::vector<TensorInfo> inputs_;
  std::vector<TensorInfo> outputs_;
  std::vector<Case> cases_;
  std::map<std::string, std::string> node_types_;
};

std::shared_ptr<const Source> read_source(const Entry& function, const SharedBytes& data) {
  if (!function.has("onnx")) return std::make_shared<StoredFunction>(function, data);
  std::map<std::string, SharedBytes> files;
  for (const Entry& file : function["onnx"]["files"].items())
    files[file["location"].text()] = section_of(data, file["data"].extent());
  return onnx::open(formats::Storage::part(section_of(data, function["onnx"]["model"].extent()), std::move(files)));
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
  const auto [document, data] = Container::open(storage.model());
  const Entry manifest = Entry::parse(document);
  Bundle bundle;
  Bundle::Saved& saved = bundle.saved;
  for (const Entry& function : manifest["functions"].items()) {
    bundle.functions.push_back({function["name"].text(), read_source(function, data),
                                function.has("nesting") ? function["nesting"].text() : ""});
  }
  require<ModelError>(!bundle.functions.empty(), "it has no functions");
  require_distinct_names(bundle.functions, "functions");
  bundle.variables = read_variables(manifest["variables"], data);
  for (const Entry& dim : manifest["dims"].items()) saved.dims[dim["name"].text()] = dim["size"].integer(0);
  for (const Entry& link : manifest["state"].items()) saved.state[link["output"].text()] = link["input"].text();
  if (manifest.has("outputs")) saved.outputs.emplace();
  for (const Entry& name : manifest.items_if_any("outputs")) saved.outputs->push_back(name.text());
  saved.snapshot = read_variables(manifest["snapshot"], data);
  saved.tuning = read_tuning(manifest);
  return bundle;
} catch (const ModelError& error) {
  fail<ModelError>("cannot load {} as a module: {}", storage.description(), error.what());
}

Coverage::Calls stored_calls(const Source& source) {
  Coverage::Calls calls;
  if (const auto* stored = dynamic_cast<const StoredFunction*>(&source)) {
    for (const Case& known : stored->cases()) calls.push_back(known.pattern);
  }
  return calls;
}

}  // namespace pumice::module_file

// The ONNX front end: opens a model, checks that all of it can be lowered, and lowers it on demand.
#include "formats/onnx/import.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "formats/onnx/decode.hpp"
#include "formats/onnx/description.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/schemas.hpp"
#include "formats/onnx/scope.hpp"
#include "formats/onnx/script.hpp"

namespace pumice::onnx {
namespace {

// Of subgraphs and function calls together. Lowering recurses once for each level.
constexpr int kMaxNesting = 64;

std::string listed(const std::set<std::string>& names) {
  std::string list;
  for (const std::string& name : names) {
    const std::string quoted = fmt::format("{:?}", name);
    list += (list.empty() ? "" : ", ") + quoted.substr(1, quoted.size() - 2);
  }
  return list;
}

// Walks all that the model can reach, each function once, to refuse it before any work is done.
class Survey {
 public:
  explicit Survey(const ModelDef& model) : model_(model) {}

  void require_supported() && {
    visit(model_.graph, model_.opsets, 0);
    std::string lacks = unsupported_.empty() ? "" : "unsupported operators: " + listed(unsupported_);
    if (!model_.unsupported_types.empty()) {
      lacks += (lacks.empty() ? "" : "; and ") + ("unsupported types: " + listed(model_.unsupported_types));
    }
    require<UnsupportedError>(lacks.empty(), "the model has {}", lacks);
  }

 private:
  // Of a graph with its functions inlined.
  struct Extent {
    int64_t nodes = 0;
    int nesting = 0;
  };

  static void require_within_limits(const Extent& extent) {
    require<UnsupportedError>(extent.nesting <= kMaxNesting, "the model nests graphs and functions more than {} deep",
                              kMaxNesting);
    require<UnsupportedError>(extent.nodes <= kMaxNodes, "with its functions inlined, the model has over {} nodes",
                              kMaxNodes);
  }

  Extent visit(const GraphDef& graph, const Opsets& opsets, int depth) {
    require_within_limits({0, depth});
    Extent extent{std::ssize(graph.nodes), 0};
    const auto include = [&](const Extent& inner) {
      extent = {extent.nodes + inner.nodes, std::max(extent.nesting, inner.nesting + 1)};
      require_within_limits(extent);
    };
    for (const NodeDef& node : graph.nodes) {
      for (const GraphDef* subgraph : node.subgraphs()) include(visit(*subgraph, opsets, depth + 1));
      if (const auto function = model_.functions.find(node.operator_name()); function != model_.functions.end()) {
        include(visit_function(node, function->second, depth + 1));
      } else if (!node.converts_container()) {
        check_operator(node, opsets);
      }
    }
    return extent;
  }

  Extent visit_function(const NodeDef& node, const FunctionDef& function, int depth) {
    const auto [entry, is_new] = functions_.try_emplace(&function);
    std::optional<Extent>& extent = entry->second;
    if (is_new) extent = visit(function.body, function.opsets, depth);
    if (!extent) fail<ModelError>("{}: the function calls itself", node.label());
    return *extent;
  }

  void check_operator(const NodeDef& node, const Opsets& opsets) {
    // Its filters are reordered for a width of vector that the file does not state.
    require<UnsupportedError>(node.domain != "com.microsoft.nchwc",
                              "ONNX Runtime has optimised the model for one kind of CPU. Use the original model, or "
                              "one that was saved at the optimisation level ORT_ENABLE_EXTENDED");
    if (!find_operator(node.operator_name())) {
      unsupported_.insert(node.operator_name());
      return;
    }
    const auto version = opsets.find(node.domain);
    if (version == opsets.end()) fail<ModelError>("{}: the model imports no version of its operator set", node.label());
    require<UnsupportedError>(!node.domain.empty() || (version->second >= 1 && version->second <= kNewestOpset),
                              "the model has opset {}, but only 1 to {} are supported", version->second, kNewestOpset);
    naming_errors(node, [&] { check_attributes(node); });
  }

  const ModelDef& model_;
  std::set<std::string> unsupported_;
  std::map<const FunctionDef*, std::optional<Extent>> functions_;  // empty while the function is being visited
};

void add_node_types(const GraphDef& graph, std::map<std::string, std::string>& types) {
  for (const NodeDef& node : graph.nodes) {
    types.emplace(node.name, node.op_type);
    for (const GraphDef* subgraph : node.subgraphs()) add_node_types(*subgraph, types);
  }
}

void add_constants(const GraphDef& graph, std::vector<Literal>& constants) {
  for (const Initializer& initializer : graph.initializers) constants.push_back(initializer.value);
  for (const NodeDef& node : graph.nodes) {
    for (const Attribute& attribute : node.attributes) {
      if (const auto* tensor = std::get_if<Literal>(&attribute.value)) constants.push_back(*tensor);
      // Trees and linear models keep their weights so.
      if (const auto* reals = std::get_if<std::vector<double>>(&attribute.value))
        constants.push_back(Literal::of_reals(DType::kF32, {std::ssize(*reals)}, *reals));
    }
    for (const GraphDef* subgraph : node.subgraphs()) add_constants(*subgraph, constants);
  }
}

class OnnxSource final : public Source {
 public:
  OnnxSource(Storage storage, const std::set<std::string>& as_inputs)
      : storage_(std::move(storage)), model_(decode(storage_, as_inputs)) {
    Survey(model_).require_supported();
    require<ModelError>(!model_.outputs.empty(), "the model has no outputs");
  }

  const std::vector<TensorInfo>& inputs() const override { return model_.inputs; }
  const std::vector<TensorInfo>& outputs() const override { return model_.outputs; }
  const Storage& storage() const { return storage_; }
  const ModelDef& definition() const { return model_; }

  std::map<std::string, std::string> node_types() const override {
    std::map<std::string, std::string> types;
    add_node_types(model_.graph, types);
    for (const auto& [name, function] : model_.functions) add_node_types(function.body, types);
    return types;
  }

  std::vector<Literal> constants() const override {
    std::vector<Literal> constants;
    add_constants(model_.graph, constants);
    for (const auto& [name, function] : model_.functions) add_constants(function.body, constants);
    return constants;
  }

  std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const override {
    Scope::Counts counts;
    const Items values = Scope(model_, builder, counts).lower(model_.graph, {inputs.begin(), inputs.end()});
    std::vector<Value> results;
    for (size_t i = 0; i < values.size(); ++i) {
      const TensorInfo& declared = outputs()[i];
      results.push_back(tensor_of(values[i], fmt::format("the output {:?}", declared.name)));
      require<ModelError>(results[i].dtype() == declared.dtype || model_.untyped_outputs.contains(declared.name),
                          "the output {:?} is declared as {}, but is {}", declared.name, declared.dtype,
                          results[i].type());
    }
    return results;
  }

  bool has_script() const override { return true; }
  std::shared_ptr<Script> script(Host& host, std::span<const size_t> outputs) const override {
    return make_script(model_, host, outputs);
  }

 private:
  Storage storage_;
  ModelDef model_;
};

}  // namespace

std::unique_ptr<Source> open(Storage storage, const std::set<std::string>& as_inputs) {
  return std::make_unique<OnnxSource>(std::move(storage), as_inputs);
}

Bundle open_bundle(Storage storage, const std::set<std::string>& as_inputs) {
  const auto source = std::make_shared<OnnxSource>(std::move(storage), as_inputs);
  Bundle bundle = Bundle::of(source);
  bundle.functions[0].nesting = describe_containers(source->definition());
  return bundle;
}

std::string description_of(const Source& source) {
  const auto* model = dynamic_cast<const OnnxSource*>(&source);
  return model != nullptr ? describe_file(model->definition()) : "{}";
}

const Storage* storage_of(const Source& source) {
  const auto* model = dynamic_cast<const OnnxSource*>(&source);
  return model != nullptr ? &model->storage() : nullptr;
}

}  // namespace pumice::onnx

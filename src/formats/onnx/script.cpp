// Runs an ONNX model as a script.
#include "formats/onnx/script.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/check.hpp"
#include "formats/onnx/containers.hpp"
#include "formats/onnx/scope.hpp"
#include "graph/source.hpp"

namespace pumice::onnx {
namespace {

using Names = std::unordered_map<std::string_view, Datum>;

const Datum& look_up(const Names& names, std::string_view name) {
  const auto found = names.find(name);
  if (found == names.end()) fail<ModelError>("nothing defines the value {:?}", name);
  return found->second;
}

struct Setting {
  const ModelDef& model;
  Host& host;
  uint32_t subgraphs_made = 0;
};

// Thrown where a subgraph has to end.
struct Cut {
  size_t before = 0;
  bool is_for_host = false;
};

// Reading integers costs no more than a cut would, and they stay symbolic.
bool can_stay_symbolic(const NeedsSpecialization& needs, const Builder& builder) {
  return needs.sizes_suffice && !needs.static_sizes && std::ranges::all_of(needs.values_of, [&](int parameter) {
           return is_integer(builder.graph().parameter_type(parameter).dtype);
         });
}

// One graph at one place in the model, and what has been learnt about running it.
class GraphScript {
 public:
  GraphScript(Setting& setting, const GraphDef& graph, const Frame* frame)
      : setting_(setting), graph_(graph), frame_(frame), cuts_{graph.nodes.size()} {
    for (size_t index = 0; index < graph.nodes.size(); ++index) {
      for (const std::string_view name : graph.nodes[index].names_read()) last_reader_[name] = index;
    }
    for (const std::string& name : graph.outputs) last_reader_[name] = graph.nodes.size();
  }

  Data run(Data inputs, const Names& outer) {
    require<ModelError>(inputs.size() == graph_.inputs.size(), "its graph takes {} values, but is given {}",
                        graph_.inputs.size(), inputs.size());
    Names names;
    for (const std::string& name : graph_.captures) names.emplace(name, look_up(outer, name));
    for (size_t i = 0; i < inputs.size(); ++i) names.emplace(graph_.inputs[i], std::move(inputs[i]));
    for (const auto& [name, value] : graph_.initializers) names.emplace(name, ScriptTensor(value));
    for (size_t next = 0; next < graph_.nodes.size();) {
      const size_t end = *cuts_.upper_bound(next);
      try {
        host_nodes_.contains(next) ? run_host_node(next, names) : run_span(next, end, names);
        next = end;
      } catch (const Cut& cut) {
        cuts_.insert(cut.before);
        if (!cut.is_for_host && cut.before != next) continue;
        cuts_.insert(cut.before + 1);
        host_nodes_.try_emplace(cut.before);
      }
    }
    Data outputs;
    for (const std::string& name : graph_.outputs) outputs.push_back(look_up(names, name));
    return outputs;
  }

 private:
  // Consecutive nodes that run as one subgraph.
  struct Span {
    size_t first = 0;
    size_t end = 0;
    std::vector<std::pair<std::string_view, size_t>> inputs;               // each with its first reader
    std::vector<std::pair<std::string_view, size_t>> outputs;              // each with its maker
    std::map<std::vector<bool>, std::shared_ptr<LazySubgraph>> subgraphs;  // by which inputs are present
  };

  struct HostNode {
    std::unique_ptr<Frame> frame;
    std::map<const GraphDef*, std::unique_ptr<GraphScript>> graphs;
    std::map<std::string, std::shared_ptr<LazySubgraph>> subgraphs;
  };

  bool is_needed_from(size_t node, std::string_view name) const {
    const auto reader = last_reader_.find(name);
    return reader != last_reader_.end() && reader->second >= node;
  }

  Span& span_between(size_t first, size_t end) {
    Span& span = spans_[first];
    if (span.end == end) return span;
    span = {first, end, {}, {}, {}};
    std::unordered_set<std::string_view> known;
    for (size_t index = first; index < end; ++index) {
      for (const std::string_view name : graph_.nodes[index].names_read()) {
        if (known.insert(name).second) span.inputs.emplace_back(name, index);
      }
      for (const std::string& name : graph_.nodes[index].outputs) {
        known.insert(name);
        if (!name.empty() && is_needed_from(end, name)) span.outputs.emplace_back(name, index);
      }
    }
    return span;
  }

  BuildGraph build_for(const Span& span, const std::vector<bool>& is_present) {
    return [this, &span, is_present, number = ++setting_.subgraphs_made](Builder& builder,
                                                                         const std::vector<Value>& inputs) {
      Scope::Counts counts{.nodes = 0, .streams = number << 16};
      Scope scope(setting_.model, builder, counts, frame_);
      auto input = inputs.begin();
      Items items(is_present.size());
      for (size_t i = 0; i < items.size(); ++i) {
        if (is_present[i]) items[i] = *input++;
        scope.define(span.inputs[i].first, items[i]);
      }
      for (size_t index = span.first; index < span.end; ++index) {
        try {
          scope.lower(graph_.nodes[index]);
        } catch (const NeedsHost&) {
          throw Cut{index};
        } catch (const NeedsSpecialization& needs) {
          if (index == span.first || can_stay_symbolic(needs, builder)) throw;
          throw Cut{index};
        }
      }
      std::vector<Value> results;
      for (const auto& [name, maker] : span.outputs) {
        const auto* tensor = std::get_if<Value>(&scope.find(name));
        if (!tensor) throw Cut{maker, true};
        results.push_back(*tensor);
      }
      return results;
    };
  }

  void run_span(size_t first, size_t end, Names& names) {
    Span& span = span_between(first, end);
    std::vector<ScriptTensor> inputs;
    std::vector<bool> is_present;
    for (const auto& [name, reader] : span.inputs) {
      const Datum& datum = look_up(names, name);
      if (std::holds_alternative<std::vector<ScriptTensor>>(datum)) throw Cut{reader, true};
      is_present.push_back(std::holds_alternative<ScriptTensor>(datum));
      if (is_present.back()) inputs.push_back(std::get<ScriptTensor>(datum));
    }
    std::shared_ptr<LazySubgraph>& subgraph = span.subgraphs[is_present];
    if (!subgraph) subgraph = setting_.host.make_subgraph(build_for(span, is_present));
    std::vector<ScriptTensor> results = subgraph->run(inputs);
    for (size_t i = 0; i < results.size(); ++i) names.emplace(span.outputs[i].first, std::move(results[i]));
    for (const auto& [name, reader] : span.inputs) {
      if (!is_needed_from(end, name)) names.erase(name);
    }
  }

  std::optional<Data> imported_results(size_t index, Names names) {
    try {
      run_span(index, index + 1, names);
    } catch (const Cut&) {
      return std::nullopt;
    }
    Data results;
    for (const std::string& name : graph_.nodes[index].outputs)
      results.push_back(names.contains(name) ? names.at(name) : Datum());
    return results;
  }

  Data host_results(size_t index, const Names& names) {
    const NodeDef& node = graph_.nodes[index];
    HostNode& kept = host_nodes_.at(index);
    const auto script_of = [&](const GraphDef& graph, const Frame* frame) -> GraphScript& {
      std::unique_ptr<GraphScript>& script = kept.graphs[&graph];
      if (!script) script = std::make_unique<GraphScript>(setting_, graph, frame);
      return *script;
    };
    const Attributes attributes(node, frame_);
    Data inputs;
    for (const std::string& name : node.inputs) inputs.push_back(name.empty() ? Datum() : look_up(names, name));

    if (const auto found = setting_.model.functions.find(node.operator_name());
        found != setting_.model.functions.end()) {
      const FunctionDef& function = found->second;
      if (!kept.frame) kept.frame = std::make_unique<Frame>(function, attributes);
      inputs.resize(std::max(inputs.size(), function.body.inputs.size()));
      return script_of(function.body, kept.frame.get()).run(std::move(inputs), {});
    }
    const auto run_graph = [&](std::string_view attribute, Data arguments) {
      return script_of(attributes.graph(attribute), frame_).run(std::move(arguments), names);
    };
    const auto run_imported = [&] { return imported_results(index, names); };
    const int64_t opset = (frame_ ? frame_->function.opsets : setting_.model.opsets).at(node.domain);
    const HostCall call{attributes, setting_.host, opset, std::move(inputs), run_graph, run_imported, kept.subgraphs};
    return node.converts_container() ? convert_container(call) : run_on_host(node.operator_name(), call);
  }

  void run_host_node(size_t index, Names& names) {
    const NodeDef& node = graph_.nodes[index];
    naming_errors(node, [&] {
      Data results = host_results(index, names);
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i].empty()) continue;
        require<ModelError>(i < results.size(), "output {} is used, but the operator has only {}", i, results.size());
        names.emplace(node.outputs[i], std::move(results[i]));
      }
    });
    for (const std::string_view name : node.names_read()) {
      if (!is_needed_from(index + 1, name)) names.erase(name);
    }
  }

  Setting& setting_;
  const GraphDef& graph_;
  const Frame* frame_;
  std::unordered_map<std::string_view, size_t> last_reader_;
  std::set<size_t> cuts_;
  std::map<size_t, Span> spans_;  // by first node
  std::map<size_t, HostNode> host_nodes_;
};

// Quantisers decode all weights first. Left there, they would be passed from subgraph to subgraph as floats.
void sink_work_on_constants(GraphDef& graph) {
  std::unordered_set<std::string_view> constants;
  for (const Initializer& initializer : graph.initializers) constants.insert(initializer.name);
  std::vector<bool> is_constant;
  for (const NodeDef& node : graph.nodes) {
    is_constant.push_back(std::ranges::all_of(node.names_read(), [&](auto name) { return constants.contains(name); }));
    if (is_constant.back()) constants.insert(node.outputs.begin(), node.outputs.end());
  }
  // Sorting brings them back from the end, each just before its first reader.
  std::vector<NodeDef> nodes = std::exchange(graph.nodes, {});
  for (const bool turn : {false, true}) {
    for (size_t index = 0; index < nodes.size(); ++index) {
      if (is_constant[index] == turn) graph.nodes.push_back(std::move(nodes[index]));
    }
  }
  put_in_order(graph);
}

GraphDef with_outputs(GraphDef graph, std::span<const size_t> outputs) {
  const std::vector<std::string> all = std::exchange(graph.outputs, {});
  for (const size_t output : outputs) graph.outputs.push_back(all[output]);
  sink_work_on_constants(graph);
  return graph;
}

class ModelScript final : public Script {
 public:
  ModelScript(const Setting& setting, std::span<const size_t> outputs)
      : setting_(setting), graph_(with_outputs(setting.model.graph, outputs)), script_(setting_, graph_, nullptr) {}

  std::vector<ScriptTensor> run(std::vector<ScriptTensor> inputs) override {
    std::vector<ScriptTensor> outputs;
    for (const Datum& output : script_.run({inputs.begin(), inputs.end()}, {})) {
      require<ModelError>(std::holds_alternative<ScriptTensor>(output), "the output {:?} is not a tensor",
                          graph_.outputs[outputs.size()]);
      outputs.push_back(std::get<ScriptTensor>(output));
    }
    return outputs;
  }

 private:
  Setting setting_;
  GraphDef graph_;
  GraphScript script_;
};

}  // namespace

std::shared_ptr<Script> make_script(const ModelDef& model, Host& host, std::span<const size_t> outputs) {
  return std::make_shared<ModelScript>(Setting{model, host}, outputs);
}

}  // namespace pumice::onnx

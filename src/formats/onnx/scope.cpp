// Lowers the nodes of one graph, and holds what its names stand for.
#include "formats/onnx/scope.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/schemas.hpp"
#include "graph/source.hpp"

namespace pumice::onnx {
namespace {

// The shape is read back from the device. However small the inputs, the model is not compiled for their values.
Value trim(const Call& call) {
  const Value shape = call[1];
  std::vector<op::Slice::Range> ranges;
  for (const Size& size : shape.as<op::Parameter>() ? call.sizes(1) : call.builder().read_sizes(shape))
    ranges.push_back({0, size, 1});
  return slice(call[0], ranges);
}

}  // namespace

void naming_errors(const NodeDef& node, const std::function<void()>& work) {
  try {
    work();
  } catch (const SourceChanged&) {
    throw;
  } catch (const ModelError& error) {
    fail<ModelError>("{}: {}", node.label(), error.what());
  } catch (const UnsupportedError& error) {
    fail<UnsupportedError>("{}: {}", node.label(), error.what());
  }
}

Scope Scope::inner(Builder& builder) const {
  Scope scope(model_, builder, counts_, frame_);
  if (&builder == &builder_) scope.outer_ = this;
  scope.owner_ = node_;
  return scope;
}

int64_t Scope::opset(const std::string& domain) const {
  return (frame_ ? frame_->function.opsets : model_.opsets).at(domain);
}

const Item& Scope::find(std::string_view name) const {
  for (const Scope* scope = this; scope; scope = scope->outer_) {
    if (const auto found = scope->names_.find(name); found != scope->names_.end()) return found->second;
  }
  fail<ModelError>("nothing defines the value {:?}", name);
}

Items Scope::lower(const GraphDef& graph, const Items& inputs) {
  require<ModelError>(inputs.size() == graph.inputs.size(), "its graph takes {} values, but is given {}",
                      graph.inputs.size(), inputs.size());
  counts_.nodes += 1 + std::ssize(graph.nodes);
  require<UnsupportedError>(counts_.nodes <= kMaxNodes, "with its loops unrolled, the model has over {} nodes",
                            kMaxNodes);
  for (size_t i = 0; i < inputs.size(); ++i) define(graph.inputs[i], inputs[i]);
  for (const auto& [name, value] : graph.initializers) {
    builder_.set_node_name(name);
    define(name, builder_.constant(value));
  }
  for (const NodeDef& node : graph.nodes) lower(node);
  if (!owner_.empty()) builder_.set_node_name(std::string(owner_));  // for what a loop or branch adds itself
  Items outputs;
  for (const std::string& name : graph.outputs) outputs.push_back(find(name));
  return outputs;
}

void Scope::lower(const NodeDef& node) {
  check_cancelled();
  node_ = node.name;
  builder_.set_node_name(node.name);
  naming_errors(node, [&] {
    Items results = results_of(node);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      require<ModelError>(i < results.size(), "output {} is used, but the operator has only {}", i, results.size());
      define(node.outputs[i], std::move(results[i]));
    }
  });
}

Items Scope::results_of(const NodeDef& node) const {
  if (node.converts_container()) throw NeedsHost{};
  const Call call(*this, node);
  if (node.role == NodeDef::Role::kTrim) return {trim(call)};
  if (node.role == NodeDef::Role::kPhase) return {cast(atan2(call[0], call[1]), call[2].dtype())};
  const std::string name = node.operator_name();
  const auto function = model_.functions.find(name);
  if (function == model_.functions.end()) {
    check_input_kinds(name, call.items());
    return find_operator(name)->lower(call);
  }
  const Frame frame{function->second, Attributes(node, frame_)};
  Items inputs = call.items();
  inputs.resize(std::max(inputs.size(), frame.function.body.inputs.size()));
  return Scope(model_, builder_, counts_, &frame).lower(frame.function.body, inputs);
}

}  // namespace pumice::onnx

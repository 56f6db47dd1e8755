// Lowers the nodes of one graph, and holds what its names stand for.
#include "formats/onnx/scope.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"

namespace pumice::onnx {

Scope Scope::inner(Builder& builder) const {
  Scope scope(model_, builder, node_count_);
  if (&builder == &builder_) scope.outer_ = this;
  scope.function_ = function_;
  scope.function_call_ = function_call_;
  return scope;
}

int64_t Scope::opset(const std::string& domain) const {
  return (function_ ? function_->opsets : model_.opsets).at(domain);
}

const Item& Scope::find(std::string_view name) const {
  for (const Scope* scope = this; scope; scope = scope->outer_) {
    if (const auto found = scope->names_.find(name); found != scope->names_.end()) return found->second;
  }
  fail<ModelError>("nothing defines the value {:?}", name);
}

const Attribute* Scope::function_attribute(std::string_view name) const {
  if (!function_) fail<ModelError>("an attribute refers to {:?}, but the node is not in a function", name);
  if (const Attribute* given = function_call_->attribute(name)) return given;
  const auto fallback = std::ranges::find(function_->defaults, name, &Attribute::name);
  return fallback == function_->defaults.end() ? nullptr : &*fallback;
}

Items Scope::lower(const GraphDef& graph, const Items& inputs) {
  require<ModelError>(inputs.size() == graph.inputs.size(), "its graph takes {} values, but is given {}",
                      graph.inputs.size(), inputs.size());
  node_count_ += 1 + std::ssize(graph.nodes);
  require<UnsupportedError>(node_count_ <= kMaxNodes, "with its loops unrolled, the model has over {} nodes",
                            kMaxNodes);
  for (size_t i = 0; i < inputs.size(); ++i) define(graph.inputs[i], inputs[i]);
  for (const auto& [name, value] : graph.initializers) {
    builder_.set_node_name(name);
    define(name, builder_.constant(value));
  }
  for (const NodeDef& node : graph.nodes) {
    try {
      lower_node(node);
    } catch (const ModelError& error) {
      fail<ModelError>("{}: {}", node.label(), error.what());
    } catch (const UnsupportedError& error) {
      fail<UnsupportedError>("{}: {}", node.label(), error.what());
    }
  }
  Items outputs;
  for (const std::string& name : graph.outputs) outputs.push_back(find(name));
  return outputs;
}

void Scope::lower_node(const NodeDef& node) {
  check_cancelled();
  builder_.set_node_name(node.name);
  const Call call(*this, node);
  const std::string name = node.operator_name();
  const auto function = model_.functions.find(name);
  Items results =
      function == model_.functions.end() ? find_operator(name)->lower(call) : inline_function(function->second, call);
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (!call.is_used(i)) continue;
    require<ModelError>(i < results.size(), "output {} is used, but the operator has only {}", i, results.size());
    define(node.outputs[i], std::move(results[i]));
  }
}

Items Scope::inline_function(const FunctionDef& function, const Call& call) const {
  Scope scope(model_, builder_, node_count_);
  scope.function_ = &function;
  scope.function_call_ = &call;
  Items inputs = call.items();
  inputs.resize(std::max(inputs.size(), function.body.inputs.size()));
  return scope.lower(function.body, inputs);
}

}  // namespace pumice::onnx

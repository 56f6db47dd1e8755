// Lowers the nodes of one graph, and holds what its names stand for.
#pragma once

#include <string_view>
#include <unordered_map>

#include "formats/onnx/call.hpp"
#include "formats/onnx/definitions.hpp"

namespace pumice::onnx {

/// The most nodes that a model may have once its functions are inlined and its loops unrolled.
inline constexpr int64_t kMaxNodes = 2'000'000;

class Scope {
 public:
  /// The outermost scope. Each node that is lowered in it, or in a scope inside it, adds to `node_count`.
  Scope(const ModelDef& model, Builder& builder, int64_t& node_count)
      : model_(model), builder_(builder), node_count_(node_count) {}

  /// A scope for a subgraph. With this scope's builder it sees this scope's names. With the builder of a region it sees
  /// only those that it is given.
  Scope inner(Builder& builder) const;

  Builder& builder() const { return builder_; }
  int64_t opset(const std::string& domain) const;

  void define(std::string_view name, Item item) { names_.insert_or_assign(name, std::move(item)); }
  const Item& find(std::string_view name) const;

  /// What the call of the enclosing function, or else the function's default, gives for an attribute.
  const Attribute* function_attribute(std::string_view name) const;

  /// Lowers the graph, and gives its outputs.
  Items lower(const GraphDef& graph, const Items& inputs);

 private:
  void lower_node(const NodeDef& node);
  Items inline_function(const FunctionDef& function, const Call& call) const;

  const ModelDef& model_;
  Builder& builder_;
  int64_t& node_count_;
  const Scope* outer_ = nullptr;
  const FunctionDef* function_ = nullptr;
  const Call* function_call_ = nullptr;
  std::unordered_map<std::string_view, Item> names_;
};

}  // namespace pumice::onnx

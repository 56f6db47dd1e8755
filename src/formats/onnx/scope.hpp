// Lowers the nodes of one graph, and holds what its names stand for.
#pragma once

#include <functional>
#include <string_view>

#include "base/hash_map.hpp"
#include "formats/onnx/call.hpp"
#include "formats/onnx/definitions.hpp"

namespace pumice::onnx {

/// The most nodes that a model may have once its functions are inlined and its loops unrolled.
inline constexpr int64_t kMaxNodes = 2'000'000;

/// Runs `work`, and puts the node's label before the message of a ModelError or an UnsupportedError.
void naming_errors(const NodeDef& node, const std::function<void()>& work);

class Scope {
 public:
  /// What a scope shares with all those inside it.
  struct Counts {
    int64_t nodes = 0;
    uint32_t streams = 0;  ///< Of random numbers.
  };

  /// An outermost scope, of the model's graph or else in the body of the frame's function.
  Scope(const ModelDef& model, Builder& builder, Counts& counts, const Frame* frame = nullptr)
      : model_(model), builder_(builder), counts_(counts), frame_(frame) {}

  /// A scope for a subgraph. With this scope's builder it sees this scope's names. With the builder of a region it sees
  /// only those that it is given.
  Scope inner(Builder& builder) const;

  Builder& builder() const { return builder_; }
  const Frame* frame() const { return frame_; }
  uint32_t next_stream() const { return counts_.streams++; }
  int64_t opset(const std::string& domain) const;

  void define(std::string_view name, Item item) { names_.insert_or_assign(name, std::move(item)); }
  const Item& find(std::string_view name) const;

  /// Lowers the graph, and gives its outputs.
  Items lower(const GraphDef& graph, const Items& inputs);
  /// Lowers the node, and defines its outputs.
  void lower(const NodeDef& node);

 private:
  Items results_of(const NodeDef& node) const;

  const ModelDef& model_;
  Builder& builder_;
  Counts& counts_;
  const Frame* frame_;
  const Scope* outer_ = nullptr;
  std::string_view owner_;  // the name of the node whose graph this is, if it is a subgraph
  std::string_view node_;   // of the node that is being lowered
  HashMap<std::string_view, Item> names_;
};

}  // namespace pumice::onnx

// The attributes of one use of an operator, each checked as it is read.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/literal.hpp"

namespace pumice::onnx {

struct Attribute;
struct Frame;
struct FunctionDef;
struct GraphDef;
struct NodeDef;

using Integers = std::vector<int64_t>;

/// One that has no fallback is required.
class Attributes {
 public:
  /// The frame is null unless the node is in a function.
  Attributes(const NodeDef& node, const Frame* frame) : node_(node), frame_(frame) {}

  const NodeDef& node() const { return node_; }

  const Attribute* attribute(std::string_view name) const;
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view name, bool fallback = false) const { return integer(name, fallback ? 1 : 0) != 0; }
  double real(std::string_view name, std::optional<double> fallback = {}) const;
  std::string text(std::string_view name, std::optional<std::string> fallback = {}) const;
  Integers integers(std::string_view name, std::optional<Integers> fallback = {}) const;
  std::vector<double> reals(std::string_view name, std::optional<std::vector<double>> fallback = {}) const;
  std::vector<std::string> texts(std::string_view name, std::vector<std::string> fallback) const;
  Literal literal(std::string_view name) const;
  const GraphDef& graph(std::string_view name) const;
  DType dtype(std::string_view name, std::optional<DType> fallback = {}) const;
  /// A text that must be one of `options`, of which the first is the default.
  std::string_view choice(std::string_view name, std::initializer_list<std::string_view> options) const;

 private:
  template <typename T>
  T get(std::string_view name, std::optional<T> fallback, std::string_view kind) const;

  const NodeDef& node_;
  const Frame* frame_;
};

/// One call of a function, whose attributes the nodes of its body may refer to.
struct Frame {
  const FunctionDef& function;
  Attributes call;
};

}  // namespace pumice::onnx

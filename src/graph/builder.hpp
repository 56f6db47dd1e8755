// Builds graphs node by node, checking each node and folding shape arithmetic as it goes.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.hpp"

namespace pumice {

class Builder;

/// A value in a graph under construction. It lives as long as its builder.
class Value {
 public:
  Value(Builder& builder, Ref ref) : builder_(&builder), ref_(ref) {}

  Builder& builder() const { return *builder_; }
  Ref ref() const { return ref_; }
  const Node& node() const;
  const TensorType& type() const { return node().types[ref_.result]; }
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return type().rank(); }

  /// Turns an axis that may count from the end into one that does not. Throws ModelError if there is none.
  int axis(int64_t axis) const;
  const Size& size(int64_t along) const { return shape()[axis(along)]; }

  /// The producing node's attributes, if it is of this kind.
  template <typename Kind>
  const Kind* as() const {
    return node().as<Kind>();
  }
  /// Whether the producing node applies `op`.
  bool is(ScalarOp op) const { return as<op::Elementwise>() && as<op::Elementwise>()->op == op; }
  Value operand(size_t index) const { return {*builder_, node().operands.at(index)}; }

  bool operator==(const Value&) const = default;

 private:
  Builder* builder_;
  Ref ref_;
};

/// Which values a builder lets decide sizes through op::ReadSizes.
enum class Reading : uint8_t {
  kNone,
  kComputed,  ///< Those that only a run can tell. For those that a call can, it asks for a specialisation.
  kAll,
};

class Builder {
 public:
  /// What is assumed about symbolic sizes is appended to `guards`.
  Builder(const Evaluator& evaluator, std::vector<Guard>& guards) : evaluator_(evaluator), guards_(guards) {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  /// A builder for a region of one of this builder's nodes.
  Builder nested() const { return {evaluator_, guards_, this}; }

  /// Symbols for what is read are numbered from `first_symbol`. A region's builder reads nothing.
  void allow_reading(Reading reading, int first_symbol) {
    reading_ = reading;
    next_symbol_ = first_symbol;
  }

  /// Names the nodes that are added from now on.
  void set_node_name(std::string name) { node_name_ = std::move(name); }

  /// Parameters must be added before anything else.
  Value parameter(TensorType type);
  Value constant(Literal value);
  Value scalar(DType dtype, double value) { return constant(Literal(Scalar::of_real(dtype, value))); }
  /// A tensor of sizes: a constant if they all are.
  Value sizes(TensorType type, std::vector<Size> values);
  /// A size as a scalar of any numeric type.
  Value size_scalar(DType dtype, const Size& size);
  Value iota(const Size& count) { return add(op::Iota{count}, {}); }

  /// Adds a primitive as it is, unless it folds into sizes. Most code wants the functions of operators.hpp instead.
  Value add(Primitive primitive, const std::vector<Value>& operands);
  std::vector<Value> add(Primitive primitive, const std::vector<Value>& operands, std::vector<Graph> regions);
  /// The same for a node that has its types and name, and operands in this graph. Gives its first result.
  Value adopt(Node node);

  /// Whether the sizes can be equal. If that depends on the call, it is assumed, under a guard.
  [[nodiscard]] bool assume_equal(const Size& a, const Size& b);
  [[nodiscard]] bool assume_at_most(const Size& a, const Size& b);

  /// Whether the value depends on no parameter and no symbol.
  bool is_constant(Value value) const { return is_constant_[value.ref().node]; }

  // These three throw NeedsSpecialization if only a call can tell, and NeedsHost if only a run can.

  /// The elements of `value`, computed now.
  Literal require_constant(Value value) const;
  /// The elements of a small integer tensor, which may be symbolic. They are read, if that is needed and allowed.
  std::vector<Size> require_sizes(Value value);
  static int64_t require_static(const Size& size);

  /// The elements of a small integer tensor that data decides, as new symbols where they are not known already. A run
  /// in which one is negative fails. Throws NeedsHost if the builder may not read.
  std::vector<Size> read_sizes(Value value);

  bool is_region() const { return is_region_; }

  const Graph& graph() const { return graph_; }
  Graph finish(const std::vector<Value>& results) &&;

 private:
  Builder(const Evaluator& evaluator, std::vector<Guard>& guards, const Builder* parent)
      : evaluator_(evaluator), guards_(guards), is_region_(true), node_name_(parent->node_name_) {}

  Node typed_node(Primitive primitive, const std::vector<Value>& operands, std::vector<Graph> regions) const;
  std::optional<Value> fold_by_reading(Value value, int depth);
  void guard(Guard guard);
  void assume_no_overflow(const Size& value, DType dtype);

  const Evaluator& evaluator_;
  std::vector<Guard>& guards_;
  bool is_region_ = false;
  Reading reading_ = Reading::kNone;
  int next_symbol_ = 0;
  std::map<Ref, Ref> read_;  // for each value that has been read, its sizes
  std::string node_name_;
  Graph graph_;
  std::vector<bool> is_constant_;
};

inline const Node& Value::node() const { return builder_->graph()[ref_]; }

/// The nodes that `results` depend on, as a graph of their own. Only if `keep_parameters` does it keep the
/// parameters, and the nodes that read sizes.
Graph extract(const Graph& graph, std::span<const Ref> results, bool keep_parameters);

}  // namespace pumice

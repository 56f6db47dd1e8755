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

/// Which sizes a builder may guess at.
///
/// Much about an operator hangs on its sizes: whether a slice is clamped, or whether two axes are equal or one of them
/// broadcasts. Taking the likely answer under a guard gives the simplest graph, but only a caller that can compile
/// again when the guard fails can afford to.
enum class Guessing : uint8_t {
  kAll,
  kCallSizes,  ///< Not those that data decides, which get forms that are slower but always right.
  kNone,       ///< The graph is made to be stored, and cannot run. It keeps each question open, as a Choice or a node.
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
    first_read_symbol_ = next_symbol_ = first_symbol;
  }
  /// With Guessing::kNone, the questions that stay open are appended to `choices`.
  void limit_guessing(Guessing guessing, std::vector<Choice>& choices) {
    guessing_ = guessing;
    choices_ = &choices;
  }
  Guessing guessing() const { return guessing_; }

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

  // Requirements: each says whether the sizes can be so. If that depends on the call, it is assumed, under a guard.
  // Use them only where sizes that are not so are an error, since a saved module refuses such calls.

  [[nodiscard]] bool assume_equal(const Size& a, const Size& b);
  [[nodiscard]] bool assume_at_most(const Size& a, const Size& b);
  /// That `from` is 1, or equal to `to`.
  [[nodiscard]] bool assume_broadcasts(const Size& from, const Size& to);
  [[nodiscard]] bool assume(const Guard& guard);

  // Guesses, for where the model serves either answer.

  /// True if the sizes are so, or are now guessed to be. False proves nothing, so what follows must suit all sizes.
  [[nodiscard]] bool guess_equal(const Size& a, const Size& b);
  [[nodiscard]] bool guess_at_most(const Size& a, const Size& b);
  /// `likely` if a <= b, and else `otherwise`.
  Size choose(const Size& a, const Size& b, const Size& likely, const Size& otherwise);
  /// The lesser or the greater of the two, which is expected to be the first.
  Size likely_min(const Size& likely, const Size& other);
  Size likely_max(const Size& likely, const Size& other);
  /// The size that both broadcast to, if there is one. They are expected to be equal.
  Size broadcast_size(const Size& a, const Size& b);
  /// Whether a <= b, where each answer gives another graph. Throws NeedsHost if it may not guess and cannot tell.
  bool decide_at_most(const Size& a, const Size& b);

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
      : evaluator_(evaluator),
        guards_(guards),
        is_region_(true),
        guessing_(parent->guessing_),
        choices_(parent->choices_),
        first_read_symbol_(parent->first_read_symbol_),
        node_name_(parent->node_name_) {}

  Node typed_node(Primitive primitive, const std::vector<Value>& operands, std::vector<Graph> regions) const;
  std::vector<Size> read(Value value, bool may_be_negative);
  std::optional<Value> fold_by_reading(Value value, bool may_be_negative, int depth);
  std::vector<Size> new_symbols_for(Value value, bool may_be_negative);
  bool is_read(const Size& size) const;
  void guard(Guard guard);
  bool may_guess(const Size& a, const Size& b) const;
  bool guess_no_overflow(const Size& value, DType dtype);
  Size keep_open(Choice choice);
  Size abbreviate(const Size& size);

  const Evaluator& evaluator_;
  std::vector<Guard>& guards_;
  bool is_region_ = false;
  Reading reading_ = Reading::kNone;
  Guessing guessing_ = Guessing::kAll;
  std::vector<Choice>* choices_ = nullptr;
  int first_read_symbol_ = INT32_MAX;
  int next_symbol_ = 0;
  std::vector<std::pair<Size, Size>> abbreviations_;  // long expressions, and the symbols that stand for them
  std::map<Ref, Ref> read_;                           // for each value that has been read, its sizes
  std::string node_name_;
  Graph graph_;
  std::vector<bool> is_constant_;
};

/// Of two sizes that are assumed equal, the one that kernels gain most from.
const Size& simpler(const Size& a, const Size& b);

inline const Node& Value::node() const { return builder_->graph()[ref_]; }

/// The nodes that `results` depend on, as a graph of their own. Only if `keep_parameters` does it keep the
/// parameters, and the nodes that read sizes.
Graph extract(const Graph& graph, std::span<const Ref> results, bool keep_parameters);

}  // namespace pumice

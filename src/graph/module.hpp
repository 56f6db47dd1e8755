// The intermediate representation: a module of functions and variables, each function a graph of primitives.
#pragma once

#include <compare>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "graph/primitives.hpp"

namespace pumice {

/// One result of one node.
struct Ref {
  uint32_t node = 0;
  uint32_t result = 0;
  auto operator<=>(const Ref&) const = default;
};

struct Graph;

struct Node {
  Primitive primitive;
  std::vector<Ref> operands;
  std::vector<TensorType> types;  ///< One for each result.
  std::vector<Graph> regions;
  std::string name;  ///< Of the source model's node that this one came from.

  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&primitive);
  }
};

/// Whether the node's own attributes or types hold what changes from call to call: a symbol, or the seed.
bool is_symbolic(const Node& node);

/// Nodes come after their operands, and the parameters come first.
struct Graph {
  std::deque<Node> nodes;  ///< A deque, so that references to nodes survive the adding of more.
  size_t parameter_count = 0;
  std::vector<Ref> results;

  const Node& operator[](Ref ref) const { return nodes[ref.node]; }
  const TensorType& type(Ref ref) const { return nodes[ref.node].types[ref.result]; }
  const TensorType& parameter_type(size_t index) const { return nodes[index].types[0]; }

  /// For each node, how many operands and graph results refer to it.
  std::vector<int> use_counts() const;
};

/// Something that was assumed about symbolic sizes. A call that breaks it is compiled again for its exact sizes.
struct Guard {
  enum class Kind : uint8_t { kEqual, kAtMost };
  Kind kind = Kind::kEqual;
  Size left;
  Size right;

  bool holds(std::span<const int64_t> symbols) const;
  bool operator==(const Guard&) const = default;
};

/// A tensor that keeps its value from call to call, and that a module's functions share.
struct Variable {
  std::string name;
  Literal initial_value;
};

/// A parameter or result of a function. One that names a variable reads it on entry or writes it on return.
struct Port {
  std::string name;
  std::optional<size_t> variable;
};

/// Each dimension of a parameter is a constant or a bare symbol, which a call binds.
struct Function {
  std::string name;
  std::vector<Port> parameters;
  std::vector<Port> results;
  std::vector<Guard> guards;
  Graph body;
};

struct Module {
  std::vector<Variable> variables;
  std::vector<Function> functions;
};

/// Runs graphs at compile time. The runtime supplies one on the CPU back end, so no operator is written twice.
class Evaluator {
 public:
  virtual ~Evaluator() = default;
  /// The results of a graph that has no parameters and no symbols.
  virtual std::vector<Literal> evaluate(const Graph& graph) const = 0;
};

}  // namespace pumice

// The intermediate representation: functions, each a graph of primitives.
#pragma once

#include <compare>
#include <cstdint>
#include <deque>
#include <functional>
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

/// Calls `visit` on each size in the node's attributes and types, and in those of its regions.
void for_each_size(const Node& node, const std::function<void(const Size&)>& visit);

/// Whether the node's own attributes or types hold what changes from call to call: a symbol, the seed, or a
/// callback.
bool is_symbolic(const Node& node);

/// Something that was assumed about symbolic sizes. A call that breaks it is compiled again for its exact sizes.
struct Guard {
  enum class Kind : uint8_t {
    kEqual,
    kAtMost,
    kBroadcasts,  ///< `left` is 1, or equal to `right`.
  };
  Kind kind = Kind::kEqual;
  Size left;
  Size right;

  bool holds(std::span<const int64_t> symbols) const;
  bool operator==(const Guard&) const = default;
};

/// "s0 <= 512"
std::string format_as(const Guard& guard);

/// Nodes come after their operands, and the parameters come first.
struct Graph {
  std::deque<Node> nodes;  ///< A deque, so that references to nodes survive the adding of more.
  size_t parameter_count = 0;
  std::vector<Ref> results;
  /// Only in a region of a graph that is made to be stored: what must hold if it runs.
  std::vector<Guard> guards = {};

  const Node& operator[](Ref ref) const { return nodes[ref.node]; }
  const TensorType& type(Ref ref) const { return nodes[ref.node].types[ref.result]; }
  const TensorType& parameter_type(size_t index) const { return nodes[index].types[0]; }

  /// For each node, how many operands and graph results refer to it.
  std::vector<int> use_counts() const;
};

/// A size that hangs on a test of other sizes, in a graph that is made to be stored. It stands there as a symbol of its
/// own, with a negative index: -1 for the function's first choice, -2 for its second, and so on.
struct Choice {
  enum class Kind : uint8_t {
    kAtMost,     ///< `likely` if left <= right, and else `otherwise`.
    kBroadcast,  ///< `right` if `left` is 1, and else `left`.
  };
  Kind kind = Kind::kAtMost;
  Size left;
  Size right;
  Size likely = 0;
  Size otherwise = 0;

  /// The symbol for this choice, if it is at `position` among the function's.
  Size symbol(size_t position) const;
  bool operator==(const Choice&) const = default;
};

/// A graph as a call sees it.
struct Function {
  std::string name;
  /// A call gives a value to each of the first so many symbols, as it does to each parameter. The types of the
  /// parameters may be any expressions of those. Further symbols come from op::ReadSizes.
  int symbol_count = 0;
  std::vector<std::string> parameter_names;
  std::vector<std::string> result_names;
  std::vector<Guard> guards;
  Graph body;
  std::vector<Choice> choices = {};
};

/// Runs graphs at compile time. The library has one on the CPU back end, so no operator is written twice.
class Evaluator {
 public:
  virtual ~Evaluator() = default;
  /// The results of a graph that has no parameters and no symbols.
  virtual std::vector<Literal> evaluate(const Graph& graph) const = 0;
};

}  // namespace pumice

// Merges nodes that apply the same primitive to the same operands.
#include <unordered_map>

#include "graph/print.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

size_t hash_of(const Node& node) {
  const auto* constant = node.as<op::Constant>();
  size_t hash = constant ? constant->value.hash() : std::hash<std::string>()(to_string(node.primitive));
  if (const auto* packed = node.as<op::Dequantize>()) hash = std::hash<const void*>()(packed->value.get());
  const auto mix = [&](size_t number) { hash = hash * 1'000'003 + number; };
  for (const Ref operand : node.operands) mix(size_t{operand.result} << 32 | operand.node);
  for (const Size& size : node.types[0].shape) mix(size.addend());  // which the primitive's text leaves out
  return hash;
}

}  // namespace

Graph eliminate_common_subexpressions(const Graph& graph, const Context& context) {
  std::unordered_multimap<size_t, Value> seen;
  return Rewriter(graph, context, eliminate_common_subexpressions).run([&](Value value) {
    const Node& node = value.node();
    const size_t hash = hash_of(node);
    for (auto [earlier, end] = seen.equal_range(hash); earlier != end; ++earlier) {
      const Node& twin = earlier->second.node();
      if (twin.operands == node.operands && twin.primitive == node.primitive) return earlier->second;
    }
    seen.emplace(hash, value);
    return value;
  });
}

}  // namespace pumice::passes

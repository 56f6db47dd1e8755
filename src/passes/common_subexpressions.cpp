// Merges nodes that apply the same primitive to the same operands.
#include "base/hash_map.hpp"
#include "graph/print.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

size_t mixed(size_t hash, size_t number) { return (hash ^ hash >> 29) * 0x9E37'79B9'7F4A'7C15 + number; }

size_t hash_of_operands(const Node& node) {
  size_t hash = node.primitive.index();
  for (const Ref operand : node.operands) hash = mixed(hash, size_t{operand.result} << 32 | operand.node);
  return hash;
}

size_t hash_of_attributes(const Node& node) {
  const auto* constant = node.as<op::Constant>();
  size_t hash = constant ? constant->value.hash() : std::hash<std::string>()(to_string(node.primitive));
  if (const auto* packed = node.as<op::Dequantize>()) hash = std::hash<const void*>()(packed->value.get());
  for (const Size& size : node.types[0].shape) hash = mixed(hash, size.addend());  // which the text leaves out
  return hash;
}

}  // namespace

Graph eliminate_common_subexpressions(Graph graph, const Context& context) {
  HashMap<size_t, Value> seen;
  return Rewriter(std::move(graph), context, eliminate_common_subexpressions).run([&](Value value) {
    const Node& node = value.node();
    // Attributes are dear to hash, so they only tell apart nodes whose operands do not.
    for (size_t key = hash_of_operands(node), turn = 0;; key = mixed(key, hash_of_attributes(node)) + ++turn) {
      const auto [entry, is_new] = seen.try_emplace(key, value);
      const Node& twin = entry->second.node();
      if (is_new || (twin.operands == node.operands && twin.primitive == node.primitive)) return entry->second;
    }
  });
}

}  // namespace pumice::passes

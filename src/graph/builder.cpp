// Builds graphs node by node, checking each node and folding shape arithmetic as it goes.
#include "graph/builder.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "base/hash_map.hpp"
#include "graph/fold_sizes.hpp"
#include "graph/host_function.hpp"
#include "graph/source.hpp"
#include "graph/verify.hpp"

namespace pumice {
namespace {

// A model is compiled once for each value of an input that decides a shape. That suits axes and sizes, not data.
constexpr int64_t kMaxSpecializedElements = 64;

// The nodes that `results` depend on, in the graph's order.
std::vector<uint32_t> ancestors(const Graph& graph, std::span<const Ref> results) {
  HashSet<uint32_t> seen;
  std::vector<uint32_t> found;
  const auto visit = [&](Ref ref) {
    if (seen.insert(ref.node).second) found.push_back(ref.node);
  };
  std::ranges::for_each(results, visit);
  for (size_t next = 0; next < found.size();) std::ranges::for_each(graph.nodes[found[next++]].operands, visit);
  std::ranges::sort(found);
  return found;
}

}  // namespace

int Value::axis(int64_t axis) const {
  require<ModelError>(axis >= -rank() && axis < rank(), "{} has no axis {}", type(), axis);
  return static_cast<int>(axis < 0 ? axis + rank() : axis);
}

Value Builder::parameter(TensorType type) {
  ensure(graph_.nodes.size() == graph_.parameter_count, "a parameter follows another node");
  return add(op::Parameter{static_cast<int>(graph_.parameter_count), std::move(type)}, {});
}

Value Builder::constant(Literal value) { return add(op::Constant{std::move(value)}, {}); }

Value Builder::sizes(TensorType type, std::vector<Size> values) {
  if (!is_static(values)) return add(op::Sizes{std::move(type), std::move(values)}, {});
  return constant(Literal::of_integers(type.dtype, to_constants(type.shape), to_constants(values)));
}

Value Builder::size_scalar(DType dtype, const Size& size) {
  if (size.is_constant() || dtype == DType::kI32 || dtype == DType::kI64) return sizes({dtype, {}}, {size});
  return add(op::Elementwise{ScalarOp::kCast, dtype}, {sizes({DType::kI32, {}}, {size})});
}

Value Builder::add(Primitive primitive, const std::vector<Value>& operands) {
  return adopt(typed_node(std::move(primitive), operands, {}));
}

std::vector<Value> Builder::add(Primitive primitive, const std::vector<Value>& operands, std::vector<Graph> regions) {
  const Value first = adopt(typed_node(std::move(primitive), operands, std::move(regions)));
  std::vector<Value> results;
  results.reserve(first.node().types.size());
  for (uint32_t i = 0; i < first.node().types.size(); ++i) results.emplace_back(*this, Ref{first.ref().node, i});
  return results;
}

Node Builder::typed_node(Primitive primitive, const std::vector<Value>& operands, std::vector<Graph> regions) const {
  Node node{std::move(primitive), {}, {}, std::move(regions), node_name_};
  std::vector<const TensorType*> operand_types;
  operand_types.reserve(operands.size());
  node.operands.reserve(operands.size());
  for (const Value operand : operands) {
    ensure(&operand.builder() == this, "a value is used outside its graph");
    node.operands.push_back(operand.ref());
    operand_types.push_back(&operand.type());
  }
  node.types = infer_types(node.primitive, operand_types, node.regions);
  return node;
}

Value Builder::adopt(Node node) {
  if (auto folded = fold_sizes(graph_, node)) {
    const bool only_moves = !node.as<op::Elementwise>() && !node.as<op::Reduce>() && !node.as<op::Scan>();
    const auto fits = [&](const Size& value) { return guess_no_overflow(value, node.types[0].dtype); };
    if ((only_moves && guessing_ != Guessing::kAll) || std::ranges::all_of(*folded, fits))
      return sizes(node.types[0], std::move(*folded));
  }
  if (node.as<op::Parameter>()) ++graph_.parameter_count;
  is_constant_.push_back(!node.as<op::Parameter>() && std::ranges::all_of(node.operands, [&](Ref operand) {
    return is_constant_[operand.node];
  }) && !is_symbolic(node));
  graph_.nodes.push_back(std::move(node));
  return {*this, {static_cast<uint32_t>(graph_.nodes.size() - 1), 0}};
}

Literal Builder::require_constant(Value value) const {
  if (const auto* constant = value.as<op::Constant>()) return constant->value;
  const std::array wanted{value.ref()};
  if (is_constant(value)) return evaluator_.evaluate(extract(graph_, wanted, false)).at(0);

  NeedsSpecialization needs;
  for (const uint32_t index : ancestors(graph_, wanted)) {
    const Node& node = graph_.nodes[index];
    const auto* parameter = node.as<op::Parameter>();
    const bool is_data = !is_constant_[index] && !value.as<op::Parameter>() &&
                         !is_at_most(element_count(node.types[0].shape), kMaxSpecializedElements);
    if (is_data || node.as<op::Seed>() || calls_host(node) || (parameter && is_region_)) throw NeedsHost{};
    for_each_size(node, [&](const Size& size) {
      if (is_read(size)) throw NeedsHost{};
    });
    needs.static_sizes |= is_symbolic(node);
    if (parameter) needs.values_of.push_back(parameter->index);
  }
  throw needs;  // NOLINT(hicpp-exception-baseclass): a request to the runtime, which must not pass for an error
}

std::vector<Size> Builder::require_sizes(Value value) {
  require<ModelError>(is_integer(value.dtype()), "sizes or axes are {}, but must be integers", value.type());
  if (const auto* sizes = value.as<op::Sizes>()) return sizes->values;
  try {
    return to_shape(require_constant(value).integers());
  } catch (const NeedsHost&) {
    return read(value, true);
  } catch (NeedsSpecialization& needs) {
    if (reading_ == Reading::kAll) return read(value, true);
    needs.sizes_suffice = true;
    throw;
  }
}

int64_t Builder::require_static(const Size& size) {
  if (!size.is_constant()) throw NeedsSpecialization{.static_sizes = true, .values_of = {}};
  return size.constant();
}

Graph Builder::finish(const std::vector<Value>& results) && {
  for (const Value result : results) {
    ensure(&result.builder() == this, "a result belongs to another graph");
    graph_.results.push_back(result.ref());
  }
  return std::move(graph_);
}

Graph extract(const Graph& graph, std::span<const Ref> results, bool keep_parameters) {
  Graph extracted;
  std::vector<Ref> roots(results.begin(), results.end());
  if (keep_parameters) extracted.parameter_count = graph.parameter_count;
  for (uint32_t index = 0; index < extracted.parameter_count; ++index) roots.push_back({index, 0});

  for (uint32_t index = 0; keep_parameters && index < graph.nodes.size(); ++index) {
    if (graph.nodes[index].as<op::ReadSizes>()) roots.push_back({index, 0});
  }

  HashMap<uint32_t, uint32_t> new_index;
  for (const uint32_t index : ancestors(graph, roots)) {
    new_index[index] = static_cast<uint32_t>(extracted.nodes.size());
    for (Ref& operand : extracted.nodes.emplace_back(graph.nodes[index]).operands)
      operand.node = new_index.at(operand.node);
  }
  for (const Ref result : results) extracted.results.push_back({new_index.at(result.node), result.result});
  return extracted;
}

}  // namespace pumice

// Leaves out the rows of matmuls and attention that a later slice drops.
//
// A classifier reads one token of its last layer, and a language model the last row of its logits. The slice moves up
// through all that treats rows alike, for as long as nothing else needs the other rows.
#include <algorithm>
#include <map>

#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// Of every `period` places along an axis, `count` from `start`. A reshape may have merged outer axes into that one.
struct Cut {
  int axis = 0;
  Size period;
  Size start;
  Size count;
  bool operator==(const Cut&) const = default;

  Cut along(int other) const { return {other, period, start, count}; }
  Size periods_in(const Shape& shape) const { return exact_div(shape[axis], period).value_or(0); }
  Shape leaves_of(Shape shape) const {
    shape[axis] = periods_in(shape) * count;
    return shape;
  }
};

// By operand. One with no cut is needed whole.
using Cuts = std::vector<std::optional<Cut>>;

std::optional<Cut> cut_of(const op::Slice& slice, const Shape& whole) {
  std::optional<Cut> cut;
  for (int axis = 0; axis < std::ssize(whole); ++axis) {
    const op::Slice::Range& range = slice.ranges[axis];
    if (range == op::Slice::Range{0, whole[axis], 1}) continue;
    if (cut || range.step != 1 || !range.count.is_constant() || range.count == 0) return std::nullopt;
    cut = {axis, whole[axis], range.start, range.count};
  }
  return cut;
}

bool is_matmul_or_attention(const Node& node) { return node.as<op::MatMul>() || node.as<op::Attention>(); }

// What the node needs to give that cut of its result, or nothing if it cannot give just that.
std::optional<Cuts> pass_up(const Graph& graph, const Node& node, const Cut& cut) {
  const Shape& shape = node.types[0].shape;
  if (const auto* transpose = node.as<op::Transpose>()) return Cuts{cut.along(transpose->permutation[cut.axis])};
  if (node.as<op::Reshape>()) {
    const auto inside = [](const Shape& of, int axis) { return element_count(std::span(of).subspan(axis + 1)); };
    const Shape& before = graph.type(node.operands[0]).shape;
    for (int axis = 0; axis < std::ssize(before) && before.size() < kMaxRank; ++axis) {
      if (inside(before, axis) == inside(shape, cut.axis) && cut.along(axis).periods_in(before) != 0)
        return Cuts{cut.along(axis)};
    }
    return std::nullopt;
  }
  const auto* reduce = node.as<op::Reduce>();
  const bool has_rows = is_matmul_or_attention(node) ? cut.axis == std::ssize(shape) - 2
                        : reduce                     ? std::ranges::count(reduce->axes, cut.axis) == 0
                                                     : node.as<op::Elementwise>() || node.as<op::Broadcast>();
  if (!has_rows) return std::nullopt;
  // A window needs the queries' positions to stay consecutive.
  const auto* attention = node.as<op::Attention>();
  if (attention && attention->has_window() && cut.periods_in(shape) != 1) return std::nullopt;
  Cuts cuts(node.operands.size());
  for (size_t i = 0; i < cuts.size(); ++i) {
    const Shape& given = graph.type(node.operands[i]).shape;
    const bool is_right_side = is_matmul_or_attention(node) && (i == 1 || i == 2);
    if (is_right_side || given.empty() || given[cut.axis] == 1) continue;
    if (given[cut.axis] != shape[cut.axis]) return std::nullopt;
    cuts[i] = cut;
  }
  return cuts;
}

struct Narrowing {
  std::optional<Cut> result;  // none for a slice, where a cut starts
  Cuts operands;
};

// By node: those whose users all want the same cut, and that are matmuls or attention, or pass the cut up to one.
std::map<size_t, Narrowing> find_narrowings(const Graph& graph) {
  std::vector<std::optional<Cut>> wanted(graph.nodes.size());
  std::vector<bool> is_used(graph.nodes.size());
  const auto use = [&](Ref value, const std::optional<Cut>& cut) {
    wanted[value.node] = !is_used[value.node] || wanted[value.node] == cut ? cut : std::nullopt;
    is_used[value.node] = true;
  };
  for (const Ref result : graph.results) use(result, std::nullopt);

  std::map<size_t, Narrowing> found;
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    const Node& node = graph.nodes[index];
    const std::optional<Cut>& cut = wanted[index];
    const std::optional<Cuts> cuts = cut ? pass_up(graph, node, *cut) : std::nullopt;
    if (cuts) found[index] = {cut, *cuts};
    if (const auto* slice = node.as<op::Slice>())
      found[index] = {std::nullopt, {cut_of(*slice, graph.type(node.operands[0]).shape)}};
    const auto entry = found.find(index);
    for (size_t i = 0; i < node.operands.size(); ++i)
      use(node.operands[i], entry != found.end() ? entry->second.operands[i] : std::nullopt);
  }

  // Elementwise work alone is better left in the epilogue that it would join.
  const auto is_narrowed = [&](Ref operand) { return found.contains(operand.node) && found.at(operand.node).result; };
  for (auto entry = found.begin(); entry != found.end();) {
    const Node& node = graph.nodes[entry->first];
    const bool saves_work = is_matmul_or_attention(node) || std::ranges::any_of(node.operands, is_narrowed);
    entry = saves_work ? std::next(entry) : found.erase(entry);
  }
  return found;
}

// The primitive for that cut of its result. The queries that remain keep their positions.
Primitive narrowed_primitive(Primitive primitive, const Cut& cut) {
  auto* attention = std::get_if<op::Attention>(&primitive);
  if (attention && attention->has_window()) attention->offset = attention->offset + cut.start;
  return primitive;
}

Value take(Value whole, const Cut& cut) {
  const Size periods = cut.periods_in(whole.shape());
  if (periods == 1) return slice(whole, cut.axis, {cut.start, cut.count});
  Shape split = whole.shape();
  split[cut.axis] = cut.period;
  split.insert(split.begin() + cut.axis, periods);
  return reshape(slice(reshape(whole, split), cut.axis + 1, {cut.start, cut.count}), cut.leaves_of(whole.shape()));
}

}  // namespace

Graph drop_unused_rows(Graph graph, const Context& context) {
  const std::map<size_t, Narrowing> narrowings = find_narrowings(graph);
  // Each narrowed node is built beside the whole one, which is left dead.
  std::map<Ref, Value> narrowed;
  Rewriter rewriter(std::move(graph), context, drop_unused_rows);
  return rewriter.run([&](Value whole) {
    const auto found = narrowings.find(rewriter.current().node);
    if (found == narrowings.end()) return whole;
    const auto& [cut, cuts] = found->second;
    std::vector<Value> operands;
    for (const std::optional<Cut>& wanted : cuts) {
      const Value operand = whole.operand(operands.size());
      const auto ready = narrowed.find(operand.ref());
      operands.push_back(!wanted ? operand : ready != narrowed.end() ? ready->second : take(operand, *wanted));
    }
    if (!cut) return operands[0];
    const Shape shape = cut->leaves_of(whole.shape());
    narrowed.emplace(whole.ref(),
                     whole.as<op::Reshape>() ? reshape(operands[0], shape)
                     : whole.as<op::Broadcast>()
                         ? broadcast_to(operands[0], shape)
                         : whole.builder().add(narrowed_primitive(whole.node().primitive, *cut), operands));
    return whole;
  });
}

}  // namespace pumice::passes

// Moves work out of loops: what every iteration would repeat (loop-invariant code motion), and the matmul of a scan's
// input, such as a recurrent cell starts with, which becomes one GEMM for all steps.
#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "graph/composites/loops.hpp"
#include "graph/iterations.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// Beyond this many results, a step's own matmul keeps a device busy.
constexpr int64_t kMaxResultsOfStep = int64_t{1} << 18;
// A scan may be there to save memory. In f32 this is 128 MiB, which every device can bind.
constexpr int64_t kMaxResultsOfAllSteps = int64_t{1} << 25;

// Work that moves out is done even if the loop never runs, so it must not be able to fail.
bool may_move(const Node& node) {
  if (const auto* gather = node.as<op::Gather>()) return gather->bounds == op::Gather::Bounds::kClamped;
  return is_view(node.primitive) || node.as<op::Elementwise>() || node.as<op::Concat>() || node.as<op::Reduce>() ||
         node.as<op::MatMul>() || node.as<op::Constant>() || node.as<op::Dequantize>() || node.as<op::Sizes>();
}

Size bytes_of(const TensorType& type) { return element_count(type.shape) * static_cast<int64_t>(size_of(type.dtype)); }

class Hoister {
 public:
  Hoister(Builder& outer, Node& loop) : outer_(outer), loop_(loop) {
    for (const Node& node : body_.nodes) invariants_.push_back(as_invariant(node));
  }

  void run() && {
    // From the results backwards, so that only the last node of a chain that moves becomes an operand of the loop.
    std::map<uint32_t, Value> hoisted;
    std::vector<bool> is_needed(body_.nodes.size());
    for (const Ref result : body_.results) is_needed[result.node] = true;
    for (auto index = static_cast<uint32_t>(body_.nodes.size()); index-- > body_.parameter_count;) {
      const Node& node = body_.nodes[index];
      if (!is_needed[index]) continue;
      if (is_worth_hoisting(index)) {
        hoisted.emplace(index, outside({index, 0}));
      } else if (const Node* step = step_multiplied_by(node)) {
        hoisted.emplace(index, multiply_all_steps(node));
        is_needed[step->operands[1].node] = true;
      } else {
        for (const Ref operand : node.operands) is_needed[operand.node] = true;
      }
    }
    if (hoisted.empty()) return;
    Graph body = body_with(hoisted);
    for (const auto& [index, value] : hoisted) loop_.operands.push_back(value.ref());
    loop_.regions[0] = std::move(body);
  }

 private:
  struct Invariant {
    Size stored_bytes;             // of what holds its elements, which for a view is its source
    bool reads_parameter = false;  // if not, constant folding has had its say
  };

  // A value that is larger than what it is made from, as a mask or dequantised weights are, is better made as it is
  // read.
  std::optional<Invariant> as_invariant(const Node& node) const {
    if (const auto* parameter = node.as<op::Parameter>()) {
      if (std::cmp_less(parameter->index, body_.results.size())) return std::nullopt;
      return Invariant{bytes_of(node.types[0]), true};
    }
    if (!may_move(node)) return std::nullopt;
    Invariant sources;
    for (const Ref operand : node.operands) {
      const std::optional<Invariant>& source = invariants_[operand.node];
      if (!source) return std::nullopt;
      sources = {sources.stored_bytes + source->stored_bytes, sources.reads_parameter || source->reads_parameter};
    }
    if (is_view(node.primitive)) return sources;
    const Size bytes = bytes_of(node.types[0]);
    if (!node.operands.empty() && !is_at_most(bytes, sources.stored_bytes)) return std::nullopt;
    return Invariant{bytes, sources.reads_parameter};
  }

  // Views are free where they are, and so is arithmetic on scalars.
  bool is_worth_hoisting(uint32_t index) const {
    const Node& node = body_.nodes[index];
    const std::optional<Invariant>& invariant = invariants_[index];
    const bool is_scalar_work = node.as<op::Elementwise>() && element_count(node.types[0].shape) == 1;
    return invariant && invariant->reads_parameter && !is_view(node.primitive) && !is_scalar_work;
  }

  // Copies an invariant to the graph around the loop, in the body's order, which needs no recursion.
  Value outside(Ref value) {
    for (auto index = static_cast<uint32_t>(outside_.size()); index <= value.node; ++index) {
      const Node& node = body_.nodes[index];
      std::optional<Value> copy;
      if (invariants_[index] && index < body_.parameter_count) {
        copy.emplace(outer_, loop_.operands[index]);
      } else if (invariants_[index]) {
        Values operands;
        for (const Ref operand : node.operands) operands.emplace_back(outer_, outside_[operand.node]);
        outer_.set_node_name(node.name);
        copy = outer_.add(node.primitive, operands);
      }
      outside_.push_back(copy ? copy->ref() : Ref{});
    }
    return {outer_, outside_[value.node]};
  }

  bool keeps_order(Ref value) const {
    const Node& node = body_[value];
    return node.as<op::Reshape>() || (node.as<op::Elementwise>() && node.operands.size() == 1);
  }

  // If the node multiplies one step of an invariant sequence by an invariant matrix, the gather that picks the step.
  const Node* step_multiplied_by(const Node& node) const {
    if (!node.as<op::MatMul>() || !invariants_[node.operands[1].node] || node.types[0].rank() != 2) return nullptr;
    Ref left = node.operands[0];
    while (keeps_order(left)) left = body_[left].operands[0];
    const Node& step = body_[left];
    const auto* gather = step.as<op::Gather>();
    if (!gather || gather->axis != 0 || !invariants_[step.operands[0].node] ||
        element_count(body_.type(step.operands[1]).shape) != 1) {
      return nullptr;
    }
    const Shape& sequence = body_.type(step.operands[0]).shape;
    const Size results = element_count(node.types[0].shape);
    const bool gains = count_ && is_at_most(sequence[0], *count_) && is_at_most(results, kMaxResultsOfStep) &&
                       is_at_most(sequence[0] * results, kMaxResultsOfAllSteps) &&
                       is_at_most(element_count(sequence), kMaxResultsOfAllSteps);
    return gains ? &step : nullptr;
  }

  // As [steps, rows, columns].
  Value multiply_all_steps(const Node& matmul) {
    std::vector<const Node*> chain;
    Ref left = matmul.operands[0];
    for (; keeps_order(left); left = body_[left].operands[0]) chain.push_back(&body_[left]);
    const Value right = outside(matmul.operands[1]);
    Value sequence = outside(body_[left].operands[0]);
    outer_.set_node_name(matmul.name);
    for (const Node* node : chain | std::views::reverse) {
      if (node->as<op::Elementwise>()) sequence = outer_.add(node->primitive, {sequence});
    }
    const Size steps = sequence.size(0);
    const Shape& shape = matmul.types[0].shape;
    const Value rows = reshape(sequence, {steps * shape[0], right.size(0)});
    return reshape(outer_.add(matmul.primitive, {rows, right}), {steps, shape[0], shape[1]});
  }

  // The body with a further parameter for each value that has moved out.
  Graph body_with(const std::map<uint32_t, Value>& hoisted) const {
    Builder inner = outer_.nested();
    std::vector<Values> copies;
    const auto copies_of = [&](const std::vector<Ref>& refs) {
      Values values;
      for (const Ref ref : refs) values.push_back(copies[ref.node][ref.result]);
      return values;
    };
    inner.set_node_name(loop_.name);
    while (copies.size() < body_.parameter_count)
      copies.push_back({inner.parameter(body_.parameter_type(copies.size()))});
    std::map<uint32_t, Value> passed;
    for (const auto& [index, value] : hoisted) passed.emplace(index, inner.parameter(value.type()));

    for (auto index = static_cast<uint32_t>(copies.size()); index < body_.nodes.size(); ++index) {
      const Node& node = body_.nodes[index];
      inner.set_node_name(node.name);
      if (!passed.contains(index)) {
        copies.push_back(inner.add(node.primitive, copies_of(node.operands), node.regions));
      } else if (const Node* step = is_worth_hoisting(index) ? nullptr : step_multiplied_by(node)) {
        const Value product = inner.add(step->primitive, {passed.at(index), copies_of(step->operands)[1]});
        copies.push_back({reshape(product, node.types[0].shape)});
      } else {
        copies.push_back({passed.at(index)});
      }
    }
    return std::move(inner).finish(copies_of(body_.results));
  }

  Builder& outer_;
  Node& loop_;
  const Graph& body_ = loop_.regions[0];
  const std::optional<Size> count_ = count_iterations(outer_.graph(), loop_);
  std::vector<std::optional<Invariant>> invariants_;
  std::vector<Ref> outside_;
};

}  // namespace

Graph hoist_from_loops(Graph graph, const Context& context) {
  const auto hoist = [](Builder& builder, Node& node) {
    if (node.as<op::While>()) Hoister(builder, node).run();
  };
  return Rewriter(std::move(graph), context, hoist_from_loops).run(std::identity(), hoist);
}

}  // namespace pumice::passes

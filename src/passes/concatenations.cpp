// Replaces concatenations that only rearrange one value by views, which cost no step of their own.
#include <algorithm>
#include <map>

#include "graph/composites/shapes.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// Whether `part` takes `count` places of its operand from `start` on `axis`, and all of the other axes.
bool is_run_of(Value part, int axis, const Size& start, const Size& count) {
  const auto* slice = part.as<op::Slice>();
  if (!slice) return false;
  for (int i = 0; i < part.rank(); ++i) {
    const op::Slice::Range wanted{i == axis ? start : 0, i == axis ? count : part.operand(0).size(i), 1};
    if (slice->ranges[i] != wanted) return false;
  }
  return true;
}

// Rotary embeddings are written with the halves of a value swapped, and one of them negated.
Value match_swapped_halves(Value whole, int axis) {
  if (whole.node().operands.size() != 2 || whole.rank() == kMaxRank) return whole;
  const auto without_sign = [](Value x) { return x.is(ScalarOp::kNeg) ? x.operand(0) : x; };
  const Value first = without_sign(whole.operand(0));
  const Value second = without_sign(whole.operand(1));
  const Size& half = first.size(axis);
  if (!is_run_of(first, axis, half, half) || !is_run_of(second, axis, 0, half) ||
      first.operand(0) != second.operand(0) || first.operand(0).size(axis) != 2 * half) {
    return whole;
  }
  const Value swapped = reverse(split_axis(first.operand(0), axis, {2, half}), axis);
  const auto signed_as = [&](Value part) { return part.is(ScalarOp::kNeg) ? -swapped : swapped; };
  return reshape(select(equal(positions(swapped, axis), 0), signed_as(whole.operand(0)), signed_as(whole.operand(1))),
                 whole.shape());
}

struct InStructuralOrder {
  bool operator()(const Size& a, const Size& b) const { return structural_order(a, b) < 0; }
};

// The parts of a concatenation by where they start. An unrolled loop may have thousands, and a slice for each.
using Parts = std::multimap<Size, Value, InStructuralOrder>;

Parts parts_of(Value whole, int axis) {
  Parts parts;
  Size start = 0;
  for (size_t i = 0; i < whole.node().operands.size(); ++i) {
    parts.emplace(start, whole.operand(i));
    start = start + whole.operand(i).size(axis);
  }
  return parts;
}

// A slice that is just one of the parts.
Value match_part(Value slice, std::map<Ref, Parts>& known) {
  const Value whole = slice.operand(0);
  const auto* concat = whole.as<op::Concat>();
  if (!concat) return slice;
  Parts& parts = known[whole.ref()];
  if (parts.empty()) parts = parts_of(whole, concat->axis);
  const Size& start = slice.as<op::Slice>()->ranges[concat->axis].start;
  for (auto [part, end] = parts.equal_range(start); part != end; ++part) {
    if (is_run_of(slice, concat->axis, start, part->second.size(concat->axis))) return part->second;
  }
  return slice;
}

Value simplify(Value value, std::map<Ref, Parts>& known) {
  if (value.as<op::Slice>()) return match_part(value, known);
  const auto* concat = value.as<op::Concat>();
  if (!concat) return value;
  const std::vector<Ref>& parts = value.node().operands;
  if (std::ranges::count(parts, parts[0]) == std::ssize(parts) && value.rank() < kMaxRank)
    return tile(value.operand(0), concat->axis, std::ssize(parts));
  return match_swapped_halves(value, concat->axis);
}

}  // namespace

Graph simplify_concatenations(Graph graph, const Context& context) {
  std::map<Ref, Parts> known;
  return Rewriter(std::move(graph), context, simplify_concatenations).run([&](Value value) {
    return simplify(value, known);
  });
}

}  // namespace pumice::passes

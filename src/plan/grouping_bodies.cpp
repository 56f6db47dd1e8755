// The other half of grouping: the instructions that give a value inside a group.
#include <algorithm>

#include "base/check.hpp"
#include "plan/grouping.hpp"

namespace pumice::plan {
namespace {

// A lazy value that costs no more than this, in additions, is cheaper to compute again than to store and load.
constexpr int kRecomputedCost = 8;

// A GPU computes this many elements side by side, in less time than a barrier takes.
constexpr int64_t kSmallValue = int64_t{1} << 16;

// Widening and squaring join whatever made their operand. But that operand is the narrower to store, and what a row
// step that wants the square will read anyway.
bool is_better_made_by_reader(const Graph& graph, Ref value, bool is_row_step) {
  while (graph[value].as<op::Reshape>() || graph[value].as<op::Transpose>()) value = graph[value].operands[0];
  const Node& node = graph[value];
  const auto* elementwise = node.as<op::Elementwise>();
  if (!elementwise) return false;
  if (elementwise->op == ScalarOp::kMul) return is_row_step && node.operands[0] == node.operands[1];
  const DType from = graph.type(node.operands[0]).dtype;
  return elementwise->op == ScalarOp::kCast && size_of(elementwise->dtype) > size_of(from) &&
         (is_row_step || is_half(from));
}

bool repeats_elements(const Layout& placement) {
  return std::ranges::any_of(placement.axes, [](const AxisLayout& axis) {
    return std::ranges::any_of(axis, [](const Digit& digit) { return digit.stride == 0; });
  });
}

}  // namespace

InstructionId Grouping::emit(size_t group, Ref value, const Layout& placement) {
  FusionGroup& host = groups_[group];
  for (auto [known, end] = host.emitted.equal_range(value); known != end; ++known) {
    if (known->second.first == placement) return known->second.second;
  }
  std::optional<InstructionId> instruction;
  if (is_worth_recomputing(group, value, placement)) {
    instruction = compute(group, value, placement);
  }
  if (!instruction) {
    Access source = in_memory(value);
    if (!source.layout.at(placement)) source = in_dense_copy(value);
    instruction = host.builder.add(
        {body::Load{{source.tensor, source.layout.at(placement).value_or(placement)}}, graph_.type(value).dtype});
  }
  host.emitted.emplace(value, std::pair(placement, *instruction));
  return *instruction;
}

bool Grouping::is_worth_recomputing(size_t group, Ref value, const Layout& placement) {
  ValueInfo& lazy = info_of(value);
  if (is_immediate(value)) return true;
  if (!is_lazy(value))
    return !lazy.memory && is_better_made_by_reader(graph_, value, groups_[group].reduced_placement.has_value());
  if (lazy.cost <= kRecomputedCost || is_view(graph_[value].primitive)) return true;
  if (repeats_elements(placement)) return false;
  if (recomputes_small_values_ && is_at_most(element_count(graph_.type(value).shape), kSmallValue)) return true;
  if (lazy.computed_by.value_or(group) != group && lazy.computed_by != groups_[group].repeated_group) return false;
  lazy.computed_by = group;
  return true;
}

// Gives nothing where the placement does not carry over to the operands. It always does for a whole dense row.
std::optional<InstructionId> Grouping::compute(size_t group, Ref value, const Layout& placement) {
  const Node& node = graph_[value];
  const DType dtype = node.types[0].dtype;
  StepBuilder& builder = groups_[group].builder;
  if (const auto* constant = node.as<op::Constant>()) return builder.add({body::Immediate{constant->value[0]}, dtype});
  if (const auto* sizes = node.as<op::Sizes>()) return compute_sizes(group, *sizes, placement);
  if (node.as<op::Iota>()) return builder.add({body::Position{placement}, dtype});
  if (node.as<op::Gather>()) return compute_gather(group, node, placement);
  if (node.as<op::Slice>()) return std::nullopt;

  std::vector<InstructionId> operands;
  for (const Ref operand : node.operands) {
    const std::optional<Layout> wanted = operand_placement(node, operand, placement);
    if (!wanted) return std::nullopt;
    operands.push_back(emit(group, operand, *wanted));
  }
  const auto* elementwise = node.as<op::Elementwise>();
  return elementwise ? builder.add({body::Apply{elementwise->op, std::move(operands)}, dtype}) : operands[0];
}

std::optional<InstructionId> Grouping::compute_gather(size_t group, const Node& node, const Layout& placement) {
  const auto [axis, bounds] = *node.as<op::Gather>();
  const Shape& shape = node.types[0].shape;
  const Shape& index_shape = graph_.type(node.operands[1]).shape;

  Layout indices = Layout::dense(index_shape);
  indices.axes.insert(indices.axes.begin(), axis, AxisLayout());
  const std::optional<Layout> index_placement = indices.broadcast(shape).at(placement);
  if (!index_placement) return std::nullopt;

  // The data's layout over the result's shape, standing still along the axes of the indices.
  const auto still = [&, along = axis](Layout layout) {
    layout.axes.insert(layout.axes.erase(layout.axes.begin() + along), index_shape.size(), AxisLayout());
    return layout.broadcast(shape).at(placement);
  };
  Access data = in_memory(node.operands[0]);
  if (!data.layout.is_strided(axis) || !still(data.layout)) data = in_dense_copy(node.operands[0]);
  const std::optional<Layout> base = still(data.layout);
  if (!base) return std::nullopt;

  body::Lookup lookup{{data.tensor, *base},
                      emit(group, node.operands[1], *index_placement),
                      data.layout.extent(axis),
                      data.layout.stride(axis),
                      std::nullopt};
  if (bounds == op::Gather::Bounds::kChecked) {
    lookup.fault = plan_.add_fault(fmt::format("node {:?}: an index is out of range for axis {} of {}", node.name, axis,
                                               graph_.type(node.operands[0])));
  }
  return groups_[group].builder.add({std::move(lookup), node.types[0].dtype});
}

InstructionId Grouping::compute_sizes(size_t group, const op::Sizes& sizes, const Layout& placement) {
  StepBuilder& builder = groups_[group].builder;
  const auto number = [&](const Size& size, DType dtype) {
    if (size.is_constant()) return builder.add({body::Immediate{Scalar::of_integer(dtype, size.constant())}, dtype});
    return builder.add({body::Position{Layout{size, {}}.broadcast(placement.shape())}, dtype});
  };
  InstructionId chosen = number(sizes.values[0], sizes.type.dtype);
  for (int64_t i = 1; i < std::ssize(sizes.values); ++i) {
    const InstructionId position = builder.add({body::Position{placement}, DType::kI32});
    const InstructionId is_here =
        builder.add({body::Apply{ScalarOp::kEqual, {position, number(i, DType::kI32)}}, DType::kBool});
    chosen = builder.add({body::Apply{ScalarOp::kSelect, {is_here, number(sizes.values[i], sizes.type.dtype), chosen}},
                          sizes.type.dtype});
  }
  return chosen;
}

std::optional<Layout> Grouping::operand_placement(const Node& node, Ref operand, const Layout& placement) const {
  if (node.as<op::Reshape>()) return placement;
  const Layout dense = Layout::dense(graph_.type(operand).shape);
  const auto* transpose = node.as<op::Transpose>();
  return (transpose ? dense.transposed(transpose->permutation) : dense.broadcast(node.types[0].shape)).at(placement);
}

}  // namespace pumice::plan

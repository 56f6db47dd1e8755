// The part of grouping that places steps which do not write where they read: scatters, and standalone primitives.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "plan/grouping.hpp"

namespace pumice::plan {

void Grouping::add_scatter(Ref value, Access where) {
  const Node& node = graph_[value];
  const int axis = node.as<op::Scatter>()->axis;
  const Ref indices = node.operands[1];
  const Ref updates = node.operands[2];
  const Shape& shape = graph_.type(updates).shape;
  ValueInfo& result = info_of(value);
  result.memory = where;
  result.latest_group = latest_group_of(node);
  if (element_count(shape) == 0) return;

  // Both are over the shape of the updates, and the destination stands still along the axis.
  Layout still = where.layout;
  still.axes[axis].clear();
  still = still.broadcast(shape);
  const Layout spread = Layout::dense(graph_.type(indices).shape).broadcast(shape);

  const auto store_in = [&](size_t group, InstructionId update, const Layout& to, const Layout& index_placement) {
    const TensorId fault = plan_.add_fault(
        fmt::format("node {:?}: an index is out of range for axis {} of {}", node.name, axis, node.types[0]));
    const Store::Index index{emit(group, indices, index_placement), where.layout.extent(axis),
                             where.layout.stride(axis), fault};
    groups_[group].builder.store(update, {where.tensor, to}, index);
    groups_[group].bindings += 2 + static_cast<int>(leaves_of(node, group).size());
    result.latest_group = static_cast<int>(group);
  };

  // The step that computes the updates stores them too, if all else is ready before it.
  const ValueInfo& source = info_of(updates);
  if (source.residence && source.latest_group >= first_open_group_ &&
      std::max(info_of(node.operands[0]).latest_group, info_of(indices).latest_group) < source.latest_group &&
      can_take(source.latest_group, node)) {
    const std::optional<Layout> to = still.at(source.residence->placement);
    const std::optional<Layout> index_placement = spread.at(source.residence->placement);
    if (to && index_placement) {
      store_in(source.latest_group, source.residence->instruction, *to, *index_placement);
      return;
    }
  }
  const size_t group = open_group(node.name, 1, element_count(shape));
  const std::array<size_t, 2> one_row{0, shape.size()};
  store_in(group, emit(group, updates, Layout::dense({1, element_count(shape)})), still.merged(one_row),
           spread.merged(one_row));
  finish_map(group, latest_group_of(node));
}

void Grouping::add_ordering(Ref value) {
  const Node& node = graph_[value];
  const TensorType& type = node.types[0];
  const auto* scan = node.as<op::Scan>();
  const int axis = scan ? scan->axis : type.rank() - 1;
  const auto in_rows = [&](const Access& access) {  // a sort's keys have one more axis, which stays
    Axes order = axis_range(0, static_cast<int>(access.layout.axes.size()));
    std::rotate(order.begin() + axis, order.begin() + axis + 1, order.begin() + type.rank());
    std::vector<size_t> ends{type.shape.size() - 1, type.shape.size()};
    if (!scan) ends.push_back(order.size());
    return Access{access.tensor, access.layout.transposed(order).merged(ends)};
  };

  const Access where = plan_.add_dense(type);
  Standalone ordering{.result = in_rows(where)};
  for (const Ref operand : node.operands) ordering.operands.push_back(in_rows(in_memory(operand)));
  const Shape space{ordering.result.layout.extent(0), ordering.operands[0].layout.extent(1)};
  Size spare = Standalone::scan_spare(space[1]);
  if (scan) {
    ordering.op = *scan;
  } else {
    ordering.op = *node.as<op::Sort>();
    spare = node.as<op::Sort>()->limit ? 2 * space[1] : space[1];
  }
  ordering.spare = plan_.add({.dtype = type.dtype, .elements = space[0] * spare});
  place_standalone(value, space, std::move(ordering), where);
}

void Grouping::add_standalone(Ref value, Standalone standalone) {
  const Node& node = graph_[value];
  const TensorType& type = node.types[0];
  for (const Ref operand : node.operands) {
    const Access access = in_memory(operand);
    const bool is_dense = access.layout == Layout::dense(graph_.type(operand).shape);
    standalone.operands.push_back(is_dense ? access : in_dense_copy(operand));
  }
  const Access where = standalone.result = plan_.add_dense(type);
  if (node.as<op::Suppress>())
    standalone.spare = plan_.add_dense({type.dtype, graph_.type(node.operands[1]).shape}).tensor;
  place_standalone(value, {type.shape[0] * type.shape[1], type.shape[2]}, std::move(standalone), where);
}

void Grouping::place_standalone(Ref value, const Shape& space, Standalone standalone, Access where) {
  const size_t group = open_group(graph_[value].name, space[0], space[1]);
  if (element_count(graph_.type(value).shape) != 0) groups_[group].builder.set_standalone(std::move(standalone));
  info_of(value).latest_group = static_cast<int>(group);
  define(value, std::move(where));
}

// Parts that steps compute go to tensors of their own first, so that those steps can share one kernel.
void Grouping::add_wide_concat(Ref value, const Access& where) {
  const Node& node = graph_[value];
  const std::array<size_t, 2> ends{static_cast<size_t>(node.as<op::Concat>()->axis), node.types[0].shape.size()};
  std::vector<Access> parts;
  for (const Ref part : node.operands) {
    if (element_count(graph_.type(part).shape) == 0) continue;
    const Access access = in_memory(part);
    parts.push_back({access.tensor, access.layout.merged(ends)});
  }
  const Layout whole = where.layout.merged(ends);
  const size_t most = std::max(max_bindings_ - 2, 1);  // beside the result and the symbols
  Size start = 0;
  for (std::span<const Access> rest = parts; !rest.empty();) {
    const std::span<const Access> run = rest.first(std::min(most, rest.size()));
    rest = rest.subspan(run.size());
    Shape widths;
    for (const Access& part : run) widths.push_back(part.layout.extent(1));
    const Shape space{whole.extent(0), sum_of(widths)};
    const Access result{where.tensor, Layout::strided(space, {whole.extent(1), 1}, start)};
    groups_[open_group(node.name, space[0], space[1])].builder.set_standalone(
        {op::Concat{1}, {run.begin(), run.end()}, result});
    start = start + space[1];
  }
  add_assembled(value, where);
}

}  // namespace pumice::plan

// The heart of fusion: decides which step computes each value, and which values ever reach memory.
#include "plan/grouping.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/check.hpp"

namespace pumice::plan {
namespace {

// These bound the size of a kernel, and with it compile time and the depth of recursion here.
constexpr int kMaxMembers = 200;
constexpr int kMaxLazyCost = 400;
constexpr int kMaxBindings = 32;

// A mask that costs more than this, as a random one does, is stored at once if several nodes read it.
constexpr int kMaxSharedMaskCost = 64;

// A group stores straight into this many results or concatenations. Further ones are copied.
constexpr size_t kMaxDirectStores = 4;

}  // namespace

// With no bindings to spare, nothing fuses.
Grouping::Grouping(Plan& plan, const Graph& graph, const Target& target)
    : plan_(plan),
      graph_(graph),
      max_bindings_(target.fast_paths.fusion ? std::min(target.max_bindings, kMaxBindings) : 0) {
  const std::vector<int> uses = graph.use_counts();
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    values_.emplace_back(graph.nodes[index].types.size(), ValueInfo{.outside_uses = uses[index]});
  }
}

void Grouping::start_segment(size_t segment) {
  segment_ = segment;
  first_open_group_ = static_cast<int>(groups_.size());
  last_row_group_.reset();
}

void Grouping::define(Ref value, Access where) { info_of(value).memory = std::move(where); }

void Grouping::add_elementwise_or_view(Ref value) {
  const Node& node = graph_[value];
  const int latest = info_of(value).latest_group = latest_group_of(node);
  if (node.as<op::Slice>()) {
    in_memory(value);
  } else if (latest < first_open_group_ || node.as<op::Gather>() || !try_join(latest, value)) {
    make_lazy(value);
  }
}

void Grouping::add_reduction(Ref value) {
  const Node& node = graph_[value];
  const auto& [op, reduced] = *node.as<op::Reduce>();
  const Ref operand = node.operands[0];
  const Shape& shape = graph_.type(operand).shape;

  Axes order = axis_range(0, static_cast<int>(shape.size()));
  std::ranges::stable_partition(order, [&axes = reduced](int axis) { return !std::ranges::binary_search(axes, axis); });
  const auto in_rows = [&, kept = shape.size() - reduced.size()](const Layout& layout) {
    return layout.transposed(order).merged(std::array{kept, shape.size()});
  };
  const Layout placement = in_rows(Layout::dense(shape));

  // It may share its operand's row group, as the next stage of a norm, or the latest, as a sibling over the same rows.
  const auto can_share = [&](size_t group) {
    const ValueInfo& source = info_of(operand);
    const bool is_at_hand =
        std::cmp_less(source.latest_group, group) ||
        (std::cmp_equal(source.latest_group, group) && source.residence && source.residence->placement == placement);
    return is_at_hand && groups_[group].reduced_placement == placement && can_take(group, node);
  };
  size_t group = 0;
  if (const int own = info_of(operand).latest_group; own >= first_open_group_ && can_share(own)) {
    group = own;
  } else if (last_row_group_ && can_share(*last_row_group_)) {
    group = *last_row_group_;
  } else {
    last_row_group_ = group = open_group(node.name, placement.extent(0), placement.extent(1));
    groups_.back().reduced_placement = placement;
  }
  const InstructionId total =
      groups_[group].builder.add({body::Reduce{op, emit(group, operand, placement)}, node.types[0].dtype});
  admit(group, value, total, in_rows(Layout::dense(node.types[0].shape).broadcast(shape)));
}

void Grouping::add_anchor(Ref value, Anchor anchor) {
  const Node& node = graph_[value];
  const Shape& shape = node.types[0].shape;
  const Shape space{element_count(std::span(shape).first(shape.size() - 1)), shape.back()};
  const size_t group = open_group(node.name, space[0], space[1], std::move(anchor));
  admit(group, value, groups_[group].builder.add({body::Anchored{}, node.types[0].dtype}), Layout::dense(space));
}

void Grouping::add_assembled(Ref value, Access where) {
  info_of(value).latest_group = latest_group_of(graph_[value]);
  define(value, std::move(where));
}

int Grouping::latest_group_of(const Node& node) {
  int latest = -1;
  for (const Ref operand : node.operands) latest = std::max(latest, info_of(operand).latest_group);
  return latest;
}

// The values in memory that computing `node` would load.
std::vector<Ref> Grouping::leaves_of(const Node& node, std::optional<size_t> outside_of) {
  std::vector<Ref> leaves;
  for (const Ref operand : node.operands) {
    const ValueInfo& source = info_of(operand);
    if (is_lazy(operand)) {
      leaves.insert(leaves.end(), source.leaves.begin(), source.leaves.end());
    } else if (!is_immediate(operand) && !(outside_of && std::cmp_equal(source.latest_group, *outside_of))) {
      leaves.push_back(operand);
    }
  }
  std::ranges::sort(leaves);
  leaves.erase(std::unique(leaves.begin(), leaves.end()), leaves.end());
  return leaves;
}

size_t Grouping::open_group(const std::string& name, const Size& rows, const Size& columns,
                            std::optional<Anchor> anchor) {
  groups_.push_back({.builder = StepBuilder(name, rows, columns, std::move(anchor)), .segment = segment_});
  return groups_.size() - 1;
}

bool Grouping::can_take(size_t group, const Node& node) {
  constexpr int kReserved = kMaxDirectStores + 3;  // and the new member, the symbols and scratch
  const FusionGroup& host = groups_[group];
  return host.members < kMaxMembers && host.bindings + std::ssize(leaves_of(node, group)) + kReserved <= max_bindings_;
}

void Grouping::admit(size_t group, Ref value, InstructionId instruction, Layout placement) {
  FusionGroup& host = groups_[group];
  const Node& node = graph_[value];
  host.members += 1;
  host.bindings += 1 + static_cast<int>(leaves_of(node, group).size());
  for (const Ref operand : node.operands) {
    ValueInfo& source = info_of(operand);
    if (std::cmp_equal(source.latest_group, group) && --source.outside_uses == 0) host.bindings -= 1;
  }
  host.emitted.emplace(value, std::pair(placement, instruction));
  info_of(value).latest_group = static_cast<int>(group);
  info_of(value).residence = {instruction, std::move(placement)};
}

bool Grouping::try_join(size_t group, Ref value) {
  const Node& node = graph_[value];
  if (!can_take(group, node)) return false;
  for (const Layout& placement : candidate_placements(group, node)) {
    const auto is_in_reach = [&](Ref operand) {
      const ValueInfo& source = info_of(operand);
      const std::optional<Layout> wanted = operand_placement(node, operand, placement);
      return wanted && (std::cmp_less(source.latest_group, group) ||
                        (source.residence && source.residence->placement == *wanted));
    };
    if (!std::ranges::all_of(node.operands, is_in_reach)) continue;
    if (const auto instruction = compute(group, value, placement)) {
      admit(group, value, *instruction, placement);
      return true;
    }
  }
  return false;
}

// Placements that reach each element of the node's result, and might agree with its operands in the group.
std::vector<Layout> Grouping::candidate_placements(size_t group, const Node& node) {
  const Shape& shape = node.types[0].shape;
  std::vector<Layout> candidates;
  for (const Ref operand : node.operands) {
    const ValueInfo& source = info_of(operand);
    if (!source.residence || std::cmp_not_equal(source.latest_group, group)) continue;
    if (const auto* transpose = node.as<op::Transpose>()) {
      const auto moved =
          Layout::dense(shape).transposed(inverse(transpose->permutation)).at(source.residence->placement);
      if (moved) candidates.push_back(*moved);
    } else if (node.as<op::Reshape>() || graph_.type(operand).shape == shape) {
      candidates.push_back(source.residence->placement);
    }
  }
  // A row's total may spread over the row again.
  const std::optional<Layout>& whole = groups_[group].reduced_placement;
  if (whole && element_count(whole->shape()) == element_count(shape)) candidates.push_back(*whole);
  return candidates;
}

void Grouping::make_lazy(Ref value) {
  const Node& node = graph_[value];
  const auto* elementwise = node.as<op::Elementwise>();
  ValueInfo& lazy = info_of(value);
  lazy.leaves = leaves_of(node);
  if (const auto* gather = node.as<op::Gather>(); gather && gather->bounds == op::Gather::Bounds::kChecked)
    lazy.leaves.push_back(value);  // stands for its fault signal
  lazy.cost = elementwise ? info(elementwise->op).cost : 1;
  for (const Ref operand : node.operands) lazy.cost += is_lazy(operand) ? info_of(operand).cost : 0;
  const bool is_shared_mask = elementwise && node.types[0].dtype == DType::kBool && lazy.outside_uses > 1;
  const int max_cost = is_shared_mask ? kMaxSharedMaskCost : kMaxLazyCost;
  if (lazy.cost > max_cost && elementwise) lazy.cost = cost_without_repeats(value);
  // A node has up to three operands, so the step for one past these limits still has enough bindings.
  if (lazy.cost > max_cost || 3 * std::ssize(lazy.leaves) > max_bindings_ - 3) in_memory(value);
}

// The sum of the operands' costs counts a node once for each path to it, and so doubles with each round of a hash. But
// elementwise nodes of one shape all have one placement, and each is emitted once.
int Grouping::cost_without_repeats(Ref value) {
  int cost = 0;
  std::set<Ref> seen;
  for (std::vector<Ref> stack{value}; !stack.empty();) {
    const Ref next = stack.back();
    stack.pop_back();
    if (!is_lazy(next) || !seen.insert(next).second) continue;
    const auto* elementwise = graph_[next].as<op::Elementwise>();
    if (elementwise && graph_.type(next).shape == graph_.type(value).shape) {
      cost += info(elementwise->op).cost;
      std::ranges::copy(graph_[next].operands, std::back_inserter(stack));
    } else {
      cost += info_of(next).cost;
    }
  }
  return cost;
}

bool Grouping::is_stored(Ref value) {
  while (!info_of(value).memory && is_view(graph_[value].primitive)) value = graph_[value].operands[0];
  return info_of(value).memory.has_value();
}

Access Grouping::in_memory(Ref value) {
  if (const std::optional<Access>& memory = info_of(value).memory) return *memory;
  const Node& node = graph_[value];
  if (!is_view(node.primitive)) return in_dense_copy(value);

  // Merging transposed axes leaves a layout that matrix kernels cannot read. If the group can write the merged
  // value in long runs, as attention can when its heads are put side by side, that costs nothing.
  const std::optional<Residence>& residence = info_of(value).residence;
  if (residence && residence->placement.stride(1) == 1 && node.as<op::Reshape>() &&
      graph_[node.operands[0]].as<op::Transpose>()) {
    return in_dense_copy(value);
  }
  Access source = in_memory(node.operands[0]);
  if (!source.layout.viewed(node.primitive)) source = in_dense_copy(node.operands[0]);
  const std::optional<Layout> layout = source.layout.viewed(node.primitive);
  if (!layout) internal_error("a view of a dense tensor has no layout");
  return info_of(value).memory.emplace(source.tensor, *layout);
}

std::optional<std::pair<Access, OperandLookup>> Grouping::as_lookup(Ref value) {
  if (!is_lazy(value)) return std::nullopt;
  const Node& node = graph_[value];
  if (is_view(node.primitive)) {
    auto found = as_lookup(node.operands[0]);
    if (!found) return std::nullopt;
    for (Layout* layout : {&found->first.layout, &found->second.indices.layout}) {
      const std::optional<Layout> viewed = layout->viewed(node.primitive);
      if (!viewed) return std::nullopt;
      *layout = *viewed;
    }
    return found;
  }
  const auto* gather = node.as<op::Gather>();
  if (!gather || gather->bounds != op::Gather::Bounds::kClamped || graph_.type(node.operands[1]).dtype != DType::kI32)
    return std::nullopt;
  Access data = in_memory(node.operands[0]);
  if (!data.layout.is_strided(gather->axis)) return std::nullopt;
  OperandLookup lookup{0, in_memory(node.operands[1]), data.layout.extent(gather->axis),
                       data.layout.stride(gather->axis)};

  // Each stands still along the other's axes.
  std::vector<AxisLayout>& axes = data.layout.axes;
  std::vector<AxisLayout>& index_axes = lookup.indices.layout.axes;
  axes.insert(axes.erase(axes.begin() + gather->axis), index_axes.size(), AxisLayout());
  index_axes.insert(index_axes.begin(), gather->axis, AxisLayout());
  for (Layout* layout : {&data.layout, &lookup.indices.layout}) *layout = layout->broadcast(node.types[0].shape);
  return std::pair(std::move(data), std::move(lookup));
}

Access Grouping::in_dense_copy(Ref value) {
  const TensorType& type = graph_.type(value);
  const Layout dense = Layout::dense(type.shape);
  const std::optional<Access>& memory = info_of(value).memory;
  if (memory && memory->layout == dense && plan_.tensors[memory->tensor].role == Tensor::Role::kTemporary)
    return *memory;

  Access copy = plan_.add_dense(type);
  if (const std::optional<Residence>& residence = info_of(value).residence) {
    if (element_count(type.shape) != 0) {
      groups_[info_of(value).latest_group].builder.store(residence->instruction, {copy.tensor, residence->placement});
    }
  } else {
    write(value, copy);
  }
  return info_of(value).memory.emplace(std::move(copy));
}

Access Grouping::in_ordered_copy(Ref value, const Axes& order) {
  const TensorType& type = graph_.type(value);
  const Access copy = plan_.add_dense({type.dtype, permuted(type.shape, order)});
  const Size count = element_count(type.shape);
  if (count != 0) {
    const size_t group = open_group(graph_[value].name, 1, count);
    const Layout placement = Layout::dense(type.shape).transposed(order).merged(std::array<size_t, 2>{0, order.size()});
    const InstructionId instruction = emit(group, value, placement);
    groups_[group].builder.store(instruction, {copy.tensor, Layout::dense({1, count})});
  }
  return info_of(value).memory.emplace(copy.tensor, copy.layout.transposed(inverse(order)));
}

void Grouping::write(Ref value, const Access& where) {
  const Size count = element_count(where.layout.shape());
  if (count == 0) return;
  const bool is_repeated = where.layout.shape() != graph_.type(value).shape;
  if (const std::optional<Residence>& residence = info_of(value).residence; residence && !is_repeated) {
    FusionGroup& host = groups_[info_of(value).latest_group];
    const std::optional<Layout> layout = where.layout.at(residence->placement);
    if (layout && host.builder.step().stores.size() < kMaxDirectStores) {
      host.builder.store(residence->instruction, {where.tensor, *layout});
      return;
    }
  }
  if (!is_repeated && try_storing_from_map(value, where, false)) return;
  const size_t group = open_group(graph_[value].name, 1, count);
  groups_[group].repeated_group = info_of(value).computed_by;
  const Layout placement = is_repeated ? Layout{}.broadcast({1, count}) : Layout::dense({1, count});
  const std::optional<InstructionId> computed = is_lazy(value) ? compute(group, value, placement) : std::nullopt;
  const InstructionId instruction = computed ? *computed : emit(group, value, placement);
  groups_[group].builder.store(instruction,
                               {where.tensor, where.layout.merged(std::array<size_t, 2>{0, where.layout.axes.size()})});
  if (computed) groups_[group].emitted.emplace(value, std::pair(placement, instruction));
  finish_map(group, info_of(value).latest_group);
}

void Grouping::write_result(Ref value, const Access& where) {
  if (!try_storing_from_map(value, where, true)) write(value, where);
}

// From now on the map reads nothing new, but it may be asked for the lazy values that it has computed on its way.
void Grouping::finish_map(size_t group, int latest_group) {
  FusionGroup& map = groups_[group];
  map.latest_group = latest_group;
  const Size& count = map.builder.step().columns;
  const Layout whole = Layout::dense({1, count});
  for (const auto& [value, known] : map.emitted) {
    if (is_lazy(value) && known.first == whole && element_count(graph_.type(value).shape) == count)
      info_of(value).latest_map = group;
  }
}

// Without this, values that share a long computation, as an LSTM's state and its output do, would each get a step for
// every node of it. What reads the value may join any group after the value's latest, so the map must not need those.
bool Grouping::try_storing_from_map(Ref value, const Access& where, bool is_result) {
  const ValueInfo& lazy = info_of(value);
  if (!lazy.latest_map || !is_lazy(value) || std::cmp_less(*lazy.latest_map, first_open_group_)) return false;
  FusionGroup& map = groups_[*lazy.latest_map];
  const Step& step = map.builder.step();
  const Tensor::Role role = plan_.tensors[where.tensor].role;
  if ((!is_result && map.latest_group > lazy.latest_group) || role == Tensor::Role::kState ||
      where.layout != Layout::dense(graph_.type(value).shape) || step.stores.size() >= kMaxDirectStores ||
      std::ssize(step.reads()) + std::ssize(step.writes()) + 3 > max_bindings_) {
    return false;
  }
  const Layout whole = Layout::dense({1, step.columns});
  map.builder.store(emit(*lazy.latest_map, value, whole), {where.tensor, whole});
  return true;
}

void Grouping::finish() && {
  std::vector<Step> steps;
  std::unordered_multimap<TensorId, size_t> writers;
  for (FusionGroup& group : groups_) {
    for (const TensorId tensor : group.builder.step().writes()) writers.emplace(tensor, steps.size());
    steps.push_back(std::move(group.builder).finish());
  }
  // Depth first from each group in turn, which keeps the model's order but for steps that were made on demand.
  enum class Mark : uint8_t { kNew, kWaiting, kPlaced };
  std::vector<Mark> marks(steps.size(), Mark::kNew);
  for (size_t root = 0; root < steps.size(); ++root) {
    for (std::vector<size_t> stack{root}; !stack.empty();) {
      const size_t top = stack.back();
      if (marks[top] == Mark::kNew) {
        marks[top] = Mark::kWaiting;
        std::vector<TensorId> needed = steps[top].reads();
        for (const Store& store : steps[top].stores) {
          if (store.index) needed.push_back(store.to.tensor);  // a scatter follows what fills its tensor
        }
        for (const TensorId tensor : needed) {
          for (auto [writer, end] = writers.equal_range(tensor); writer != end; ++writer) {
            if (writer->second == top) continue;
            ensure(marks[writer->second] != Mark::kWaiting, "fusion made a cycle");
            stack.push_back(writer->second);
          }
        }
        continue;
      }
      stack.pop_back();
      if (std::exchange(marks[top], Mark::kPlaced) == Mark::kWaiting && !steps[top].writes().empty()) {
        // Their writers are all placed now, and a long concatenation's need not be visited again for each reader.
        for (const TensorId tensor : steps[top].reads()) writers.erase(tensor);
        plan_.segments[groups_[top].segment].push_back(std::move(steps[top]));
      }
    }
  }
}

}  // namespace pumice::plan

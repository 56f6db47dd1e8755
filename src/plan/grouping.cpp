// The heart of fusion: decides which step computes each value, and which values ever reach memory.
#include "plan/grouping.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/check.hpp"

namespace pumice::plan {
namespace {

// These bound the size of a kernel, and with it compile time and the depth of recursion here.
constexpr int kMaxMembers = 200;
constexpr int kMaxLazyCost = 400;
constexpr int kMaxBindings = 32;

// A lazy value that costs no more than this, in additions, is cheaper to compute again than to store and load.
constexpr int kRecomputedCost = 8;

// A group stores straight into this many results or concatenations. Further ones are copied.
constexpr size_t kMaxDirectStores = 4;

bool is_single_constant(const Node& node) { return node.as<op::Constant>() && element_count(node.types[0].shape) == 1; }

// Widening and squaring join whatever made their operand, but a row step does better to read that operand itself.
bool opens_a_norm(const Graph& graph, const Node& node) {
  const auto* elementwise = node.as<op::Elementwise>();
  if (!elementwise) return false;
  if (elementwise->op == ScalarOp::kMul) return node.operands[0] == node.operands[1];
  return elementwise->op == ScalarOp::kCast && size_of(elementwise->dtype) > size_of(graph.type(node.operands[0]).dtype);
}

bool repeats_elements(const Layout& placement) {
  return std::ranges::any_of(placement.axes, [](const AxisLayout& axis) {
    return std::ranges::any_of(axis, [](const Digit& digit) { return digit.stride == 0; });
  });
}

}  // namespace

Grouping::Grouping(Plan& plan, const Graph& graph, const Target& target)
    : plan_(plan), graph_(graph), max_bindings_(std::min(target.max_bindings, kMaxBindings)) {
  const std::vector<int> uses = graph.use_counts();
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    states_.emplace_back(graph.nodes[index].types.size(), State{.outside_uses = uses[index]});
  }
}

void Grouping::start_segment(size_t segment) {
  segment_ = segment;
  first_open_group_ = static_cast<int>(groups_.size());
  last_row_group_.reset();
}

void Grouping::define(Ref value, Access where) { state(value).memory = std::move(where); }

void Grouping::add_elementwise_or_view(Ref value) {
  const Node& node = graph_[value];
  const int latest = state(value).latest_group = latest_group_of(node);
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

  // It may share the latest row group, as the next stage of a norm or as a sibling over the same rows.
  const auto can_share = [&](size_t group) {
    const State& source = state(operand);
    const bool is_at_hand =
        std::cmp_less(source.latest_group, group) ||
        (std::cmp_equal(source.latest_group, group) && source.residence && source.residence->placement == placement);
    return is_at_hand && groups_[group].reduced_placement == placement && has_room(group, node);
  };
  if (!last_row_group_ || !can_share(*last_row_group_)) {
    last_row_group_ = open_group(node.name, placement.extent(0), placement.extent(1));
    groups_.back().reduced_placement = placement;
  }
  const size_t group = *last_row_group_;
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
  state(value).latest_group = latest_group_of(graph_[value]);
  define(value, std::move(where));
}

int Grouping::latest_group_of(const Node& node) {
  int latest = -1;
  for (const Ref operand : node.operands) latest = std::max(latest, state(operand).latest_group);
  return latest;
}

// The values in memory that computing `node` would load.
std::vector<Ref> Grouping::leaves_of(const Node& node, std::optional<size_t> outside_of) {
  std::vector<Ref> leaves;
  for (const Ref operand : node.operands) {
    const State& source = state(operand);
    if (is_lazy(operand)) {
      leaves.insert(leaves.end(), source.leaves.begin(), source.leaves.end());
    } else if (!is_single_constant(graph_[operand]) &&
               !(outside_of && std::cmp_equal(source.latest_group, *outside_of))) {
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

bool Grouping::has_room(size_t group, const Node& node) {
  constexpr int kReserved = kMaxDirectStores + 3;  // and the new member, the symbols and scratch
  const Group& host = groups_[group];
  return host.members < kMaxMembers && host.bindings + std::ssize(leaves_of(node, group)) + kReserved <= max_bindings_;
}

void Grouping::admit(size_t group, Ref value, InstructionId instruction, Layout placement) {
  Group& host = groups_[group];
  const Node& node = graph_[value];
  host.members += 1;
  host.bindings += 1 + static_cast<int>(leaves_of(node, group).size());
  for (const Ref operand : node.operands) {
    State& source = state(operand);
    if (std::cmp_equal(source.latest_group, group) && --source.outside_uses == 0) host.bindings -= 1;
  }
  host.emitted.emplace(value, std::pair(placement, instruction));
  state(value).latest_group = static_cast<int>(group);
  state(value).residence = {instruction, std::move(placement)};
}

bool Grouping::try_join(size_t group, Ref value) {
  const Node& node = graph_[value];
  if (!has_room(group, node)) return false;
  for (const Layout& placement : candidate_placements(group, node)) {
    const auto is_in_reach = [&](Ref operand) {
      const State& source = state(operand);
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
    const State& source = state(operand);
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
  State& lazy = state(value);
  lazy.leaves = leaves_of(node);
  if (node.as<op::Gather>()) lazy.leaves.push_back(value);  // stands for its fault signal
  lazy.cost = elementwise ? info(elementwise->op).cost : 1;
  for (const Ref operand : node.operands) lazy.cost += is_lazy(operand) ? state(operand).cost : 0;
  // A node has up to three operands, so the step for one past these limits still has room.
  if (lazy.cost > kMaxLazyCost || 3 * std::ssize(lazy.leaves) > max_bindings_ - 3) in_memory(value);
}

bool Grouping::is_stored(Ref value) {
  while (!state(value).memory && is_view(graph_[value].primitive)) value = graph_[value].operands[0];
  return state(value).memory.has_value();
}

Access Grouping::in_memory(Ref value) {
  if (const std::optional<Access>& memory = state(value).memory) return *memory;
  const Node& node = graph_[value];
  if (!is_view(node.primitive)) return in_dense_copy(value);

  // Merging transposed axes leaves a layout that matrix kernels cannot read. If the group can write the merged
  // value in long runs, as attention can when its heads are put side by side, that costs nothing.
  const std::optional<Residence>& residence = state(value).residence;
  if (residence && residence->placement.stride(1) == 1 && node.as<op::Reshape>() &&
      graph_[node.operands[0]].as<op::Transpose>()) {
    return in_dense_copy(value);
  }
  Access source = in_memory(node.operands[0]);
  if (!source.layout.viewed(node.primitive)) source = in_dense_copy(node.operands[0]);
  const std::optional<Layout> layout = source.layout.viewed(node.primitive);
  if (!layout) internal_error("a view of a dense tensor has no layout");
  return state(value).memory.emplace(source.tensor, *layout);
}

Access Grouping::in_dense_copy(Ref value) {
  const TensorType& type = graph_.type(value);
  const Layout dense = Layout::dense(type.shape);
  const std::optional<Access>& memory = state(value).memory;
  if (memory && memory->layout == dense && plan_.tensors[memory->tensor].role == Tensor::Role::kTemporary)
    return *memory;

  Access copy{plan_.add({.dtype = type.dtype, .elements = element_count(type.shape)}), dense};
  if (const std::optional<Residence>& residence = state(value).residence) {
    if (element_count(type.shape) != 0) {
      groups_[state(value).latest_group].builder.store(residence->instruction, {copy.tensor, residence->placement});
    }
  } else {
    write(value, copy);
  }
  return state(value).memory.emplace(std::move(copy));
}

void Grouping::write(Ref value, const Access& where) {
  const Size count = element_count(where.layout.shape());
  if (count == 0) return;
  const bool is_repeated = where.layout.shape() != graph_.type(value).shape;
  if (const std::optional<Residence>& residence = state(value).residence; residence && !is_repeated) {
    Group& host = groups_[state(value).latest_group];
    const std::optional<Layout> layout = where.layout.at(residence->placement);
    if (layout && host.builder.step().stores.size() < kMaxDirectStores) {
      host.builder.store(residence->instruction, {where.tensor, *layout});
      return;
    }
  }
  const size_t group = open_group(graph_[value].name, 1, count);
  const Layout placement = is_repeated ? Layout{}.broadcast({1, count}) : Layout::dense({1, count});
  const std::optional<InstructionId> computed = is_lazy(value) ? compute(group, value, placement) : std::nullopt;
  const InstructionId instruction = computed ? *computed : emit(group, value, placement);
  groups_[group].builder.store(instruction,
                               {where.tensor, where.layout.merged(std::array<size_t, 2>{0, where.layout.axes.size()})});
}

void Grouping::finish() && {
  std::vector<Step> steps;
  std::unordered_multimap<TensorId, size_t> writers;
  for (Group& group : groups_) {
    for (const Store& store : group.builder.step().stores) writers.emplace(store.to.tensor, steps.size());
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
        for (const TensorId tensor : steps[top].reads()) {
          for (auto [writer, end] = writers.equal_range(tensor); writer != end; ++writer) {
            ensure(marks[writer->second] != Mark::kWaiting, "fusion made a cycle");
            stack.push_back(writer->second);
          }
        }
        continue;
      }
      stack.pop_back();
      if (std::exchange(marks[top], Mark::kPlaced) == Mark::kWaiting && !steps[top].stores.empty()) {
        plan_.segments[groups_[top].segment].push_back(std::move(steps[top]));
      }
    }
  }
}

// Emitting: the instructions that give a value inside a group.

InstructionId Grouping::emit(size_t group, Ref value, const Layout& placement) {
  Group& host = groups_[group];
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
  State& lazy = state(value);
  if (is_single_constant(graph_[value])) return true;
  if (!is_lazy(value)) return !lazy.memory && groups_[group].reduced_placement && opens_a_norm(graph_, graph_[value]);
  if (lazy.cost <= kRecomputedCost || is_view(graph_[value].primitive)) return true;
  if (repeats_elements(placement) || lazy.computed_by.value_or(group) != group) return false;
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
    lookup.fault = plan_.add({.role = Tensor::Role::kSignal, .dtype = DType::kI32, .elements = 1});
    plan_.faults.push_back({*lookup.fault, fmt::format("node {:?}: an index is out of range for axis {} of {}",
                                                       node.name, axis, graph_.type(node.operands[0]))});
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

// Fusion: turns a graph into a plan of steps. This file lowers each kind of node; grouping.cpp decides what fuses.
#include "plan/fusion.hpp"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "base/visit.hpp"
#include "graph/host_function.hpp"
#include "graph/iterations.hpp"
#include "plan/grouping.hpp"
#include "plan/in_place.hpp"
#include "plan/loops.hpp"

namespace pumice::plan {
namespace {

constexpr int64_t kFewChannels = 7;
// Beyond this many parts, a kernel for each costs more to build and to start than one more copy of them all does.
constexpr size_t kFewParts = 16;
// A longer body would gain little from the barrier or two that unrolling saves.
constexpr size_t kMaxUnrolledSteps = 48;

// The box of `shape` at `corner` inside a strided tensor.
Access box_in(const Access& whole, const Shape& corner, const Shape& shape) {
  Shape strides;
  Size offset = whole.layout.offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    strides.push_back(whole.layout.stride(axis));
    offset = offset + corner[axis] * strides[axis];
  }
  return {whole.tensor, Layout::strided(shape, strides, offset)};
}

bool lies_in_words(const Layout& bytes) {
  const auto moves_by_words = [](const AxisLayout& axis) {
    return std::ranges::all_of(axis, [](const Digit& digit) { return digit.stride.is_multiple_of(kBytesPerWord); });
  };
  return bytes.stride(bytes.axes.size() - 1) == 1 && bytes.offset.is_multiple_of(kBytesPerWord) &&
         std::all_of(bytes.axes.begin(), bytes.axes.end() - 1, moves_by_words);
}

// Kernels tell from a layout alone how long its aligned runs are, so a move by this stride must not break them.
bool keeps_runs(const Layout& layout, const Size& stride) {
  return std::ranges::all_of(layout.axes | std::views::join,
                             [&](const Digit& digit) { return digit.stride != 1 || exact_div(stride, digit.extent); });
}

// By the number of anchors on the longest path to a node. Where two branches meet, the join then goes to the longer
// one, and the shorter can run beside it.
std::vector<uint32_t> lowering_order(const Graph& graph) {
  std::vector<uint32_t> order;
  std::vector<int> depths;
  for (const Node& node : graph.nodes) {
    int depth = 0;
    for (const Ref operand : node.operands) depth = std::max(depth, depths[operand.node]);
    const bool is_anchor = node.as<op::MatMul>() || node.as<op::Convolution>() || node.as<op::Pool>() ||
                           node.as<op::Attention>() || node.as<op::AttentionMatMul>();
    order.push_back(static_cast<uint32_t>(depths.size()));
    depths.push_back(is_anchor ? depth + 1 : depth);
  }
  std::ranges::stable_sort(order, {}, [&](uint32_t index) { return depths[index]; });
  return order;
}

// Whether the result is the parameter with some elements replaced, and nothing else needs the parameter as it was.
bool scatters_into(const Graph& graph, std::span<const int> uses, size_t parameter, size_t result) {
  const Node& node = graph[graph.results[result]];
  return node.as<op::Scatter>() && node.operands[0].node == parameter && uses[parameter] == 1;
}

// The 16-bit value that an f32 is a view of, but for a cast.
std::optional<Ref> widened_from(const Graph& graph, Ref value) {
  while (is_view(graph[value].primitive)) value = graph[value].operands[0];
  const auto* elementwise = graph[value].as<op::Elementwise>();
  if (!elementwise || elementwise->op != ScalarOp::kCast || elementwise->dtype != DType::kF32) return std::nullopt;
  const Ref source = graph[value].operands[0];
  return is_half(graph.type(source).dtype) ? std::optional(source) : std::nullopt;
}

// Lowers one graph: a function's body or a region.
class Lowering {
 public:
  Lowering(Plan& plan, const Graph& graph, const Target& target, std::span<const State> states = {})
      : plan_(plan), graph_(graph), target_(target), grouping_(plan, graph, target) {
    for (const State& state : states) {
      if (state.update != State::Update::kInPlace && state.update != State::Update::kScatter) continue;
      in_place_.insert(state.tensor);
      if (state.cache) growing_.push_back(state);
    }
  }

  std::vector<Stage> run(std::span<const Access> parameters, std::span<const Access> results) && {
    start_segment();
    for (const uint32_t index : lowering_order(graph_)) {
      const Ref value{index, 0};
      match(
          graph_[value].primitive,  //
          [&](const op::Parameter& parameter) { grouping_.define(value, parameters[parameter.index]); },
          [&](const op::Constant& constant) { add_weight(value).literal = constant.value; },
          [&](const op::Dequantize& constant) { add_weight(value).quantized = constant.value; },
          [&](const op::Seed&) { lower_seed(value); },  //
          [&](const op::Scatter&) { lower_scatter(value, results); },
          [&](const op::Scan&) { grouping_.add_ordering(value); },
          [&](const op::Sort&) { grouping_.add_ordering(value); },
          [&](const op::Suppress& suppress) { grouping_.add_standalone(value, {suppress}); },
          [&](const op::Forest& forest) { grouping_.add_standalone(value, {forest}); },
          [&](const op::Recurrence& recurrence) { grouping_.add_standalone(value, {recurrence}); },
          [&](const op::Reduce&) { grouping_.add_reduction(value); },
          [&](const op::Concat& concat) { lower_concat(value, concat.axis); },
          [&](const op::Pad& pad) { lower_pad(value, pad); },
          [&](const op::MatMul& matmul) { lower_matmul(value, matmul); },
          [&](const op::Attention& attention) { grouping_.add_anchor(value, with_matrices(value, {attention})); },
          [&](const op::AttentionMatMul& matmul) { grouping_.add_anchor(value, with_matrices(value, {matmul})); },
          [&](const op::Convolution& conv) { grouping_.add_anchor(value, {conv, window_operands(value)}); },
          [&](const op::Pool& pool) { grouping_.add_anchor(value, {pool, window_operands(value)}); },
          [&](const op::If&) { lower_if(index); },  //
          [&](const op::While&) { lower_while(index); },
          [&](const op::Callback& callback) { lower_callback(index, callback); },
          [&](const auto&) { grouping_.add_elementwise_or_view(value); });
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const Ref result = graph_.results[i];
      const bool is_there = result.node < parameters.size() && parameters[result.node] == results[i];
      if (!is_there && !in_place_.contains(results[i].tensor)) grouping_.write_result(result, results[i]);
    }
    std::move(grouping_).finish();
    return std::move(stages_);
  }

 private:
  void start_segment() {
    grouping_.start_segment(plan_.segments.size());
    stages_.push_back({Stage::Run{plan_.segments.size()}});
    plan_.segments.emplace_back();
  }

  Tensor& add_weight(Ref value) {
    const Access weight = plan_.add_dense(graph_.type(value), Tensor::Role::kWeight);
    grouping_.define(value, weight);
    return plan_.tensors[weight.tensor];
  }

  void lower_seed(Ref value) {
    const TensorType& type = graph_.type(value);
    if (!plan_.seed) plan_.seed = plan_.add_dense(type, Tensor::Role::kInput).tensor;
    grouping_.define(value, {*plan_.seed, Layout::dense(type.shape)});
  }

  // The step that computes the data writes it into the result's tensor. A parameter may be that tensor already,
  // or a state that has just grown.
  void lower_scatter(Ref value, std::span<const Access> results) {
    const Ref data = graph_[value].operands[0];
    if (graph_[data].as<op::Parameter>()) {
      const Access where = grouping_.in_memory(data);
      if (std::ranges::count(results, where) > 0 && in_place_.insert(where.tensor).second) {
        grouping_.add_scatter(value, where);
        return;
      }
    }
    if (graph_[data].as<op::Concat>()) {
      const auto state = std::ranges::find(growing_, graph_[data].operands[0].node, &State::parameter);
      if (state != growing_.end() && state->update == State::Update::kScatter) {
        grouping_.add_scatter(value, grouping_.in_memory(data));
        return;
      }
    }
    const Access where = plan_.add_dense(graph_.type(value));
    grouping_.write(data, where);
    grouping_.add_scatter(value, where);
  }

  // Each part is written into its place, by the step that computes it if that can be. A state is there already.
  void lower_concat(Ref value, int axis) {
    const Ref first = graph_[value].operands[0];
    const auto state = std::ranges::find(growing_, first.node, &State::parameter);
    const bool appends = state != growing_.end();
    const Access whole = appends ? part_of(*state, graph_.type(value).shape) : plan_.add_dense(graph_.type(value));
    if (!appends && target_.compiles_kernels && target_.fast_paths.fusion && graph_[value].operands.size() > kFewParts)
      return grouping_.add_wide_concat(value, whole);
    Shape corner(whole.layout.axes.size());
    for (const Ref part : graph_[value].operands) {
      const Shape& shape = graph_.type(part).shape;
      if (!appends || part != first) grouping_.write(part, box_in(whole, corner, shape));
      corner[axis] = corner[axis] + shape[axis];
    }
    grouping_.add_assembled(value, whole);
  }

  // The borders are peeled off axis by axis, which leaves the operand's own box.
  void lower_pad(Ref value, const op::Pad& pad) {
    const Access whole = plan_.add_dense(graph_.type(value));
    const std::vector<Ref>& operands = graph_[value].operands;
    const Shape& inside = graph_.type(operands[0]).shape;
    Shape box = graph_.type(value).shape;
    Shape corner(box.size());
    for (size_t axis = 0; axis < box.size(); ++axis) {
      box[axis] = pad.before[axis];
      grouping_.write(operands[1], box_in(whole, corner, box));
      corner[axis] = pad.before[axis] + inside[axis];
      box[axis] = pad.after[axis];
      grouping_.write(operands[1], box_in(whole, corner, box));
      corner[axis] = pad.before[axis];
      box[axis] = inside[axis];
    }
    grouping_.write(operands[0], box_in(whole, corner, box));
    grouping_.add_assembled(value, whole);
  }

  // The CPU's anchors read f32 only, but for attention's keys and values. Inputs and state cannot change their types as
  // other tensors do.
  bool has_readable_type(const Tensor& tensor, bool is_key_or_value) const {
    const bool keeps_type = tensor.role == Tensor::Role::kInput || tensor.role == Tensor::Role::kState;
    return !target_.gathers_f32_panels || !keeps_type || !is_half(tensor.dtype) || is_key_or_value;
  }

  // Reads an operand through its views where kernels can, as Anchor says, and from a copy where not.
  Access readable(Ref operand, size_t batch_axes, bool is_key_or_value = false) {
    const Access access = grouping_.in_memory(operand);
    const Tensor& tensor = plan_.tensors[access.tensor];
    bool is_readable = has_readable_type(tensor, is_key_or_value);
    if (tensor.dtype == DType::kU8) is_readable = lies_in_words(access.layout);
    for (size_t axis = batch_axes; axis < access.layout.axes.size(); ++axis)
      is_readable &= access.layout.is_strided(axis);
    return is_readable ? access : grouping_.in_dense_copy(operand);
  }

  // As [batch, rows, columns]. Attention's keys and values may have fewer heads than its queries. Each is then read by
  // several of those.
  Layout as_matrices(Ref value, Ref operand, Layout layout) const {
    const size_t rank = layout.axes.size();
    const Size heads = rank > 2 ? graph_.type(value).shape[rank - 3] : 1;
    const Size own_heads = rank > 2 ? graph_.type(operand).shape[rank - 3] : 1;
    if (own_heads != heads) layout.axes[rank - 3].push_back({exact_div(heads, own_heads).value_or(1), 0});
    return layout.merged(std::array{rank - 2, rank - 1, rank});
  }

  // Adds the anchor's next operand as an OperandLookup, if it is one of those that kernels take.
  bool try_looking_up(Ref value, Anchor& anchor) {
    const size_t position = anchor.operands.size();
    const Ref operand = graph_[value].operands[position];
    const bool is_matmul = std::holds_alternative<op::MatMul>(anchor.op);
    const auto* attention = std::get_if<op::Attention>(&anchor.op);
    const bool is_key_or_value = attention && !attention->gives_statistics && (position == 1 || position == 2);
    const bool may_be_one = is_matmul ? position == 1 : is_key_or_value && anchor.operands[0].layout.extent(1) == 1;
    if (!may_be_one || !target_.looks_up_operands || !is_float(graph_.type(operand).dtype)) return false;
    auto found = grouping_.as_lookup(operand);
    if (!found || !has_readable_type(plan_.tensors[found->first.tensor], !is_matmul)) return false;
    auto& [data, lookup] = *found;
    data.layout = as_matrices(value, operand, data.layout);
    lookup.indices.layout = as_matrices(value, operand, lookup.indices.layout);
    lookup.operand = position;

    const Layout& layout = data.layout;
    const bool has_matrices = layout.is_uniform(0) && layout.is_strided(1) && lookup.indices.layout.is_uniform(1);
    const AxisLayout& keys = layout.axes[1];
    const bool has_pages = layout.stride(2) == 1 && (keys.size() < 2 || (keys.size() == 2 && keys[0].stride == 0));
    if (!(is_matmul ? has_matrices : has_pages) || !layout.is_strided(2) || !lookup.indices.layout.is_uniform(2) ||
        !keeps_runs(layout, lookup.stride)) {
      return false;
    }
    anchor.operands.push_back(std::move(data));
    anchor.lookups.push_back(std::move(lookup));
    return true;
  }

  Anchor with_matrices(Ref value, Anchor anchor) {
    for (const Ref operand : graph_[value].operands) {
      if (try_looking_up(value, anchor)) continue;
      const size_t position = anchor.operands.size();
      const bool is_key_or_value = std::holds_alternative<op::Attention>(anchor.op) && (position == 1 || position == 2);
      const auto [tensor, layout] = readable(operand, graph_.type(operand).shape.size() - 2, is_key_or_value);
      anchor.operands.push_back({tensor, as_matrices(value, operand, layout)});
    }
    return anchor;
  }

  // Where a widened operand's 16-bit source lies, in the operand's shape.
  std::optional<Access> before_widening(Ref operand) {
    const Node& node = graph_[operand];
    if (!is_view(node.primitive)) return grouping_.in_memory(node.operands[0]);
    const std::optional<Access> source = before_widening(node.operands[0]);
    const std::optional<Layout> layout = source ? source->layout.viewed(node.primitive) : std::nullopt;
    return layout ? std::optional(Access{source->tensor, *layout}) : std::nullopt;
  }

  // A model gets the f32 sums of 16-bit operands by widening both. Those are the sums that matrix hardware gives, so a
  // GPU reads the operands as they were.
  std::optional<Anchor> as_narrow_matmul(Ref value) {
    const std::vector<Ref>& operands = graph_[value].operands;
    const std::optional<Ref> left = widened_from(graph_, operands[0]);
    const std::optional<Ref> right = widened_from(graph_, operands[1]);
    if (target_.gathers_f32_panels || !left || !right || graph_.type(*left).dtype != graph_.type(*right).dtype)
      return std::nullopt;
    Anchor anchor{op::MatMul{}};
    for (const Ref operand : operands) {
      const std::optional<Access> narrow = before_widening(operand);
      if (!narrow) return std::nullopt;
      const Layout layout = as_matrices(value, operand, narrow->layout);
      if (!layout.is_strided(1) || !layout.is_strided(2)) return std::nullopt;
      anchor.operands.push_back({narrow->tensor, layout});
    }
    return anchor;
  }

  void lower_matmul(Ref value, const op::MatMul& matmul) {
    std::optional<Anchor> narrow = as_narrow_matmul(value);
    grouping_.add_anchor(value, narrow ? std::move(*narrow) : with_matrices(value, {matmul}));
  }

  // Windows read each element several times, and are fast only along contiguous channels. So an image that has yet
  // to be stored is stored that way, and one with more channels than a picture has is worth a copy.
  std::vector<Access> window_operands(Ref value) {
    const std::vector<Ref>& operands = graph_[value].operands;
    const Shape& shape = graph_.type(operands[0]).shape;
    if (!grouping_.is_stored(operands[0]) || (!is_at_most(shape.back(), kFewChannels) &&
                                              grouping_.in_memory(operands[0]).layout.stride(shape.size() - 1) != 1)) {
      grouping_.in_dense_copy(operands[0]);
    }
    std::vector<Access> accesses{readable(operands[0], 0)};
    if (operands.size() > 1) accesses.push_back(readable_filter(operands[1]));
    return accesses;
  }

  // Every tile of a GPU's convolution reads the filter, and frameworks keep its taps innermost. So one that cannot be
  // packed at load, as in training, is copied in each call to lie as if it had been.
  Access readable_filter(Ref filter) {
    const Shape& shape = graph_.type(filter).shape;
    const int outputs = static_cast<int>(shape.size()) - 1;
    if (target_.gathers_f32_panels || is_at_most(shape[outputs - 1], kFewChannels)) return readable(filter, 0);
    if (grouping_.is_stored(filter)) {
      const auto [tensor, layout] = grouping_.in_memory(filter);
      const bool has_runs = layout.stride(outputs - 1) == 1 || layout.stride(outputs) == 1;
      if (has_runs || plan_.tensors[tensor].role == Tensor::Role::kWeight) return readable(filter, 0);
    }
    Axes order = axis_range(0, outputs);
    order.insert(order.begin(), outputs);
    return grouping_.in_ordered_copy(filter, order);
  }

  std::vector<Access> in_memory(std::span<const Ref> values) {
    std::vector<Access> accesses;
    accesses.reserve(values.size());
    for (const Ref value : values) accesses.push_back(grouping_.in_memory(value));
    return accesses;
  }

  std::vector<Access> add_tensors(std::span<const TensorType> types) {
    std::vector<Access> accesses;
    accesses.reserve(types.size());
    for (const TensorType& type : types) accesses.push_back(plan_.add_dense(type));
    return accesses;
  }

  void end_control_flow(uint32_t index, Stage stage, std::span<const Access> results) {
    stages_.push_back(std::move(stage));
    start_segment();
    for (uint32_t i = 0; i < results.size(); ++i) grouping_.define({index, i}, results[i]);
  }

  void lower_callback(uint32_t index, const op::Callback& callback) {
    const Node& node = graph_.nodes[index];
    Stage::Callback stage{callback.function};
    for (const Ref operand : node.operands) {
      const Access signal = plan_.add_dense(graph_.type(operand), Tensor::Role::kSignal);
      grouping_.write(operand, signal);
      stage.operands.emplace_back(signal.tensor, graph_.type(operand));
    }
    std::vector<Access> results;
    for (const TensorType& type : node.types)
      stage.results.push_back(results.emplace_back(plan_.add_dense(type, Tensor::Role::kSignal)).tensor);
    end_control_flow(index, {std::move(stage)}, results);
    // Signals lie in the host's memory, which kernels should read only once.
    for (uint32_t i = 0; i < results.size(); ++i) grouping_.in_dense_copy({index, i});
  }

  void lower_if(uint32_t index) {
    const Node& node = graph_.nodes[index];
    const Access condition = plan_.add_dense(graph_.type(node.operands[0]), Tensor::Role::kSignal);
    grouping_.write(node.operands[0], condition);
    const std::vector<Access> arguments = in_memory(std::span(node.operands).subspan(1));
    const std::vector<Access> results = add_tensors(node.types);
    const auto lower = [&](const Graph& region) { return Lowering(plan_, region, target_).run(arguments, results); };
    end_control_flow(index, {Stage::Branch{condition.tensor, lower(node.regions[0]), lower(node.regions[1])}}, results);
  }

  Segment& last_segment_of(const Stage::Loop& loop) {
    return plan_.segments[std::get<Stage::Run>(loop.body.back().kind).segment];
  }

  // The body is lowered to write the next values beside the current ones, and `carry_over` brings them together.
  void lower_while(uint32_t index) {
    const Node& node = graph_.nodes[index];
    const Graph& region = node.regions[0];
    const std::vector<Access> current = add_tensors(node.types);
    std::vector<Access> next = current;
    std::vector<Carried> carried;
    const std::vector<int> uses = region.use_counts();
    const std::optional<Size> count = uses[0] == 0 ? count_iterations(graph_, node) : std::nullopt;
    for (uint32_t i = 0; i < current.size(); ++i) {
      if (i > 0 || !count) grouping_.write(node.operands[i], current[i]);
      const bool stays = i > 0 ? region.results[i] == Ref{i, 0} : count.has_value();
      if (!stays && !scatters_into(region, uses, i, i)) next[i] = plan_.add_dense(node.types[i]);
      carried.push_back({current[i].tensor, next[i].tensor});
    }
    std::vector<Access> arguments = current;
    std::ranges::copy(in_memory(std::span(node.operands).subspan(current.size())), std::back_inserter(arguments));

    if (count) return lower_counted_loop(index, *count, arguments, next, carried);

    // To wait for a GPU takes longer than most turns do. A body that needs nothing from the host is queued ahead
    // instead.
    const bool is_predicated =
        !target_.is_serial && !target_.is_checked && std::ranges::all_of(region.nodes, [](const Node& inner) {
          return inner.regions.empty() && !calls_host(inner);
        });
    Access signal = current[0];
    if (is_predicated) grouping_.write(node.operands[0], signal = plan_.add_dense(node.types[0]));
    plan_.tensors[signal.tensor].role = Tensor::Role::kSignal;
    Target inside = target_;
    if (is_predicated) inside.max_bindings -= 1;

    Stage::Loop loop{signal.tensor, Lowering(plan_, region, inside).run(arguments, next)};
    Segment& last = last_segment_of(loop);
    carry_over(plan_, last, node.name, carried, target_.fast_paths.fusion);
    if (is_predicated) predicate_body(last, current[0].tensor, signal.tensor);
    end_control_flow(index, {std::move(loop)}, current);
  }

  // The host counts the iterations, and nothing computes the condition, which is false once the loop has ended.
  void lower_counted_loop(uint32_t index, const Size& count, std::span<const Access> arguments,
                          std::span<const Access> next, std::span<const Carried> carried) {
    const Node& node = graph_.nodes[index];
    const bool has_barriers = !target_.is_serial && target_.fast_paths.fusion;
    Lowering body(plan_, node.regions[0], target_);
    body.in_place_.insert(carried[0].current);
    if (has_barriers) body.grouping_.recompute_small_values();
    Stage::Loop loop{.body = std::move(body).run(arguments, next), .count = count};

    Segment& last = last_segment_of(loop);
    if (has_barriers && loop.body.size() == 1 && last.size() <= kMaxUnrolledSteps && !is_at_most(count, 1)) {
      Segment odd = unroll_twice(plan_, last, node.name, carried);
      loop.count = floor_div(count, 2);
      if (const Size rest = count - *loop.count * 2; rest != 0) {
        const Stage run_odd{Stage::Run{plan_.segments.size()}};
        plan_.segments.push_back(std::move(odd));
        stages_.push_back({std::exchange(loop, {.body = {run_odd}, .count = rest})});
      }
    } else {
      carry_over(plan_, last, node.name, carried, target_.fast_paths.fusion);
    }

    Tensor& condition = plan_.tensors[carried[0].current];
    condition.role = Tensor::Role::kWeight;
    condition.literal = Literal::of_integers(DType::kBool, {}, std::array<int64_t, 1>{0});
    end_control_flow(index, {std::move(loop)}, arguments.first(carried.size()));
  }

  Plan& plan_;
  const Graph& graph_;
  const Target& target_;
  Grouping grouping_;
  std::set<TensorId> in_place_;  // tensors whose results need no writing
  std::vector<State> growing_;
  std::vector<Stage> stages_;
};

}  // namespace

Plan fuse(const Function& function, const Target& target, std::span<const Feedback> feedback) {
  const Graph& graph = function.body;
  Plan plan;
  plan.add({.role = Tensor::Role::kInput, .dtype = DType::kI64, .elements = function.symbol_count});
  add_states(plan, graph, feedback);

  std::vector<Access> parameters;
  for (size_t index = 0; index < graph.parameter_count; ++index) {
    const TensorType& type = graph.parameter_type(index);
    const auto state = std::ranges::find(plan.states, index, &State::parameter);
    if (state == plan.states.end()) {
      parameters.push_back(plan.add_dense(type, Tensor::Role::kInput));
      plan.inputs.push_back({parameters.back().tensor, type});
    } else {  // what reads an empty state must not seem to wait for the steps that fill it
      parameters.push_back(element_count(type.shape) == 0 ? plan.add_dense(type) : part_of(*state, type.shape));
    }
  }

  // A state that is overwritten may be read up to the end, so its new value is copied in after that.
  const std::vector<int> uses = graph.use_counts();
  std::vector<Access> results;
  Segment copies;
  for (size_t index = 0; index < graph.results.size(); ++index) {
    const TensorType& type = graph.type(graph.results[index]);
    const auto link = std::ranges::find(feedback, index, &Feedback::result);
    if (link == feedback.end()) {
      results.push_back(plan.add_dense(type, Tensor::Role::kOutput));
      plan.outputs.push_back({results.back().tensor, type});
    } else if (const State& state = plan.states[link - feedback.begin()]; state.update == State::Update::kOverwrite) {
      if (scatters_into(graph, uses, state.parameter, index)) {
        results.push_back(parameters[state.parameter]);
        continue;
      }
      const TensorId next = results.emplace_back(plan.add_dense(type)).tensor;
      copies.push_back(copy_step(plan, graph[graph.results[index]].name, next, state.tensor));
    } else {
      results.push_back(part_of(state, type.shape));
    }
  }

  plan.stages = Lowering(plan, graph, target, plan.states).run(parameters, results);
  Segment& last = plan.segments[std::get<Stage::Run>(plan.stages.back().kind).segment];
  last.insert(last.end(), copies.begin(), copies.end());
  return plan;
}

}  // namespace pumice::plan

// Keeps tensors channels-last from one convolution to the next.
//
// Front ends wrap each convolution of a channels-first model in two transposes. This pass sinks every transpose
// through the nodes that do not care about the order of axes, until it meets its inverse and both vanish. That includes
// the reshapes around a group norm.
#include <algorithm>
#include <set>

#include "passes/common_axes.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// What convolutions and pools give, and what is computed from that in the same order of axes. Other transposes are
// the model's own, and are left where they are.
using ChannelsLastValues = std::set<Ref>;

// The permutation of the first full-sized operand that is a transpose of such a value.
std::optional<Axes> permutation_to_sink(Value value, size_t data_operands, const ChannelsLastValues& channels_last) {
  for (size_t i = 0; i < data_operands; ++i) {
    const Value operand = value.operand(i);
    const auto* transpose = operand.as<op::Transpose>();
    if (!transpose || !channels_last.contains(operand.operand(0).ref())) continue;
    if (!value.as<op::Elementwise>() || operand.shape() == value.shape()) return transpose->permutation;
  }
  return std::nullopt;
}

// The primitive that does the same on operands whose axes are not yet permuted.
std::optional<Primitive> before_transposing(const Node& node, const Axes& permutation) {
  const Axes undo = inverse(permutation);
  if (node.as<op::Elementwise>()) return node.primitive;
  if (const auto* concat = node.as<op::Concat>()) return op::Concat{permutation[concat->axis]};
  if (const auto* pad = node.as<op::Pad>()) return op::Pad{permuted(pad->before, undo), permuted(pad->after, undo)};
  if (const auto* slice = node.as<op::Slice>()) return op::Slice{permuted(slice->ranges, undo)};
  if (const auto* broadcast = node.as<op::Broadcast>()) return op::Broadcast{permuted(broadcast->shape, undo)};
  if (const auto* gather = node.as<op::Gather>(); gather && node.types[0].shape.size() >= permutation.size()) {
    return op::Gather{permutation[gather->axis], gather->bounds};
  }
  if (const auto* reduce = node.as<op::Reduce>()) {
    Axes axes = permuted(permutation, reduce->axes);
    std::ranges::sort(axes);
    return op::Reduce{reduce->op, axes};
  }
  return std::nullopt;
}

// The same transpose for the node's result. A gather may have made several axes of one.
Axes after_sinking(const Node& node, const Axes& permutation) {
  const auto* gather = node.as<op::Gather>();
  if (!gather) return permutation;
  const int gathered = permutation[gather->axis];
  const auto added = static_cast<int>(node.types[0].shape.size() - permutation.size());
  Axes axes;
  for (const int axis : permutation) {
    axes.push_back(axis > gathered ? axis + added : axis);
    for (int i = 1; axis == gathered && i <= added; ++i) axes.push_back(axis + i);
  }
  return axes;
}

// A reshape of a transposed channels-last value, as the same with no axis split after the transpose.
struct Unmerged {
  Value source;
  Axes permutation;
  std::vector<Axes> merged;        // for each axis of the reshape, those of the transpose that make it up
  bool merges_neighbours = false;  // only axes that lie together in the source
};

std::optional<Unmerged> unmerge(Value value, ChannelsLastValues& channels_last) {
  const auto* transpose = value.as<op::Reshape>() ? value.operand(0).as<op::Transpose>() : nullptr;
  if (!transpose || !channels_last.contains(value.operand(0).operand(0).ref())) return std::nullopt;
  const std::optional<CommonAxes> common = common_axes(value.operand(0).shape(), value.shape());
  if (!common) return std::nullopt;
  const Axes order = common->order_before(transpose->permutation);
  const Value source = reshape(value.operand(0).operand(0), permuted(common->shape, order));
  channels_last.insert(source.ref());
  return Unmerged{source, inverse(order), common->of_second, common->lie_together(transpose->permutation)};
}

// A reshape goes before the transpose if what it merges lies together there.
Value sink_through_reshape(Value value, ChannelsLastValues& channels_last) {
  const std::optional<Unmerged> unmerged = unmerge(value, channels_last);
  if (!unmerged) return value;
  if (!unmerged->merges_neighbours) {
    // It only shuffles pixels, as a transposed convolution does, if the channels stay last.
    if (unmerged->permutation.back() == unmerged->source.rank() - 1) channels_last.insert(value.ref());
    return value;
  }
  Axes order = axis_range(0, value.rank());
  std::ranges::stable_sort(order, {}, [&](int axis) {
    const Axes& parts = unmerged->merged[axis];
    return parts.empty() ? -1 : unmerged->permutation[parts.front()];
  });
  const Value sunk = reshape(unmerged->source, permuted(value.shape(), order));
  channels_last.insert(sunk.ref());
  return transpose(sunk, inverse(order));
}

// The same elementwise work or reduction, before its operand's axes are merged.
std::optional<Value> before_merging(Value value, ChannelsLastValues& channels_last) {
  const auto* reduction = value.as<op::Reduce>();
  if (!reduction && !value.as<op::Elementwise>()) return std::nullopt;
  std::vector<Value> operands;
  std::optional<Unmerged> unmerged;
  for (size_t i = 0; i < value.node().operands.size(); ++i) {
    const Value operand = operands.emplace_back(value.operand(i));
    if (!unmerged && (reduction || operand.shape() == value.shape())) unmerged = unmerge(operand, channels_last);
  }
  if (!unmerged) return std::nullopt;
  const Value whole = transpose(unmerged->source, unmerged->permutation);
  if (reduction) {
    Axes axes;
    for (const Axes& parts : permuted(unmerged->merged, reduction->axes))
      axes.insert(axes.end(), parts.begin(), parts.end());
    return axes.empty() ? std::nullopt : std::optional(reduce(reduction->op, whole, axes));
  }
  for (Value& operand : operands) {
    if (operand.rank() == 0) continue;
    Shape shape = whole.shape();
    for (int axis = 0; axis < operand.rank(); ++axis) {
      for (const int part : unmerged->merged[axis]) shape[part] = operand.size(axis) == 1 ? 1 : shape[part];
    }
    operand = sink_through_reshape(reshape(operand, shape), channels_last);
  }
  return value.builder().add(value.node().primitive, operands);
}

Value sink_transposes(Value value, ChannelsLastValues& channels_last) {
  if (value.as<op::Reshape>() && value.operand(0).as<op::Reshape>())
    return sink_transposes(reshape(value.operand(0), value.shape()), channels_last);
  if (value.as<op::Reshape>() && value.operand(0).as<op::Transpose>())
    return sink_through_reshape(value, channels_last);
  if (const std::optional<Value> early = before_merging(value, channels_last))
    return sink_through_reshape(reshape(sink_transposes(*early, channels_last), value.shape()), channels_last);
  const Node& node = value.node();
  const bool keeps_order = !value.as<op::Transpose>() && !value.as<op::MatMul>() && !value.as<op::Attention>() &&
                           !value.as<op::AttentionMatMul>();
  if (value.as<op::Convolution>() || value.as<op::Pool>() ||
      (keeps_order &&
       std::ranges::any_of(node.operands, [&](Ref operand) { return channels_last.contains(operand); }))) {
    channels_last.insert(value.ref());
  }
  if (const auto* outer = value.as<op::Transpose>(); outer && value.operand(0).as<op::Transpose>()) {
    return transpose(value.operand(0), outer->permutation);
  }
  const size_t data_operands = value.as<op::Gather>() ? 1 : node.operands.size();
  const std::optional<Axes> permutation = permutation_to_sink(value, data_operands, channels_last);
  const std::optional<Primitive> primitive = permutation ? before_transposing(node, *permutation) : std::nullopt;
  if (!permutation || !primitive) return value;

  std::vector<Value> operands;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Value operand = value.operand(i);
    operands.push_back(i < data_operands && operand.rank() > 0 ? transpose(operand, inverse(*permutation)) : operand);
  }
  const Value sunk = value.builder().add(*primitive, operands);
  channels_last.insert(sunk.ref());
  return transpose(sunk, after_sinking(node, *permutation));
}

}  // namespace

Graph make_channels_last(Graph graph, const Context& context) {
  ChannelsLastValues channels_last;
  return Rewriter(std::move(graph), context, make_channels_last).run([&](Value value) {
    return sink_transposes(value, channels_last);
  });
}

}  // namespace pumice::passes

// Operators that read or mark elements by their index.
#include "graph/composites/indexing.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "formats/onnx/definitions.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/windows.hpp"

namespace pumice::onnx {
namespace {

Value gather_nd(const Call& call) {
  return gather_slices(call[0], call[1],
                       static_cast<int>(std::clamp<int64_t>(call.integer("batch_dims", 0), -1, kMaxRank)));
}

Value trilu(const Call& call) {
  const Value x = call[0];
  const Value k = call.has(1) ? cast(clamp(call.scalar(1), -kMaxElements, kMaxElements), DType::kI32)
                              : call.builder().scalar(DType::kI32, 0);
  const Value offsets = diagonal_offsets(x);
  return select(call.flag("upper", true) ? offsets >= k : offsets <= k, x, 0);
}

Value eye_like(const Call& call) {
  const Value x = call.ranked(0, 2);
  return cast(equal(diagonal_offsets(x), static_cast<double>(call.integer("k", 0))), call.dtype("dtype", x.dtype()));
}

Value one_hot(const Call& call) {
  Builder& builder = call.builder();
  const Size depth = builder.require_sizes(cast(call.scalar(1), DType::kI64))[0];
  const int axis = checked_axes({call.integer("axis", -1)}, call[0].rank() + 1)[0];
  Value index = unsqueeze(cast(call[0], DType::kI64), {axis});
  if (call.opset() >= 11) index = select(index < 0, index + builder.size_scalar(DType::kI64, depth), index);
  const Value classes = along_axis(cast(builder.iota(depth), DType::kI64), axis, index.rank());
  const Value values = reshape(call[2], {2});
  return select(equal(index, classes), take(values, 0, 1), take(values, 0, 0));
}

Value reverse_sequence(const Call& call) {
  const Value x = call[0];
  const int time_axis = call.axis(x, 0, "time_axis");
  const int batch_axis = call.axis(x, 1, "batch_axis");
  require<ModelError>(time_axis + batch_axis == 1, "the time and batch axes must be 0 and 1, in either order");
  const Value lengths = along_axis(cast(call.ranked(1, 1), DType::kI32), batch_axis, x.rank());
  const Value time = positions(x, time_axis);
  return gather_elements(x, broadcast_to(select(time < lengths, lengths - 1 - time, time), x.shape()), time_axis);
}

template <ScalarOp kOp>
Value cumulative(const Call& call) {
  const int axis = call[0].axis(call.constant_integer(1));
  const auto directed = [&](Value x) { return call.flag("reverse") ? reverse(x, axis) : x; };
  return directed(accumulate(kOp, directed(call[0]), axis, call.flag("exclusive")));
}

Value log_add_exp(Value a, Value b) {
  return maximum(a, b) + log1p(exp(select(equal(a, b), 0, -abs(a - b))));  // equal infinities have no difference
}

// No one shift keeps the sums of all prefixes in range, so this is Hillis and Steele's scan: each iteration doubles the
// number of elements that a result has taken in.
Value log_cumulative_sum_exp(const Call& call) {
  const Value x = widen(call[0]);
  const int axis = call.axis(x, 0);
  if (element_count(x.shape()) == 0) return call[0];
  const auto iteration = [&](const Values& now, const Values& /*fixed*/) -> Values {
    Builder& builder = now[1].builder();
    const Value earlier = builder.iota(x.size(axis)) - now[1];
    const Value sums = log_add_exp(now[2], gather(now[2], earlier, axis, op::Gather::Bounds::kClamped));
    return {now[1] < index_scalar(builder, x.size(axis)) - now[1], now[1] * 2,
            select(along_axis(earlier >= 0, axis, x.rank()), sums, now[2])};
  };
  const Values start{call.builder().scalar(DType::kBool, 1), index_scalar(call.builder(), 1), x};
  return cast(repeat_while(start, {}, iteration)[2], call[0].dtype());
}

// PyTorch's unfold: the windows replace the axis, and their elements are a new last one.
Value unfold(const Call& call) {
  const Value x = call[0];
  const int axis = call.axis(x, -1, "dim");
  const WindowAxis window{.size = call.integer("size"), .stride = call.integer("step", 1)};
  require<ModelError>(window.size > 0 && window.stride > 0 && call.builder().assume_at_most(window.size, x.size(axis)),
                      "axis {} of {} has no windows of size {} and step {}", axis, x.type(), window.size,
                      window.stride);
  const Value taps = window_taps(call.builder(), window, x.size(axis));
  return move_axis(gather(x, taps, axis, op::Gather::Bounds::kClamped), axis + 1, -1);
}

Items top_k(const Call& call) {
  const Size count = call.opset() < 10 ? call.integer("k") : call.size(1);
  const Ranked ranked = pumice::top_k(call[0], call.axis(call[0], -1), count, call.flag("largest", true));
  return {ranked.values, cast(ranked.positions, DType::kI64)};
}

// The standard operator, unsorted and without its second output, which is two items (see `split_off_trims`).
Items contrib_unique(const Call& call) {
  const NodeDef node{.domain = call.node().domain, .attributes = {{"sorted", int64_t{0}}}};
  Items results = find_operator("Unique")->lower(Call(call.scope(), node).with_inputs({call.ranked(0, 1)}));
  results.erase(results.begin() + 2, results.begin() + 4);
  return results;
}

constexpr Operator kOperators[] = {
    {"CumProd", 2, cumulative<ScalarOp::kMul>},
    {"CumSum", 2, cumulative<ScalarOp::kAdd>},
    {"EyeLike", 1, eye_like},
    {"Gather", 2, [](const Call& call) { return gather(call[0], call[1], call.axis(call[0], 0)); }},
    {"GatherElements", 2, [](const Call& call) { return gather_elements(call[0], call[1], call.axis(call[0], 0)); }},
    {"GatherND", 2, gather_nd},
    {"LogCumSumExp", 1, log_cumulative_sum_exp},
    {"OneHot", 3, one_hot},
    {"ReverseSequence", 2, reverse_sequence},
    {"TopK", 2, top_k},
    {"Trilu", 2, trilu},
    {"com.microsoft.GatherND", 2, gather_nd},
    {"com.microsoft.Trilu", 2, trilu},
    {"com.microsoft.UnfoldTensor", 1, unfold},
    {"com.microsoft.Unique", 1, contrib_unique},
};

}  // namespace

OperatorSection indexing_operators() { return {"Indexing", kOperators}; }

}  // namespace pumice::onnx

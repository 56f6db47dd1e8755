// Operators that read or mark elements by their index.
#include "graph/composites/indexing.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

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

Items top_k(const Call& call) {
  const Size count = call.opset() < 10 ? call.integer("k") : call.size(1);
  const Ranked ranked = pumice::top_k(call[0], call.axis(call[0], -1), count, call.flag("largest", true));
  return {ranked.values, cast(ranked.positions, DType::kI64)};
}

constexpr Operator kOperators[] = {
    {"CumProd", 2, cumulative<ScalarOp::kMul>},
    {"CumSum", 2, cumulative<ScalarOp::kAdd>},
    {"EyeLike", 1, eye_like},
    {"Gather", 2, [](const Call& call) { return gather(call[0], call[1], call.axis(call[0], 0)); }},
    {"GatherElements", 2, [](const Call& call) { return gather_elements(call[0], call[1], call.axis(call[0], 0)); }},
    {"GatherND", 2, gather_nd},
    {"OneHot", 3, one_hot},
    {"ReverseSequence", 2, reverse_sequence},
    {"TopK", 2, top_k},
    {"Trilu", 2, trilu},
};

}  // namespace

OperatorSection indexing_operators() { return {"Indexing", kOperators}; }

}  // namespace pumice::onnx

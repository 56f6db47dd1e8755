// Shape folding: arithmetic on small integer tensors is done on size expressions, and never reaches the device.
#include "graph/fold_sizes.hpp"

#include <algorithm>

#include "base/visit.hpp"
#include "pumice/errors.hpp"

namespace pumice {
namespace {

// Enough for the pads of the highest rank, with room to spare. Anything larger is data.
constexpr int64_t kMaxFoldedElements = 4 * int64_t{kMaxRank};

using Index = std::vector<int64_t>;
using MaybeSize = std::optional<Size>;

bool can_hold_sizes(const TensorType& type) {
  return (type.dtype == DType::kI64 || type.dtype == DType::kI32 || type.dtype == DType::kBool) &&
         is_static(type.shape) && element_count(type.shape).constant() <= kMaxFoldedElements;
}

struct SizeTensor {
  Index shape;
  std::vector<Size> values;

  // Broadcasts, so a scalar takes any index.
  const Size& operator[](const Index& index) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      offset = offset * shape[axis] + (shape[axis] == 1 ? 0 : index[axis]);
    return values[offset];
  }
};

Index unravel(int64_t offset, const Index& shape) {
  Index index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; offset /= shape[axis]) index[axis] = offset % shape[axis];
  return index;
}

MaybeSize decide(bool provably_true, bool provably_false) {
  return provably_true || provably_false ? MaybeSize(provably_true ? 1 : 0) : std::nullopt;
}

MaybeSize equals(const Size& a, const Size& b) { return decide(a == b, is_at_most(a + 1, b) || is_at_most(b + 1, a)); }

// Bools are always decided, so they are the constants 0 and 1.
MaybeSize apply(ScalarOp op, DType result, const std::vector<Size>& x) {
  const bool logical = result == DType::kBool;
  // Truncating division is floor division where nothing is negative.
  const auto is_natural_division = [&] { return is_at_most(0, x[0]) && is_at_most(0, x[1]); };
  switch (op) {
    case ScalarOp::kCast:
      if (!logical) return x[0];
      return decide(equals(x[0], 0) == MaybeSize(0), x[0] == 0);
    case ScalarOp::kNeg:
      return -x[0];
    case ScalarOp::kAbs:
      return max(x[0], -x[0]);
    case ScalarOp::kAdd:
      return x[0] + x[1];
    case ScalarOp::kSub:
      return x[0] - x[1];
    case ScalarOp::kMul:
      return x[0] * x[1];
    case ScalarOp::kDiv:
      return is_natural_division() ? MaybeSize(floor_div(x[0], x[1])) : exact_div(x[0], x[1]);
    case ScalarOp::kRem:
      return is_natural_division() && is_at_most(1, x[1]) ? MaybeSize(x[0] - floor_div(x[0], x[1]) * x[1])
                                                          : std::nullopt;
    case ScalarOp::kMin:
      return min(x[0], x[1]);
    case ScalarOp::kMax:
      return max(x[0], x[1]);
    case ScalarOp::kNot:
      return logical ? MaybeSize(1 - x[0]) : std::nullopt;
    case ScalarOp::kAnd:
      return logical ? MaybeSize(min(x[0], x[1])) : std::nullopt;
    case ScalarOp::kOr:
      return logical ? MaybeSize(max(x[0], x[1])) : std::nullopt;
    case ScalarOp::kXor:
      return logical ? MaybeSize(x[0] == x[1] ? 0 : 1) : std::nullopt;
    case ScalarOp::kEqual:
      return equals(x[0], x[1]);
    case ScalarOp::kLess:
      return decide(is_at_most(x[0] + 1, x[1]), is_at_most(x[1], x[0]));
    case ScalarOp::kLessEqual:
      return decide(is_at_most(x[0], x[1]), is_at_most(x[1] + 1, x[0]));
    case ScalarOp::kSelect:
      return x[0] == 0 ? x[2] : x[1];
    default:
      return std::nullopt;
  }
}

MaybeSize gather_element(const op::Gather& gather, const SizeTensor& data, const SizeTensor& indices, Index index) {
  const auto first = index.begin() + gather.axis;
  const auto last = first + std::ssize(indices.shape);
  const Size& position = indices[Index(first, last)];
  const int64_t extent = data.shape[gather.axis];
  if (!position.is_constant()) return std::nullopt;
  int64_t along = position.constant();
  if (gather.bounds == op::Gather::Bounds::kClamped) along = std::clamp<int64_t>(along, 0, extent - 1);
  if (along < -extent || along >= extent) return std::nullopt;  // left for the run to report
  index.insert(index.erase(first, last), along < 0 ? along + extent : along);
  return data[index];
}

MaybeSize reduce_element(const op::Reduce& reduce, DType dtype, const SizeTensor& x, const Index& index) {
  MaybeSize total;
  for (int64_t offset = 0; offset < std::ssize(x.values); ++offset) {
    Index target = unravel(offset, x.shape);
    for (const int axis : reduce.axes) target[axis] = 0;
    if (target == index) total = total ? apply(reduce.op, dtype, {*total, x.values[offset]}) : x.values[offset];
  }
  return total.value_or(identity_of(reduce.op, dtype).integer());
}

MaybeSize scatter_element(const op::Scatter& scatter, const std::vector<SizeTensor>& operands, const Index& index) {
  const int64_t extent = operands[0].shape[scatter.axis];
  Size chosen = operands[0][index];
  Index source = index;
  for (int64_t& update = source[scatter.axis] = 0; update < operands[2].shape[scatter.axis]; ++update) {
    const Size& place = operands[1][source];
    if (place == op::Scatter::kNowhere) continue;
    if (!place.is_constant() || place.constant() < -extent || place.constant() >= extent) return std::nullopt;
    if ((place.constant() + extent) % extent == index[scatter.axis]) chosen = operands[2][source];
  }
  return chosen;
}

MaybeSize scan_element(const op::Scan& scan, DType dtype, const SizeTensor& x, Index index) {
  MaybeSize total = x[index];
  while (total && index[scan.axis]-- > 0) total = apply(scan.op, dtype, {*total, x[index]});
  return total;
}

MaybeSize element(const Node& node, const std::vector<SizeTensor>& operands, int64_t offset, Index index) {
  return match(
      node.primitive,  //
      [&](const op::Iota&) -> MaybeSize { return offset; },
      [&](const op::Reshape&) -> MaybeSize { return operands[0].values[offset]; },
      [&](const op::Broadcast&) -> MaybeSize { return operands[0][index]; },
      [&](const op::Transpose& transpose) -> MaybeSize {
        return operands[0][permuted(index, inverse(transpose.permutation))];
      },
      [&](const op::Slice& slice) -> MaybeSize {
        for (size_t axis = 0; axis < index.size(); ++axis) {
          if (!slice.ranges[axis].start.is_constant()) return std::nullopt;
          index[axis] = slice.ranges[axis].start.constant() + index[axis] * slice.ranges[axis].step;
        }
        return operands[0][index];
      },
      [&](const op::Concat& concat) -> MaybeSize {
        const SizeTensor* part = operands.data();
        for (; index[concat.axis] >= part->shape[concat.axis]; ++part) index[concat.axis] -= part->shape[concat.axis];
        return (*part)[index];
      },
      [&](const op::Elementwise& elementwise) {
        std::vector<Size> arguments;
        arguments.reserve(operands.size());
        for (const SizeTensor& operand : operands) arguments.push_back(operand[index]);
        return apply(elementwise.op, elementwise.dtype, arguments);
      },
      [&](const op::Gather& gather) { return gather_element(gather, operands[0], operands[1], index); },
      [&](const op::Reduce& reduce) { return reduce_element(reduce, node.types[0].dtype, operands[0], index); },
      [&](const op::Scatter& scatter) { return scatter_element(scatter, operands, index); },
      [&](const op::Scan& scan) {
        return operands.size() == 1 ? scan_element(scan, node.types[0].dtype, operands[0], index) : std::nullopt;
      },
      [](const auto&) { return MaybeSize(); });
}

}  // namespace

std::optional<std::vector<Size>> fold_sizes(const Graph& graph, const Node& node) {
  if (node.types.size() != 1 || !can_hold_sizes(node.types[0]) || (node.operands.empty() && !node.as<op::Iota>())) {
    return std::nullopt;
  }
  std::vector<SizeTensor> operands;
  for (const Ref ref : node.operands) {
    const auto* sizes = graph[ref].as<op::Sizes>();
    const auto* constant = graph[ref].as<op::Constant>();
    if ((!sizes && !constant) || !can_hold_sizes(graph.type(ref))) return std::nullopt;
    operands.push_back(
        {to_constants(graph.type(ref).shape), sizes ? sizes->values : to_shape(constant->value.integers())});
  }
  const Index shape = to_constants(node.types[0].shape);
  std::vector<Size> values(element_count(node.types[0].shape).constant());
  try {
    for (int64_t offset = 0; offset < std::ssize(values); ++offset) {
      const MaybeSize value = element(node, operands, offset, unravel(offset, shape));
      if (!value) return std::nullopt;
      values[offset] = *value;
    }
  } catch (const Error&) {  // Sizes refuse to overflow, but tensors wrap: the node stays a node.
    return std::nullopt;
  }
  return values;
}

}  // namespace pumice

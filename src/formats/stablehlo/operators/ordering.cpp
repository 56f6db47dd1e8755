// Sorting, and the greatest elements.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "graph/composites/bits.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

// Finds the keys of a comparator that is `key(a) < key(b)`, or that with further keys for where those are equal.
class KeySearch {
 public:
  struct Key {
    Value value;  // in terms of the first of the two elements
    bool descends;
  };

  KeySearch(const Values& first, const Values& second) : first_(first), second_(second) {}

  bool find(Value precedes, std::vector<Key>& keys) {
    if (!precedes.is(ScalarOp::kOr)) return find_one(precedes, keys);
    const Value tie = precedes.operand(1);
    if (!tie.is(ScalarOp::kAnd) || !find_one(precedes.operand(0), keys)) return false;
    const Value same = tie.operand(0);
    return same.is(ScalarOp::kEqual) && matches(same.operand(0), keys.back().value, 0) &&
           matches(same.operand(0), same.operand(1), 1) && find(tie.operand(1), keys);
  }

 private:
  bool find_one(Value precedes, std::vector<Key>& keys) {
    for (size_t side = 0; side < 2 && precedes.is(ScalarOp::kLess); ++side) {
      if (!matches(precedes.operand(side), precedes.operand(1 - side), 1)) continue;
      keys.push_back({precedes.operand(side), side == 1});
      return true;
    }
    return false;
  }

  // Whether `b` is computed as `a` is from the first element: from the same (0), or from the second (1).
  bool matches(Value a, Value b, size_t element) {
    constexpr int kMaxSteps = 2048;
    if (++steps_ > kMaxSteps) return false;
    if (const size_t index = std::ranges::find(first_, a) - first_.begin(); index < first_.size())
      return b == (element == 0 ? first_ : second_)[index];
    if (std::ranges::count(second_, a) + std::ranges::count(first_, b) + std::ranges::count(second_, b) > 0)
      return false;
    if (a.node().primitive != b.node().primitive || !a.node().regions.empty()) return false;
    const size_t count = a.node().operands.size();
    for (size_t i = 0; i < count; ++i) {
      if (count != b.node().operands.size() || !matches(a.operand(i), b.operand(i), element)) return false;
    }
    return true;
  }

  const Values& first_;
  const Values& second_;
  int steps_ = 0;
};

// The comparator's arguments: for each operand, its parts as `first` gives them and then as `second` does.
Values in_pairs(const OperationCall& call, const Values& first, const Values& second) {
  Values arguments;
  for (size_t operand = 0, done = 0; operand < call.operand_count(); ++operand) {
    const size_t count = call.operand_type(operand).count_parts();
    for (const Values* side : {&first, &second})
      std::ranges::copy(std::span(*side).subspan(done, count), std::back_inserter(arguments));
    done += count;
  }
  return arguments;
}

Value precedes(const OperationCall& call, const Values& first, const Values& second) {
  const Values results = call.map(0, in_pairs(call, first, second));
  require<ModelError>(results.size() == 1 && results[0].dtype() == DType::kBool,
                      "the comparator must give one boolean");
  return results[0];
}

// The positions that put the last axis in order, if the comparator has keys.
std::optional<Value> order_by_keys(const OperationCall& call, const Values& rows) {
  Values first;
  Values second;
  for (const Value row : rows) {  // two distinct nodes, to stand for the comparator's two arguments
    first.push_back(call.builder().add(op::Reshape{row.shape()}, {row}));
    second.push_back(call.builder().add(op::Reshape{row.shape()}, {row}));
  }
  std::vector<KeySearch::Key> keys;
  if (!KeySearch(first, second).find(precedes(call, first, second), keys)) return std::nullopt;
  Values words;
  for (const auto& [key, descends] : keys) {
    const Value word = sort_keys(broadcast_to(key, rows[0].shape()));
    words.push_back(descends ? ~word : word);
  }
  return sort(concat(words, -1));
}

// For any comparator: an element's place is the number of those that come before it.
Value order_by_counting(const OperationCall& call, const Values& rows) {
  const int rank = rows[0].rank();
  Values own;
  Values others;
  for (const Value row : rows) {
    own.push_back(unsqueeze(row, {rank}));
    others.push_back(unsqueeze(row, {rank - 1}));
  }
  const Value is_earlier = positions(others[0], rank) < positions(own[0], rank - 1);
  const Value comes_before = select(is_earlier, ~precedes(call, own, others), precedes(call, others, own));
  return argsort(squeeze(reduce(ScalarOp::kAdd, cast(comes_before, DType::kI32), {rank}), {rank}), -1);
}

Results sort_operands(const OperationCall& call) {
  Values rows = call.parts();
  require<ModelError>(!rows.empty(), "there is nothing to sort");
  const Shape shape = rows[0].shape();
  const int axis = rows[0].axis(call.integer("dimension", -1));
  if (element_count(shape) == 0) return rows;
  for (Value& row : rows) {
    require<ModelError>(assume_shape(row, shape), "the operands must have one shape");
    row = move_axis(reshape(row, shape), axis, -1);
  }
  const std::optional<Value> by_keys = order_by_keys(call, rows);
  const Value order = by_keys ? *by_keys : order_by_counting(call, rows);
  for (Value& row : rows) row = move_axis(gather_along(row, order, row.rank() - 1), -1, axis);
  return rows;
}

// The elements of each tensor at the places of the greatest or least elements of the first.
Values take_extremes(Values tensors, int axis, const Size& count, bool greatest) {
  const Value x = tensors[0];
  const Value order = top_k(is_float(x.dtype()) ? in_total_order(x) : x, axis, count, greatest).positions;
  for (Value& tensor : tensors) {
    require<ModelError>(assume_shape(tensor, x.shape()), "the operands must have one shape");
    tensor = gather_along(reshape(tensor, x.shape()), order, axis);
  }
  return tensors;
}

Results top(const OperationCall& call, const Size& count, bool greatest = true) {
  const Value x = call[0];
  const int axis = x.axis(-1);
  return take_extremes({x, broadcast_to(positions(x, axis), x.shape())}, axis, count, greatest);
}

// We give the exact answer, which is a valid approximation. The comparator only tells which end is wanted.
Results approximate_extremes(const OperationCall& call) {
  const int axis = call[0].axis(call.setting("reduction_dim"));
  const std::vector<Attribute>& callees = call.attribute("called_computations").items;
  require<ModelError>(callees.size() == 1 && std::ssize(call.result_shape()) == call[0].rank(),
                      "it needs a comparator, and a result of the input's rank");
  const Values pair{scalar_like(call[0], 1), scalar_like(call[0], 0), scalar_like(call[1], 0), scalar_like(call[1], 0)};
  const Values one_first = Scope::call(call.scope().progress(), call.builder(), call.function(callees[0].word), pair);
  const bool wants_greatest = call.builder().require_constant(sole_scalar(one_first, DType::kBool))[0].bits() != 0;
  return take_extremes(call.operands(0, 2), axis, call.result_shape()[axis], wants_greatest);
}

constexpr auto kOperators = std::to_array<Operator>({
    {"sort", sort_operands},
    {"chlo.top_k", [](const OperationCall& call) { return top(call, call.setting("k")); }},
    {"topk", [](const OperationCall& call) { return top(call, call.setting("k"), call.integer("largest", 1) != 0); }},
    {"@mhlo.topk", [](const OperationCall& call) { return top(call, call.setting("k")); }},
    {"@TopK",
     [](const OperationCall& call) { return top(call, call.result_shape().empty() ? 0 : call.result_shape().back()); }},
    {"@stablehlo.dynamic_top_k",
     [](const OperationCall& call) { return top(call, element_count(call.known_shape(1))); }},
    {"@ApproxTopK", approximate_extremes},
    {"@stablehlo.dynamic_approx_top_k", approximate_extremes},
});

}  // namespace

std::span<const Operator> ordering_operators() { return kOperators; }

}  // namespace pumice::stablehlo

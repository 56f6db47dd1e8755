// Does a reduction over long rows in two stages: of parts of each row, and then of those. A row is one core's work, so
// this is what spreads a few of them. It also lets the first stage read whole pixels, where a row has a few channels of
// each.
#include <map>

#include "graph/composites/math.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// For rows that lie in one piece: below this length, or with this many, a second kernel costs more than it saves.
constexpr int64_t kMinLength = int64_t{1} << 16;
constexpr int64_t kEnoughRows = 128;
constexpr int64_t kMinPartLength = 2048;

// Sums down columns, as of an image's statistics and of a bias's gradient, are slow much sooner: the threads of a
// workgroup lie across the columns, so it takes thousands of those to fill a device.
constexpr int64_t kMinColumnLength = 1024;
constexpr int64_t kEnoughColumns = int64_t{1} << 15;
constexpr int64_t kMinColumnPartLength = 64;
constexpr int64_t kMostColumnParts = 1024;
// A group norm's row is several columns. In one stage, its kernel also applies the statistics.
constexpr int64_t kMinGroupLength = int64_t{1} << 14;

// The operand's axes from `first` up to `end`, which are all reduced, become two: the parts, and the place in a part.
struct Parting {
  int first = 0;
  int end = 0;
  Size parts;
  Size part_length;

  Value apply(Value x) const {
    Shape shape = x.shape();
    const Shape two = shape[first] == 1 ? Shape{1, 1} : Shape{parts, part_length};  // a mean is reduced already
    shape.insert(shape.erase(shape.begin() + first, shape.begin() + end), two.begin(), two.end());
    return reshape(x, shape);
  }
  Axes first_stage() const { return {first + 1}; }
  Axes second_stage(const Axes& reduced) const {
    Axes axes{first};
    for (const int axis : reduced) {
      if (axis >= end) axes.push_back(axis - end + first + 2);
    }
    return axes;
  }
};

// The most parts, up to `most`, that divide the length.
std::optional<Parting> in_even_parts(Parting parting, int64_t length, int64_t most) {
  while (most > 1 && length % most != 0) --most;
  if (most <= 1) return std::nullopt;
  parting.parts = most;
  parting.part_length = length / most;
  return parting;
}

std::optional<Parting> choose_parting(const Shape& shape, const Axes& reduced) {
  const auto is_reduced = [&](int axis) { return std::ranges::binary_search(reduced, axis); };
  const int rank = static_cast<int>(shape.size());
  Parting parting;
  while (parting.first < rank && (!is_reduced(parting.first) || shape[parting.first] == 1)) ++parting.first;
  for (parting.end = parting.first; parting.end < rank && (is_reduced(parting.end) || shape[parting.end] == 1);)
    ++parting.end;
  if (parting.first == rank || rank == kMaxRank || element_count(shape) == 0) return std::nullopt;
  const auto count = [&](int from, int to) { return element_count(std::span(shape).subspan(from, to - from)); };
  const Size outer = count(0, parting.first), length = count(parting.first, parting.end),
             inner = count(parting.end, rank);

  // An image of open size is cut into its lines.
  if (!length.is_constant()) {
    parting.parts = shape[parting.first];
    parting.part_length = count(parting.first + 1, parting.end);
    const bool is_image = inner != 1 && !parting.parts.is_constant() && !parting.part_length.is_constant();
    return is_image ? std::optional(parting) : std::nullopt;
  }
  const int64_t whole = length.constant();
  if (inner == 1) {
    if (!is_at_most(outer, kEnoughRows - 1) || whole < kMinLength) return std::nullopt;
    return in_even_parts(parting, whole, std::min(whole / kMinPartLength, 4 * kEnoughRows));
  }
  Size row_length = 1;
  for (const int axis : reduced) row_length = row_length * shape[axis];
  const bool pays = row_length == length ? whole >= kMinColumnLength && !is_at_most(kEnoughColumns, outer * inner)
                                         : is_at_most(kMinGroupLength, row_length);
  return pays ? in_even_parts(parting, whole, std::min(whole / kMinColumnPartLength, kMostColumnParts)) : std::nullopt;
}

Value without_widening(Value x) {
  return x.is(ScalarOp::kCast) && is_half(x.operand(0).dtype()) && x.dtype() == DType::kF32 ? x.operand(0) : x;
}

class Splitter {
 public:
  Value split(Value value) {
    const auto* reduction = value.as<op::Reduce>();
    const std::optional<Parting> parting =
        reduction ? choose_parting(value.operand(0).shape(), reduction->axes) : std::nullopt;
    if (!parting) return value;
    const auto [op, axes] = *reduction;
    const Value x = value.operand(0);
    const bool is_variance =
        op == ScalarOp::kAdd && is_squared_deviation(x, value.shape()) && is_at_most(1, parting->part_length);
    const Value partial = is_variance ? squared_deviations(x.operand(0).operand(0), x.operand(0).operand(1), *parting)
                                      : reduce(op, parting->apply(widen(x)), parting->first_stage());
    const Value total = reshape(cast(reduce(op, partial, parting->second_stage(axes)), value.dtype()), value.shape());
    if (op == ScalarOp::kAdd) summed_.emplace(total.ref(), without_widening(x).ref());
    return total;
  }

 private:
  // Whether it is (x - mean)^2, where the mean comes from a sum of x that has been split.
  bool is_squared_deviation(Value square, const Shape& reduced_shape) const {
    if (!is_float(square.dtype()) || !square.is(ScalarOp::kMul) || square.operand(0) != square.operand(1)) return false;
    const Value deviation = square.operand(0);
    if (!deviation.is(ScalarOp::kSub) || deviation.operand(1).shape() != reduced_shape) return false;
    Value sum = deviation.operand(1);
    while (!summed_.contains(sum.ref()) && (sum.as<op::Elementwise>() || is_view(sum.node().primitive)))
      sum = sum.operand(0);
    const auto found = summed_.find(sum.ref());
    return found != summed_.end() && found->second == without_widening(deviation.operand(0)).ref();
  }

  // Each part's sum of (x - mean)^2, by Chan's formula: the sum about the part's own mean, and what the distance
  // between the two means adds. So the first stage need not wait for the mean, and shares a kernel with the mean's.
  static Value squared_deviations(Value x, Value mean, const Parting& parting) {
    const Value parts = parting.apply(widen(x));
    const Value length = x.builder().size_scalar(parts.dtype(), parting.part_length);
    const Value own_mean = reduce(ScalarOp::kAdd, parts, parting.first_stage()) / length;
    const Value deviation = parts - own_mean;
    const Value own_sum = reduce(ScalarOp::kAdd, deviation * deviation, parting.first_stage());
    const Value distance = own_mean - parting.apply(widen(mean));
    return own_sum + distance * distance * length;
  }

  std::map<Ref, Ref> summed_;  // what each sum that has been split is of
};

}  // namespace

Graph split_long_reductions(Graph graph, const Context& context) {
  Splitter splitter;
  return Rewriter(std::move(graph), context, split_long_reductions).run([&](Value value) {
    return splitter.split(value);
  });
}

}  // namespace pumice::passes

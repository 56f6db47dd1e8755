// Does a reduction over a few very long rows in two stages. A row is one core's work, so this is what spreads it.
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// Below this length, or with this many rows, a second kernel costs more than it saves.
constexpr int64_t kMinLength = int64_t{1} << 16;
constexpr int64_t kEnoughRows = 128;
// A row that lies in short pieces, as a group of channels does in each pixel, is slower to walk.
constexpr int64_t kMinBrokenLength = int64_t{1} << 14;

// The first stage's rows are at least this long.
constexpr int64_t kMinPartLength = 2048;

// Sums down the columns of a tall matrix, as of batch statistics and of a bias's gradient, are slow much sooner: the
// threads of a group lie across the columns, so it takes thousands of those to fill a device.
constexpr int64_t kMinColumnLength = 1024;
constexpr int64_t kEnoughColumns = int64_t{1} << 15;
constexpr int64_t kMinColumnPartLength = 64;

Value in_two_stages(Value value, Value cut, const Axes& first, int second) {
  const ScalarOp op = value.as<op::Reduce>()->op;
  const Value partial = reduce(op, cast(cut, arithmetic_type(cut.dtype())), first);
  return reshape(cast(reduce(op, partial, {second}), value.dtype()), value.shape());
}

Value split_columns(Value value, int64_t length, int64_t columns) {
  int64_t parts = std::min(length / kMinColumnPartLength, kEnoughColumns / columns);
  while (parts > 1 && length % parts != 0) --parts;
  if (parts <= 1) return value;
  return in_two_stages(value, reshape(value.operand(0), {parts, length / parts, columns}), {1}, 0);
}

Value split(Value value) {
  const auto* whole = value.as<op::Reduce>();
  if (!whole || !is_static(value.operand(0).shape())) return value;
  const Value x = value.operand(0);
  const int64_t rows = element_count(value.shape()).constant();
  if (rows == 0) return value;
  const int64_t length = element_count(x.shape()).constant() / rows;
  if (rows > 1 && value.size(-1) == rows && length >= kMinColumnLength) return split_columns(value, length, rows);
  const bool is_broken = element_count(std::span(x.shape()).subspan(whole->axes.front())) != length;
  if (rows >= kEnoughRows || length < (is_broken ? kMinBrokenLength : kMinLength) || x.rank() == kMaxRank) return value;

  // The outermost reduced axis is cut into equal parts, whose axis is kept for the second stage.
  const int outer = whole->axes.front();
  const int64_t extent = x.shape()[outer].constant();
  int64_t parts = std::min({extent, length / kMinPartLength, 4 * kEnoughRows});
  while (extent % parts != 0) --parts;
  if (parts == 1) return value;

  Shape cut = x.shape();
  cut[outer] = extent / parts;
  cut.insert(cut.begin() + outer, parts);
  Axes inner = whole->axes;
  for (int& axis : inner) ++axis;
  return in_two_stages(value, reshape(x, cut), inner, outer);
}

}  // namespace

Graph split_long_reductions(Graph graph, const Context& context) {
  return Rewriter(std::move(graph), context, split_long_reductions).run(split);
}

}  // namespace pumice::passes

// Does a reduction over a few very long rows in two stages. A row is one core's work, so this is what spreads it.
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// Below this length, or with this many rows, a second kernel costs more than it saves.
constexpr int64_t kMinLength = int64_t{1} << 16;
constexpr int64_t kEnoughRows = 128;

// The first stage's rows are at least this long.
constexpr int64_t kMinPartLength = 2048;

Value split(Value value) {
  const auto* whole = value.as<op::Reduce>();
  if (!whole || !is_static(value.operand(0).shape())) return value;
  const Value x = value.operand(0);
  const int64_t rows = element_count(value.shape()).constant();
  if (rows == 0 || rows >= kEnoughRows) return value;
  const int64_t length = element_count(x.shape()).constant() / rows;
  if (length < kMinLength || x.rank() == kMaxRank) return value;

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
  const Value partial = reduce(whole->op, reshape(cast(x, arithmetic_type(x.dtype())), cut), inner);
  return reshape(cast(reduce(whole->op, partial, {outer}), x.dtype()), value.shape());
}

}  // namespace

Graph split_long_reductions(const Graph& graph, const Context& context) {
  return Rewriter(graph, context, split_long_reductions).run(split);
}

}  // namespace pumice::passes

// Mixtures of experts.
#include "graph/composites/experts.hpp"

#include "graph/composites/indexing.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

// Taller tiles read each expert's weights less often, but more of their rows are left over.
constexpr int64_t kMostTileRows = 32;

}  // namespace

// A counting sort: a choice's turn among those of its expert, after the tiles of all earlier experts.
ExpertTiles sort_into_tiles(Value choices, const Size& experts, const Size& tiles, const Size& tile_rows) {
  Builder& builder = choices.builder();
  const Size count = element_count(choices.shape());
  const Value height = index_scalar(builder, tile_rows);

  const Value chosen = gather(builder.iota(experts), flat(choices), 0);  // which checks that each exists
  const Value is_chosen = cast(equal(unsqueeze(builder.iota(experts), {1}), chosen), DType::kI32);
  const Value turn = flat(gather_along(accumulate(ScalarOp::kAdd, is_chosen, 1, true), with_rank(chosen, 2), 0));
  const Value tile_counts = (flat(reduce(ScalarOp::kAdd, is_chosen, {1})) + height - 1) / height;
  const Value ends = accumulate(ScalarOp::kAdd, tile_counts, 0);
  const Value rows = gather(ends - tile_counts, chosen, 0) * height + turn;

  const Value owners = builder.iota(count) / index_scalar(builder, choices.size(1));
  const Value tokens = scatter(broadcast_to(index_scalar(builder, 0), {tiles * tile_rows}), rows, owners, 0);
  const Value has_ended = cast(ends <= unsqueeze(builder.iota(tiles), {1}), DType::kI32);
  return {flat(reduce(ScalarOp::kAdd, has_ended, {1})), reshape(tokens, {tiles, tile_rows}),
          reshape(rows, choices.shape())};
}

Value expert_matmul(Value x, Value weights, Value experts) {
  return matmul(x, swap_axes(gather(weights, experts, 0, op::Gather::Bounds::kClamped), -1, -2));
}

Value apply_chosen_experts(Value x, Value choices, int64_t experts, ExpertRows layout,
                           const std::function<Value(Value rows, Value experts)>& apply) {
  if (layout == ExpertRows::kOneEach) {
    const Value results = apply(unsqueeze(repeat_each(x, 0, choices.size(1)), {1}), flat(choices));
    return reshape(results, joined(choices.shape(), {results.size(2)}));
  }
  // A tile holds twice an expert's fair share. Each expert may leave all rows of its last tile over but one.
  const Size count = element_count(choices.shape());
  const Size tile_rows = min(ceil_div(2 * count, experts), kMostTileRows);
  const Size tiles = min(count, floor_div(count + experts * (tile_rows - 1), tile_rows));
  const ExpertTiles sorted = sort_into_tiles(choices, experts, tiles, tile_rows);
  const Value results = apply(gather(x, sorted.tokens, 0, op::Gather::Bounds::kClamped), sorted.experts);
  return gather(merge_axes(results, 0, 2), sorted.rows, 0, op::Gather::Bounds::kClamped);
}

}  // namespace pumice

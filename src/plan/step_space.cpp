// The same step over another space of rows and columns.
#include "plan/step_space.hpp"

#include "base/visit.hpp"

namespace pumice::plan {

std::vector<Layout*> layouts_of(Step& step) {
  std::vector<Layout*> layouts;
  for (Instruction& instruction : step.body) {
    match(
        instruction.kind, [&](body::Position& position) { layouts.push_back(&position.layout); },
        [&](body::Load& load) { layouts.push_back(&load.from.layout); },
        [&](body::Lookup& lookup) { layouts.push_back(&lookup.from.layout); }, [](auto&) {});
  }
  for (Store& store : step.stores) layouts.push_back(&store.to.layout);
  return layouts;
}

std::optional<Step> with_columns(Step map, const Size& columns) {
  const std::optional<Size> rows = exact_div(map.rows * map.columns, columns);
  if (!rows) return std::nullopt;
  for (Layout* layout : layouts_of(map)) {
    std::optional<Layout> reshaped = layout->reshaped({*rows, columns});
    if (!reshaped) return std::nullopt;
    *layout = std::move(*reshaped);
  }
  map.rows = *rows;
  map.columns = columns;
  return map;
}

Step transposed(Step step) {
  std::swap(step.rows, step.columns);
  for (Layout* layout : layouts_of(step)) std::swap(layout->axes[0], layout->axes[1]);
  return step;
}

}  // namespace pumice::plan

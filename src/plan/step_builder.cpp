// Collects the instructions of one step while fusion decides what belongs in it.
#include "plan/step_builder.hpp"

#include <algorithm>

#include "base/visit.hpp"
#include "plan/step_space.hpp"

namespace pumice::plan {
namespace {

void remove_unused(Step& step) {
  std::vector<bool> used(step.body.size());
  for (const Store& store : step.stores) {
    used[store.value] = true;
    if (store.index) used[store.index->value] = true;
  }
  for (size_t id = step.body.size(); id-- > 0;) {
    if (!used[id]) continue;
    for (const InstructionId operand : step.body[id].operands()) used[operand] = true;
  }
  std::vector<Instruction> kept;
  std::vector<InstructionId> new_id(step.body.size());
  const auto renumber = [&](InstructionId& id) { id = new_id[id]; };
  for (size_t id = 0; id < step.body.size(); ++id) {
    if (!used[id]) continue;
    new_id[id] = static_cast<InstructionId>(kept.size());
    match(
        kept.emplace_back(std::move(step.body[id])).kind,  //
        [&](body::Lookup& lookup) { renumber(lookup.index); },
        [&](body::Apply& apply) { std::ranges::for_each(apply.operands, renumber); },
        [&](body::Reduce& reduce) { renumber(reduce.operand); }, [](auto&) {});
  }
  step.body = std::move(kept);
  for (Store& store : step.stores) {
    renumber(store.value);
    if (store.index) renumber(store.index->value);
  }
}

// The longest strided run that all layouts share is the shortest of their last digits.
void cut_into_rows(Step& step) {
  const auto is_strided = [](const Layout* layout) { return layout->is_strided(1); };
  for (const Layout* layout : layouts_of(step)) {
    std::optional<Step> cut = is_strided(layout) ? std::nullopt : with_columns(step, layout->axes[1].back().extent);
    if (!cut || !std::ranges::all_of(layouts_of(*cut), is_strided)) continue;
    step = std::move(*cut);
    return;
  }
}

}  // namespace

InstructionId StepBuilder::add(Instruction instruction) {
  const auto id = static_cast<InstructionId>(std::ranges::find(step_.body, instruction) - step_.body.begin());
  if (id == step_.body.size()) step_.body.push_back(std::move(instruction));
  return id;
}

Step StepBuilder::finish() && {
  remove_unused(step_);
  if (step_.has_reductions()) {
    const std::vector<bool> is_uniform = step_.row_uniform();
    for (Store& store : step_.stores)
      store.once_per_row = store.to.layout.is_uniform(1) && (!store.index || is_uniform[store.index->value]);
  } else if (!step_.anchor && step_.rows == 1) {
    cut_into_rows(step_);
  }
  return std::move(step_);
}

}  // namespace pumice::plan

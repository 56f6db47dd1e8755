// A step's space as the interpreter walks it: lines, each of which is worked on as vectors.
#include "cpu/body/space.hpp"

#include <cstdlib>
#include <ranges>
#include <span>

namespace pumice::cpu {
namespace {

// Lines shorter than this waste most of a vector, and of each loop's set-up.
constexpr int64_t kShortLine = 8;

std::optional<View> view_of(const plan::Instruction& instruction, Specializer& specializer) {
  if (const auto* position = instruction.as<plan::body::Position>()) return specializer.view(position->layout);
  if (const auto* load = instruction.as<plan::body::Load>()) return specializer.view(load->from);
  if (const auto* lookup = instruction.as<plan::body::Lookup>()) return specializer.view(lookup->from);
  return std::nullopt;
}

bool is_contiguous(const AxisMap& axis) { return axis.stride() == 1 && axis.run() >= kShortLine; }
bool lies_across(const View& view) { return is_contiguous(view.axes[0]) && std::abs(view.axes[1].stride()) > 1; }
bool lies_along(const View& view) { return is_contiguous(view.axes[1]) && !view.axes[0].is_uniform(); }

/// One digit of the whole space's index, which is a whole digit or part of one in every view.
struct Factor {
  int64_t weight = 1;
  int64_t extent = 1;
};

/// The fewest such digits, the least significant first, or none if the views' digits do not nest.
std::vector<Factor> common_factors(const std::vector<AxisMap>& maps) {
  std::vector<int64_t> weights = {maps.front().extent()};
  for (const AxisMap& map : maps) {
    int64_t weight = map.extent();
    for (const AxisMap::Digit& digit : map.digits()) weights.push_back(weight /= digit.extent);
  }
  std::ranges::sort(weights);
  std::vector<Factor> factors;
  for (size_t index = 1; index < weights.size(); ++index) {
    if (weights[index] % weights[index - 1] != 0) return {};
    if (weights[index] > weights[index - 1])
      factors.push_back({weights[index - 1], weights[index] / weights[index - 1]});
  }
  return factors;
}

/// Moves the first factor from `position` on that `suits` to that position.
template <typename Suits>
void promote(std::vector<Factor>& factors, int position, const Suits& suits) {
  const auto found = std::find_if(factors.begin() + position, factors.end(), suits);
  if (found != factors.end()) std::rotate(factors.begin() + position, found, found + 1);
}

AxisMap axis_of(const AxisMap& map, std::span<const Factor> factors) {
  AxisMap axis;
  for (const Factor& factor : factors | std::views::reverse) axis.append(factor.extent, map.offset(factor.weight));
  return axis;
}

/// Whether a line should be the first two factors, as a pixel's groups of channels are. That suits where the first is
/// short, and each view either is contiguous over both, or stays the same from line to line and so is gathered once.
bool joins_short_lines(std::span<const Factor> factors, const std::vector<AxisMap>& maps) {
  constexpr int64_t kLongLine = 32;
  return factors.size() > 2 && factors[0].extent < kLongLine &&
         std::ranges::all_of(
             maps,
             [&](const AxisMap& map) {
               const bool is_contiguous =
                   map.offset(factors[0].weight) == 1 && map.offset(factors[1].weight) == factors[0].extent;
               return is_contiguous || (&map != maps.data() && map.offset(factors[2].weight) == 0);
             });
}

}  // namespace

Space::Space(const plan::Step& step, Specializer& specializer)
    : lines(specializer.value(step.rows)), width(specializer.value(step.columns)) {
  for (const plan::Instruction& instruction : step.body) reads.push_back(view_of(instruction, specializer));
  for (const plan::Store& store : step.stores) {
    View& view = writes.emplace_back(specializer.view(store.to));
    if (store.once_per_row) view.axes[1] = {};
  }
  for (View* view : views()) {
    if (view->axes[0].is_uniform()) view->axes[0] = {lines, 0};
    if (view->axes[1].is_uniform()) view->axes[1] = {width, 0};
  }
}

std::vector<View*> Space::views() {
  std::vector<View*> all;
  for (View& view : writes) all.push_back(&view);
  for (std::optional<View>& view : reads) {
    if (view) all.push_back(&*view);
  }
  return all;
}

bool Space::has_transposes() {
  return std::ranges::any_of(views(), [](const View* view) { return lies_across(*view); });
}

void Space::arrange(const plan::Step& step) {
  const bool has_rows = step.has_reductions() || std::ranges::any_of(step.stores, &plan::Store::once_per_row);
  if (!has_rows && lines * width > 0 && refactor()) return;
  int votes = 0;
  for (const View* view : views()) votes += lies_across(*view) ? 1 : lies_along(*view) ? -1 : 0;
  if (votes > 0 || (width < kShortLine && lines > width)) swap_axes();
}

void Space::swap_axes() {
  std::swap(lines, width);
  direction = Direction::kAcrossLines;
  for (View* view : views()) std::swap(view->axes[0], view->axes[1]);
}

bool Space::refactor() {
  const std::vector<View*> all = views();
  std::vector<AxisMap> maps;
  for (const View* view : all) maps.emplace_back(view->axes[0]).append(view->axes[1]);
  std::vector<Factor> factors = common_factors(maps);
  if (factors.empty()) return false;

  // Lines follow the first store, unless they would be short. Neighbouring lines follow any view that lies otherwise.
  promote(factors, 0, [&](const Factor& factor) { return maps.front().offset(factor.weight) == 1; });
  if (joins_short_lines(factors, maps)) {
    for (size_t index = 0; index < all.size(); ++index)
      all[index]->axes = {axis_of(maps[index], std::span(factors).subspan(2)),
                          axis_of(maps[index], std::span(factors).first(2))};
    lines = all[0]->axes[0].extent();
    width = all[0]->axes[1].extent();
    return true;
  }
  promote(factors, 0, [](const Factor& factor) { return factor.extent >= kShortLine; });
  const Factor along = factors.front();
  promote(factors, 1, [&](const Factor& factor) {
    return std::ranges::any_of(maps, [&](const AxisMap& map) {
      return map.offset(factor.weight) == 1 && std::abs(map.offset(along.weight)) > 1;
    });
  });

  lines = lines * width / along.extent;
  width = along.extent;
  for (size_t index = 0; index < all.size(); ++index)
    all[index]->axes = {axis_of(maps[index], std::span(factors).subspan(1)), {width, maps[index].offset(along.weight)}};
  return true;
}

}  // namespace pumice::cpu

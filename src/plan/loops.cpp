// The end of a loop's body, where the values that it has computed become the next ones.
#include "plan/loops.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include "plan/in_place.hpp"

namespace pumice::plan {
namespace {

// The latency of a step is most of its time up to about this size, and a second copy of its result costs nothing.
constexpr int64_t kSmallTensor = int64_t{1} << 18;

bool reads_tensor(const Step& step, TensorId tensor) { return std::ranges::count(step.reads(), tensor) > 0; }

bool overlap(const std::vector<TensorId>& a, const std::vector<TensorId>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

// Moves a step towards the end, as far as it can go.
Segment::iterator sink_step(Segment& segment, Segment::iterator step) {
  const std::vector<TensorId> reads = step->reads();
  const std::vector<TensorId> writes = step->writes();
  const auto obstacle = std::find_if(step + 1, segment.end(), [&](const Step& later) {
    return overlap(writes, later.reads()) || overlap(writes, later.writes()) || overlap(reads, later.writes());
  });
  return std::rotate(step, step + 1, obstacle);
}

bool try_to_update_in_place(Segment& segment, const Carried& value, bool is_condition) {
  auto writer = std::ranges::find_if(segment, [&](const Step& step) { return overlap(step.writes(), {value.next}); });
  if (writer == segment.end()) return false;
  const auto needs_old = [&](const Step& step) { return reads_tensor(step, value.current); };
  if (needs_old(*writer) && !(is_map(*writer) && replaces_elements(*writer, value.current, value.next))) return false;
  // Each thread of a predicated step reads the condition, so only a step with one thread's work may change it.
  if (is_condition && !(is_map(*writer) && writer->rows == 1 && writer->columns == 1)) return false;
  writer = sink_step(segment, writer);
  if (is_condition ? writer + 1 != segment.end() : std::any_of(writer + 1, segment.end(), needs_old)) return false;
  replace_tensor(*writer, value.next, value.current);
  return true;
}

bool is_small(const Tensor& tensor) { return is_at_most(tensor.elements, kSmallTensor); }

// The body again, with the tensors that `names` gives, and with new ones for those of its temporaries that `is_copied`
// accepts. A carried value that is not in `names` is updated in place, and stays.
Segment copy_body(Plan& plan, Segment body, std::span<const Carried> values, std::map<TensorId, TensorId>& names,
                  bool (*is_copied)(const Tensor&)) {
  for (const Carried& value : values) names.emplace(value.current, value.current);
  for (const Step& step : body) {
    for (const TensorId id : step.writes()) {
      const Tensor tensor = plan.tensors[id];
      if (!names.contains(id) && tensor.role == Tensor::Role::kTemporary && is_copied(tensor))
        names.emplace(id, plan.add(tensor));
    }
  }
  for (Step& step : body) replace_tensors(step, names);
  return body;
}

}  // namespace

void carry_over(const Plan& plan, Segment& last, const std::string& name, std::span<const Carried> values,
                bool may_update_in_place) {
  const auto is_settled = [&](const Carried& value) {
    return value.next == value.current ||
           (may_update_in_place && try_to_update_in_place(last, value, &value == values.data()));
  };
  const auto copy = [&](const Carried& value) { last.push_back(copy_step(plan, name, value.next, value.current)); };

  // The counter comes early among the values, and most other steps read it. So it sinks below those by going last.
  std::vector<Carried> unsettled;
  for (const Carried& value : values.subspan(1) | std::views::reverse) {
    if (!is_settled(value)) unsettled.push_back(value);
  }
  std::ranges::for_each(unsettled, copy);
  if (!is_settled(values[0])) copy(values[0]);
}

Segment unroll_twice(Plan& plan, Segment& body, const std::string& name, std::span<const Carried> values) {
  std::map<TensorId, TensorId> swaps;
  std::vector<Carried> swapped;
  for (const Carried& value : values) {
    if (value.next == value.current) continue;
    if (!is_small(plan.tensors[value.current]) && try_to_update_in_place(body, value, false)) continue;
    swaps.insert({{value.current, value.next}, {value.next, value.current}});
    swapped.push_back(value);
  }

  // A tensor that two segments use would keep its memory throughout the call, so the odd iteration has its own.
  std::map<TensorId, TensorId> own;
  Segment odd = copy_body(plan, body, values, own, [](const Tensor&) { return true; });
  for (const Carried& value : swapped) {
    if (own.contains(value.next)) odd.push_back(copy_step(plan, name, own.at(value.next), value.current));
  }

  std::ranges::move(copy_body(plan, body, values, swaps, is_small), std::back_inserter(body));
  return odd;
}

void predicate_body(Segment& body, TensorId condition, TensorId signal) {
  for (Step& step : body) step.predicate = condition;
  std::vector<Store>& stores = body.back().stores;
  Store for_host = *std::ranges::find(stores, condition, [](const Store& store) { return store.to.tensor; });
  for_host.to.tensor = signal;
  stores.push_back(std::move(for_host));
}

}  // namespace pumice::plan

// Loops: how often one runs, and the end of its body, where the values that it has computed become the next ones.
#include "plan/loops.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "plan/in_place.hpp"

namespace pumice::plan {
namespace {

std::optional<Size> scalar_as_size(const Node& node) {
  const TensorType& type = node.types[0];
  if (type.rank() != 0 || (type.dtype != DType::kI32 && type.dtype != DType::kI64)) return std::nullopt;
  if (const auto* sizes = node.as<op::Sizes>()) return sizes->values[0];
  const auto* constant = node.as<op::Constant>();
  // A huge number stands for "no limit", and arithmetic on sizes could overflow with it.
  if (!constant || !std::in_range<int32_t>(constant->value[0].integer())) return std::nullopt;
  return Size(constant->value[0].integer());
}

bool is_scalar_op(const Node& node, ScalarOp op) {
  return node.as<op::Elementwise>() != nullptr && node.as<op::Elementwise>()->op == op;
}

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

}  // namespace

std::optional<Size> count_iterations(const Graph& graph, const Node& loop) {
  const Graph& body = loop.regions[0];
  const Node& test = body[body.results[0]];
  if (!is_scalar_op(test, ScalarOp::kLess)) return std::nullopt;
  const Node& next = body[test.operands[0]];
  if (!is_scalar_op(next, ScalarOp::kAdd) || scalar_as_size(body[next.operands[1]]) != Size(1)) return std::nullopt;
  const uint32_t counter = next.operands[0].node;
  if (counter >= body.results.size() || body.results[counter] != test.operands[0]) return std::nullopt;

  const uint32_t limit = test.operands[1].node;
  const bool is_passed_in = limit >= body.results.size() && limit < body.parameter_count;
  const std::optional<Size> start = scalar_as_size(graph[loop.operands[counter]]);
  const std::optional<Size> end = scalar_as_size(is_passed_in ? graph[loop.operands[limit]] : body.nodes[limit]);
  if (!start || !end) return std::nullopt;

  const Node& enters = graph[loop.operands[0]];
  if (const auto* known = enters.as<op::Constant>()) return known->value[0].integer() != 0 ? max(*end - *start, 1) : 0;
  const bool is_same_test = is_scalar_op(enters, ScalarOp::kLess) &&
                            scalar_as_size(graph[enters.operands[0]]) == start &&
                            scalar_as_size(graph[enters.operands[1]]) == end;
  return is_same_test ? std::optional(max(*end - *start, 0)) : std::nullopt;
}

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

void predicate_body(Segment& body, TensorId condition, TensorId signal) {
  for (Step& step : body) step.predicate = condition;
  std::vector<Store>& stores = body.back().stores;
  Store for_host = *std::ranges::find(stores, condition, [](const Store& store) { return store.to.tensor; });
  for_host.to.tensor = signal;
  stores.push_back(std::move(for_host));
}

}  // namespace pumice::plan

// How much work a step is at given sizes, for reports and to size submits.
#include "plan/work.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/visit.hpp"
#include "graph/print.hpp"

namespace pumice::plan {
namespace {

using Symbols = std::span<const int64_t>;

double count_taps(const op::Pool& pool) {
  double taps = 1;
  for (const WindowAxis& axis : pool.window) taps *= static_cast<double>(axis.size);
  return taps;
}

// For each element of the result.
double anchor_operations(const Anchor& anchor, Symbols symbols) {
  const auto extent = [&](size_t operand, size_t axis) {
    return static_cast<double>(anchor.operands[operand].layout.extent(axis).evaluate(symbols));
  };
  return match(
      anchor.op, [&](const op::MatMul&) { return 2 * extent(0, 2); },
      [&](const op::Convolution&) {
        double terms = 1;
        for (size_t axis = 0; axis + 1 < anchor.operands[1].layout.axes.size(); ++axis) terms *= extent(1, axis);
        return 2 * terms;
      },
      [&](const op::Attention&) { return 2 * extent(1, 1) * (1 + extent(1, 2) / std::max(1.0, extent(2, 2))); },
      [&](const op::AttentionMatMul& matmul) {
        return 2 * extent(1, 1) * (1 + (extent(1, 2) + (matmul.is_gradient ? extent(3, 2) : 0)) / extent(2, 2));
      },
      [&](const op::Pool& pool) { return count_taps(pool); });
}

// Those of a broadcast count once.
int64_t distinct_elements(const Layout& layout, Symbols symbols) {
  int64_t count = 1;
  for (const AxisLayout& axis : layout.axes) {
    for (const Digit& digit : axis)
      count *= digit.stride == 0 ? 1 : std::max<int64_t>(0, digit.extent.evaluate(symbols));
  }
  return count;
}

uint64_t total_bytes(const Plan& plan, const std::map<TensorId, int64_t>& elements, Symbols symbols) {
  uint64_t bytes = 0;
  for (const auto& [tensor, count] : elements)
    bytes += std::min(count, plan.tensors[tensor].elements.evaluate(symbols)) * size_of(plan.tensors[tensor].dtype);
  return bytes;
}

}  // namespace

Work measure_work(const Plan& plan, const Step& step, Symbols symbols) {
  const int64_t rows = std::max<int64_t>(0, step.rows.evaluate(symbols));
  const int64_t points = rows * std::max<int64_t>(0, step.columns.evaluate(symbols));
  double operations = 0;
  std::map<TensorId, int64_t> read;
  if (step.anchor) {
    operations = anchor_operations(*step.anchor, symbols) * static_cast<double>(points);
    for (const Access& operand : step.anchor->operands)
      read[operand.tensor] += distinct_elements(operand.layout, symbols);
    for (const OperandLookup& lookup : step.anchor->lookups) {
      read[step.anchor->operands[lookup.operand].tensor] *=
          std::min(lookup.extent.evaluate(symbols), distinct_elements(lookup.indices.layout, symbols));
    }
  }
  const std::vector<bool> is_uniform = step.row_uniform();
  for (size_t id = 0; id < step.body.size(); ++id) {
    const Instruction& instruction = step.body[id];
    const int64_t times = is_uniform[id] && !instruction.as<body::Reduce>() ? rows : points;
    if (instruction.as<body::Apply>() || instruction.as<body::Reduce>()) operations += static_cast<double>(times);
    if (const auto* load = instruction.as<body::Load>())
      read[load->from.tensor] += distinct_elements(load->from.layout, symbols);
    if (const auto* lookup = instruction.as<body::Lookup>()) read[lookup->from.tensor] += times;
  }
  std::map<TensorId, int64_t> written;
  for (const Store& store : step.stores) written[store.to.tensor] += store.once_per_row ? rows : points;
  if (step.standalone) {
    operations = static_cast<double>(points);
    for (const Access& operand : step.standalone->operands)
      read[operand.tensor] += distinct_elements(operand.layout, symbols);
    written[step.standalone->result.tensor] += points;
  }
  return {operations, total_bytes(plan, read, symbols), total_bytes(plan, written, symbols)};
}

double estimate_operations(const Step& step, std::span<const TensorId> bindings, Capacity capacity) {
  const auto most = [&](const Size& size) {
    return static_cast<double>(std::max<int64_t>(size.bounds(capacity).high, 0));
  };
  constexpr double kPerElement = 64;  // what moving an element costs beside arithmetic
  const double points = most(step.rows) * most(step.columns);
  if (step.standalone) {
    const std::vector<Access>& operands = step.standalone->operands;
    const double steps = match(
        step.standalone->op,                                                      //
        [&](const op::Suppress&) { return most(operands[1].layout.extent(2)); },  // if every box passes
        [&](const op::Forest& forest) {
          return most(operands[2].layout.extent(1)) * static_cast<double>(forest.depth + 1);
        },
        [&](const op::Recurrence&) { return most(operands[1].layout.extent(1)) / kPerElement + 1; },
        [](const auto&) { return 1.0; });
    return kPerElement * steps * points;
  }
  if (!step.anchor) return kPerElement * points;
  // An anchor's arithmetic is in the launch that reads its weights or keys. Any others prepare or merge.
  const Access& second = step.anchor->operands.size() > 1 ? step.anchor->operands[1] : step.anchor->operands[0];
  if (std::ranges::find(bindings, second.tensor) == bindings.end()) return kPerElement * points;
  const Shape shape = second.layout.shape();
  const double terms = match(
      step.anchor->op, [&](const op::MatMul&) { return most(shape[1]); },
      [&](const op::Convolution&) { return most(element_count(std::span(shape).first(shape.size() - 1))); },
      [&](const op::Attention&) { return most(shape[1]) * (1 + most(shape[2]) / std::max(1.0, most(step.columns))); },
      [&](const op::AttentionMatMul&) { return most(shape[1]) * (2 + most(shape[2]) / most(step.columns)); },
      [&](const op::Pool& pool) { return count_taps(pool); });
  return (2 * terms + kPerElement) * points;
}

std::string_view kind_of(const Step& step) {
  if (step.anchor) return std::visit([](const auto& op) { return op.kName; }, step.anchor->op);
  if (step.standalone) return std::visit([](const auto& op) { return op.kName; }, step.standalone->op);
  return step.has_reductions() ? "rows" : "map";
}

std::string describe_work(const Plan& plan, const Step& step, Symbols symbols) {
  std::string text(kind_of(step));
  if (step.anchor) {
    text = std::visit([](const auto& op) { return pumice::to_string(Primitive(op)); }, step.anchor->op);
    for (const Access& operand : step.anchor->operands) {
      text += fmt::format(" {}[{}]", plan.tensors[operand.tensor].dtype,
                          fmt::join(evaluate(operand.layout.shape(), symbols), ","));
    }
    text += " ->";
  }
  return fmt::format("{} [{},{}]", text, step.rows.evaluate(symbols), step.columns.evaluate(symbols));
}

}  // namespace pumice::plan

// Sums of products in Einstein's notation.
#include "graph/composites/einsum.hpp"

#include <algorithm>
#include <string>

#include "base/check.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

// Each axis has a character. Those of an ellipsis are the last ones of these, which no letter is among.
using AxisLabels = std::string;
constexpr std::string_view kEllipsisLabels = "0123456789:;<=>?";
static_assert(kEllipsisLabels.size() == kMaxRank);

struct Term {
  Value value;
  AxisLabels labels;
};

bool has(const AxisLabels& labels, char label) { return labels.find(label) != AxisLabels::npos; }

AxisLabels among(AxisLabels labels, const AxisLabels& others) {
  std::erase_if(labels, [&](char label) { return !has(others, label); });
  return labels;
}

AxisLabels without(AxisLabels labels, const AxisLabels& others) {
  std::erase_if(labels, [&](char label) { return has(others, label); });
  return labels;
}

AxisLabels parse(std::string_view text, int64_t ellipsis_rank) {
  const size_t dots = text.find("...");
  AxisLabels labels(text);
  if (dots != AxisLabels::npos) labels.erase(dots, 3);
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  require<ModelError>(std::ranges::all_of(labels, is_letter), "the term {:?} must be letters and at most one ellipsis",
                      text);
  if (dots != AxisLabels::npos && ellipsis_rank > 0)
    labels.insert(dots, kEllipsisLabels.substr(kMaxRank - ellipsis_rank));
  return labels;
}

// Drops the axes of size 1, which broadcast: a term without a label is the same along it.
Term without_unit_axes(const Term& term) {
  AxisLabels labels;
  Shape shape;
  for (int axis = 0; axis < term.value.rank(); ++axis) {
    if (term.value.size(axis) == 1) continue;
    labels += term.labels[axis];
    shape.push_back(term.value.size(axis));
  }
  return {reshape(term.value, shape), labels};
}

// Where a label repeats, keeps the diagonal.
Term without_repeats(Term term) {
  for (int axis = 0; axis < std::ssize(term.labels);) {
    const size_t again = term.labels.find(term.labels[axis], axis + 1);
    if (again == AxisLabels::npos) {
      ++axis;
      continue;
    }
    const Size size = term.value.size(axis);
    require<ModelError>(term.value.builder().assume_equal(size, term.value.shape()[again]),
                        "the axes labelled {:?} differ in size", term.labels[axis]);
    const Value square = merge_axes(move_axis(term.value, static_cast<int>(again), axis + 1), axis, axis + 2);
    term.value = slice(square, axis, {0, size, Builder::require_static(size) + 1});
    term.labels.erase(again, 1);
  }
  return term;
}

// The term with exactly the axes `labels`. Its other axes are summed away, and those that it lacks have size 1.
Value arrange(const Term& term, const AxisLabels& labels) {
  Axes summed;
  for (const char label : without(term.labels, labels)) summed.push_back(static_cast<int>(term.labels.find(label)));
  const AxisLabels kept = among(term.labels, labels);
  Axes order;
  Axes added;
  for (int axis = 0; axis < std::ssize(labels); ++axis) {
    if (has(kept, labels[axis])) {
      order.push_back(static_cast<int>(kept.find(labels[axis])));
    } else {
      added.push_back(axis);
    }
  }
  return unsqueeze(transpose(squeeze(reduce(ScalarOp::kAdd, term.value, summed), summed), order), added);
}

// Gives each shared label one size. Axes that are known to be 1 are gone, but an open one may yet turn out to be.
void broadcast_shared(Term& left, Term& right, const AxisLabels& shared) {
  Builder& builder = left.value.builder();
  Shape left_shape = left.value.shape();
  Shape right_shape = right.value.shape();
  for (const char label : shared) {
    Size& a = left_shape[left.labels.find(label)];
    Size& b = right_shape[right.labels.find(label)];
    const Size both = builder.broadcast_size(a, b);
    require<ModelError>(builder.assume_broadcasts(a, both) && builder.assume_broadcasts(b, both),
                        "the axes labelled {:?} differ in size", label);
    a = b = both;
  }
  left.value = broadcast_to(left.value, left_shape);
  right.value = broadcast_to(right.value, right_shape);
}

Term contract(Term left, Term right, const AxisLabels& needed) {
  const AxisLabels shared = among(left.labels, right.labels);
  const AxisLabels batch = among(shared, needed);
  const AxisLabels depth = without(shared, needed);
  const AxisLabels rows = among(without(left.labels, shared), needed);
  const AxisLabels columns = among(without(right.labels, shared), needed);
  const AxisLabels result = batch + rows + columns;
  if (depth.empty()) return {arrange(left, result) * arrange(right, result), result};

  broadcast_shared(left, right, shared);
  const Value a = arrange(left, batch + rows + depth);
  const Value b = arrange(right, batch + depth + columns);
  const int first = static_cast<int>(batch.size());
  const int rows_end = first + static_cast<int>(rows.size());
  const int depth_end = first + static_cast<int>(depth.size());
  const auto matrices = [&](Value x, int middle) { return merge_axes(merge_axes(x, middle, x.rank()), first, middle); };
  const Value contracted = matmul(matrices(a, rows_end), matrices(b, depth_end));
  return {reshape(contracted, joined(sizes_between(a, 0, rows_end), sizes_between(b, depth_end, b.rank()))), result};
}

// Without an arrow: the ellipsis, and then the letters that appear once, in order.
AxisLabels implicit_output(AxisLabels all) {
  std::ranges::sort(all);
  AxisLabels output = among(AxisLabels(kEllipsisLabels), all);
  for (const char label : without(all, output)) {
    if (std::ranges::count(all, label) == 1) output += label;
  }
  return output;
}

}  // namespace

Value einsum(std::string_view equation, const std::vector<Value>& operands) {
  std::string text(equation);
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  const std::string inputs = text.substr(0, arrow) + ",";
  require<ModelError>(std::ranges::count(inputs, ',') == std::ssize(operands),
                      "the equation {:?} does not have {} operands", equation, operands.size());

  std::vector<Term> terms;
  AxisLabels all;
  for (size_t start = 0; const Value operand : operands) {
    const std::string written = inputs.substr(start, inputs.find(',', start) - start);
    const AxisLabels labels = parse(written, operand.rank() - std::ssize(parse(written, 0)));
    require<ModelError>(std::ssize(labels) == operand.rank(), "the term {:?} does not suit {}", written,
                        operand.type());
    terms.push_back(without_repeats(without_unit_axes({operand, labels})));
    all += labels;
    start += written.size() + 1;
  }
  const AxisLabels output = arrow == AxisLabels::npos
                                ? implicit_output(all)
                                : parse(text.substr(arrow + 2), std::ssize(among(AxisLabels(kEllipsisLabels), all)));
  for (const char label : output) {
    require<ModelError>(has(all, label) && std::ranges::count(output, label) == 1,
                        "the output's label {:?} repeats, or is in no operand", label);
  }

  Term result = terms[0];
  for (size_t next = 1; next < terms.size(); ++next) {
    AxisLabels needed = output;
    for (size_t later = next + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = contract(result, terms[next], needed);
  }
  return arrange(result, output);
}

}  // namespace pumice

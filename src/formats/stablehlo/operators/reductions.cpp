// Reductions over axes and over windows, and batch normalisation.
#include "formats/stablehlo/operators/reductions.hpp"

#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/operators/elementwise.hpp"
#include "formats/stablehlo/operators/windows.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/window_choices.hpp"

namespace pumice::stablehlo {
namespace {

using enum ScalarOp;

// The gradient of a pool is spelled out tap by tap.
constexpr int64_t kMaxSelectedTaps = 4096;

Values each(Values values, const std::function<Value(Value)>& function) {
  std::ranges::transform(values, values.begin(), function);
  return values;
}

Values both(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// `x` as numbers that can be reduced. A cast to bool undoes it.
Value as_numbers(Value x) { return x.dtype() == DType::kBool ? cast(x, DType::kI32) : x; }

// The inputs and then as many initial values, in the types that the region works in.
struct Reduction {
  /// `count` operands are inputs and initial values.
  Reduction(const OperationCall& call, size_t count)
      : inputs(call.parts(0, count / 2)), initial(call.parts(count / 2, count)) {
    require<ModelError>(!inputs.empty() && inputs.size() == initial.size(), "each input needs an initial value");
    for (size_t i = 0, result = 0; i < inputs.size(); ++result) {
      const Type& type = call.result_type(result);
      for (size_t end = std::min(inputs.size(), i + type.count_parts()); i < end; ++i) {
        inputs[i] = conformed(inputs[i], inputs[0].shape());
        require<ModelError>(inputs[i].shape() == inputs[0].shape() && initial[i].rank() == 0,
                            "the inputs must have one shape, and the initial values none");
        inputs[i] = cast(inputs[i], type.dtype);
        initial[i] = cast(initial[i], type.dtype);
      }
    }
    combiner = recognize(call, 0, initial);
  }

  bool starts_from_identity(size_t i) const {
    const std::optional<Scalar> known = uniform_value(initial[i]);
    return known && known->real() == identity_of(combiner.op, known->dtype()).real();
  }

  Values inputs;
  Values initial;
  Combiner combiner;
};

// Whether the region keeps the greater (kMax) or the lesser (kMin) of two values with its index, and of two equal ones
// the lower index. A region that only compares and chooses is known fully from a few cases, however it is spelled.
std::optional<ScalarOp> recognize_search(const OperationCall& call, const Values& inputs) {
  constexpr std::array kChoosing{"compare", "select", "and", "or", "not", "maximum", "minimum"};
  const auto only_chooses = [&](const Operation& operation) {
    return std::ranges::count(kChoosing, operation.name.substr(operation.name.find('.') + 1)) > 0;
  };
  if (call.operand_count() != 4 || inputs.size() != 2 || !is_integer(inputs[1].dtype()) ||
      !call.region().captures.empty() || !std::ranges::all_of(call.region().operations, only_chooses)) {
    return std::nullopt;
  }
  const auto cases = [&](const std::vector<double>& values, Value like) {
    return call.builder().constant(Literal::of_reals(like.dtype(), {std::ssize(values)}, values));
  };
  const double unordered = is_float(inputs[0].dtype()) ? NAN : 0;
  const Values chosen =
      call.map(0, {cases({0, 1, 0, 1, 1, 1, unordered, 0}, inputs[0]), cases({0, 0, 1, 1, 0, 1, 0, 0}, inputs[1]),
                   cases({1, 0, 1, 0, 1, 1, 0, unordered}, inputs[0]), cases({1, 1, 0, 0, 1, 0, 1, 1}, inputs[1])});
  if (chosen.size() != 2) return std::nullopt;
  std::vector<double> values = call.builder().require_constant(chosen[0]).reals();
  std::vector<double> indices = call.builder().require_constant(chosen[1]).reals();
  // The order of a reduction is free, so a NaN that wins on one side only may win in the end.
  if (std::isnan(unordered) && !std::isnan(values[6]) && !std::isnan(values[7])) return std::nullopt;
  values.resize(6);
  indices.resize(6);
  if (values == std::vector<double>{1, 1, 1, 1, 1, 1} && indices == std::vector<double>{1, 0, 0, 1, 0, 0}) return kMax;
  if (values == std::vector<double>{0, 0, 0, 0, 1, 1} && indices == std::vector<double>{0, 1, 1, 0, 0, 0}) return kMin;
  return std::nullopt;
}

// For any region: neighbours along the last axis are combined in pairs until one is left.
Values reduce_in_pairs(const OperationCall& call, Values rows) {
  while (rows[0].size(-1) != 1) {
    const Size length = Builder::require_static(rows[0].size(-1));
    const auto every_other = [&](int start) {
      return each(rows, [&](Value row) { return slice(row, -1, {start, floor_div(length, 2), 2}); });
    };
    const Values pairs = call.map(0, both(every_other(0), every_other(1)));
    require<ModelError>(pairs.size() == rows.size(), "the region must give a value for each input");
    for (size_t i = 0; i < rows.size(); ++i)
      rows[i] = length.is_multiple_of(2) ? pairs[i] : concat({pairs[i], slice(rows[i], -1, {length - 1, 1})}, -1);
  }
  return rows;
}

Values reduce_axes(const OperationCall& call, const Reduction& reduction, const Values& inputs, const Axes& axes) {
  const Axes kept = other_axes(inputs[0].rank(), axes);
  const Shape shape = permuted(inputs[0].shape(), kept);
  if (element_count(inputs[0].shape()) == 0)
    return each(reduction.initial, [&](Value x) { return broadcast_to(x, shape); });
  Values totals;
  if (const ScalarOp op = reduction.combiner.op; reduction.combiner.kind == Combiner::Kind::kOperation) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Value total = reshape(cast(reduce(op, as_numbers(inputs[i]), axes), inputs[i].dtype()), shape);
      totals.push_back(reduction.starts_from_identity(i) ? total : combine(op, total, reduction.initial[i]));
    }
    return totals;
  }
  if (const std::optional<ScalarOp> extreme = recognize_search(call, inputs)) {
    const Value x = as_numbers(inputs[0]);
    const Value best = reduce(*extreme, x, axes);
    const Value last = call.builder().constant(Literal(Scalar::highest(inputs[1].dtype())));
    totals = {cast(best, inputs[0].dtype()), reduce(kMin, select(equal(x, best) | is_nan(x), inputs[1], last), axes)};
  } else {
    const auto as_rows = [&](Value x) {
      return merge_axes(arrange(x, chained(kept, axes)), static_cast<int>(kept.size()), x.rank());
    };
    totals = reduce_in_pairs(call, each(inputs, as_rows));
  }
  return call.map(0, both(reduction.initial, each(totals, [&](Value total) { return reshape(total, shape); })));
}

Results reduce_dimensions(const OperationCall& call) {
  const Reduction reduction(call, call.operand_count());
  Axes axes = call.axes("dimensions", reduction.inputs[0].rank());
  std::ranges::sort(axes);
  return reduce_axes(call, reduction, reduction.inputs, axes);
}

bool moves(const WindowAxis& axis) { return axis != WindowAxis{}; }

// The totals of a window that is as long as its axis, if the padding makes it start or end at each element.
std::optional<Value> running_totals(ScalarOp op, Value x, int axis, const Size& before, const Size& after) {
  const Size& length = x.size(axis);
  const Size padding = before + after;
  if ((before != 0 && after != 0) || (padding != length - 1 && padding != length)) return std::nullopt;
  const Value identity = x.builder().constant(Literal(identity_of(op, x.dtype())));
  Value totals = accumulate(op, before == 0 ? reverse(x, axis) : x, axis);
  Shape more(x.rank());
  more[axis] = padding - length + 1;
  totals = pad(totals, more, Shape(x.rank()), identity);
  return before == 0 ? reverse(totals, axis) : totals;
}

// Frameworks spell a running total as such a window.
std::optional<Value> as_running_total(ScalarOp op, Value x, const Window& window) {
  if (std::ranges::count_if(window, moves) != 1) return std::nullopt;
  const auto axis = static_cast<int>(std::ranges::find_if(window, moves) - window.begin());
  const auto [size, stride, dilation, before, after] = window[axis];
  if (x.size(axis) != size || stride != 1 || dilation != 1) return std::nullopt;
  return running_totals(op, x, axis, before, after);
}

// The same for any region, by Hillis and Steele's scan: each pass doubles the span of elements that a total covers.
std::optional<Values> as_running_combination(const OperationCall& call, const Reduction& reduction, Values totals,
                                             const Window& window) {
  if (reduction.combiner.kind != Combiner::Kind::kOther || std::ranges::count_if(window, moves) != 1)
    return std::nullopt;
  const auto axis = static_cast<int>(std::ranges::find_if(window, moves) - window.begin());
  const auto [size, stride, dilation, before, after] = window[axis];
  if (totals[0].size(axis) != size || stride != 1 || dilation != 1 || before + after != size - 1 ||
      (before != 0 && after != 0))
    return std::nullopt;
  for (int64_t span = 1; span < size; span *= 2) {
    const auto from = [&](int64_t start, int64_t count) {
      return each(totals, [&](Value x) { return slice(x, axis, {start, count, 1}); });
    };
    const Values longer = call.map(0, both(from(0, size - span), from(span, size - span)));
    const Values complete = from(after == 0 ? 0 : size - span, span);
    for (size_t i = 0; i < totals.size(); ++i)
      totals[i] = concat(after == 0 ? Values{complete[i], longer[i]} : Values{longer[i], complete[i]}, axis);
  }
  return call.map(0, both(reduction.initial, totals));
}

// The axes that the window does not move on are the batch and the channels, as in an image of either layout.
std::optional<Value> as_pool(ScalarOp op, Value x, const Window& window) {
  Axes spatial;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (moves(window[axis])) spatial.push_back(axis);
  }
  if (op == kMul || arithmetic_type(x.dtype()) != DType::kF32 || spatial.empty() || spatial.size() > 3)
    return std::nullopt;
  const Axes still = other_axes(x.rank(), spatial);
  const int batch = spatial.back() == x.rank() - 1 ? std::min(spatial[0], 1) : spatial[0];
  const Axes order = chained(axis_range(0, batch), chained(spatial, {still.begin() + batch, still.end()}));
  const int channels = batch + static_cast<int>(spatial.size());
  const Value images = merge_axes(merge_axes(transpose(x, order), channels, x.rank()), 0, batch);
  const Value pooled = slide_window(images, permuted(window, spatial), [&](const Window& fitting) {
    return op == kMin ? -pool(kMax, -images, fitting) : pool(op, images, fitting);
  });
  return transpose(reshape(pooled, permuted(window_positions(x, 0, window), order)), inverse(order));
}

// Undoes `as_numbers`. The greatest of no numbers is negative, and stands for false.
Value as_elements(Value total, DType dtype) { return cast(dtype == DType::kBool ? maximum(total, 0) : total, dtype); }

Values reduce_windows(const OperationCall& call, const Reduction& reduction, const Window& whole,
                      const Integers& dilations) {
  const int rank = reduction.inputs[0].rank();
  Window window;
  Values inputs;
  Values results;
  for (size_t i = 0; i < reduction.inputs.size(); ++i) {
    window = whole;
    const Value x =
        inputs.emplace_back(dilate_and_crop(reduction.inputs[i], 0, dilations, window, reduction.initial[i]));
    if (reduction.combiner.kind != Combiner::Kind::kOperation || !reduction.starts_from_identity(i)) continue;
    if (element_count(x.shape()) == 0 || element_count(window_positions(x, 0, window)) == 0) continue;
    std::optional<Value> result = as_running_total(reduction.combiner.op, as_numbers(x), window);
    if (!result) result = as_pool(reduction.combiner.op, x, window);
    if (result) results.push_back(as_elements(*result, x.dtype()));
  }
  if (results.size() == inputs.size()) return results;
  if (std::optional<Values> totals = as_running_combination(call, reduction, inputs, window)) return std::move(*totals);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = gather_windows(inputs[i], window, reduction.initial[i]);
  return reduce_axes(call, reduction, inputs, {rank});
}

Results reduce_window(const OperationCall& call) {
  const Reduction reduction(call, call.operand_count());
  const int rank = reduction.inputs[0].rank();
  const Window window = read_window(call, call.integers("window_dimensions", rank), "window_dilations",
                                    to_shape(call.integers("padding")));
  return reduce_windows(call, reduction, window, call.integers("base_dilations", rank, 1));
}

// No kernel takes a window of symbolic size. One that spans whole axes is a reduction or a running total along each.
std::optional<Value> reduce_spanning_window(ScalarOp op, Value x, const Shape& sizes, const Shape& padding) {
  Value totals = as_numbers(x);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const Size& before = padding[2 * axis];
    const Size& after = padding[2 * axis + 1];
    const bool is_padded = before != 0 || after != 0;
    if (sizes[axis] == 1 && !is_padded) continue;
    const auto along = static_cast<int>(axis);
    if (totals.size(along) != sizes[axis]) return std::nullopt;
    const std::optional<Value> next =
        is_padded ? running_totals(op, totals, along, before, after) : reduce(op, totals, {along});
    if (!next) return std::nullopt;
    totals = *next;
  }
  return as_elements(totals, x.dtype());
}

// The last operands are the window's sizes, its strides, the dilations of the input and of the window, and the padding.
Results dynamic_reduce_window(const OperationCall& call) {
  constexpr size_t kWindowOperands = 5;
  require<ModelError>(call.operand_count() > kWindowOperands, "there are too few operands");
  const size_t first = call.operand_count() - kWindowOperands;
  const Reduction reduction(call, first);
  const Value x = reduction.inputs[0];
  const Shape sizes = call.known_shape(first);
  const Integers strides = call.known_integers(first + 1);
  const Integers input_dilations = call.known_integers(first + 2);
  const Integers dilations = call.known_integers(first + 3);
  const Shape padding = call.known_sizes(first + 4);
  require<ModelError>(
      std::ssize(sizes) == x.rank() && input_dilations.size() == sizes.size() && padding.size() == 2 * sizes.size(),
      "the window must cover each axis of {}", x.type());

  const Integers ones(x.rank(), 1);
  if (!is_static(sizes) && reduction.inputs.size() == 1 && reduction.combiner.kind == Combiner::Kind::kOperation &&
      reduction.starts_from_identity(0) && strides == ones && input_dilations == ones && dilations == ones) {
    if (const std::optional<Value> totals = reduce_spanning_window(reduction.combiner.op, x, sizes, padding))
      return *totals;
  }
  return reduce_windows(call, reduction, make_window(call.known_integers(first), strides, dilations, padding),
                        input_dilations);
}

Results select_and_scatter(const OperationCall& call) {
  const Value x = call[0];
  const Window window =
      read_window(call, call.integers("window_dimensions", x.rank()), "", to_shape(call.integers("padding")));
  const Value source = conformed(cast(call[1], call.result_type().dtype), window_positions(x, 0, window));
  require<ModelError>(source.shape() == window_positions(x, 0, window),
                      "the source {} must have an element for each window", source.type());
  const Value initial = cast(call[2], source.dtype());
  if (element_count(x.shape()) == 0 || element_count(source.shape()) == 0) return broadcast_to(initial, x.shape());
  require<UnsupportedError>(is_at_most(element_count(to_shape(call.integers("window_dimensions"))), kMaxSelectedTaps),
                            "the window has over {} elements", kMaxSelectedTaps);
  Axes axes = axis_range(0, x.rank());
  std::erase_if(axes, [&](int axis) { return !moves(window[axis]); });
  const auto apply_region = [&](size_t region, Value a, Value b) {
    const Values results = call.map(region, {a, b});
    require<ModelError>(results.size() == 1, "the selection and the scatter must each give one value");
    return results[0];
  };
  const Value choices = choose_in_windows(
      x, axes, permuted(window, axes), [&](Value kept, Value candidate) { return ~apply_region(0, kept, candidate); });
  return scatter_to_choices(source, choices, x.shape(), axes, permuted(window, axes), initial,
                            [&](Value total, Value term) { return apply_region(1, total, term); });
}

// The operands of batch normalisation, of which all but the images have an element for each feature.
struct Features {
  explicit Features(const OperationCall& operation)
      : call(operation),
        x(widen(call[0])),
        axis(call.axis("feature_index", x.rank())),
        others(other_axes(x.rank(), {axis})) {
    require_float(x);
  }

  Value operator[](size_t index) const {
    return along_axis(reshape(widen(call[index]), {x.size(axis)}), axis, x.rank());
  }
  Value narrowed(Value y) const { return cast(y, call[0].dtype()); }
  Value listed(Value y) const { return narrowed(reshape(y, {x.size(axis)})); }

  const OperationCall& call;
  Value x;
  int axis;
  Axes others;
};

Results normalize(const OperationCall& call) {
  const Features in(call);
  return batch_norm(call[0], in[1], in[2], in[3], in[4], call.real("epsilon"));
}

Results normalize_batch(const OperationCall& call) {
  const Features in(call);
  const Standardized standardized = standardize(in.x, in.others, call.real("epsilon"));
  return Values{in.narrowed(scale_and_shift(standardized.result, in[1], in[2])), in.listed(standardized.mean),
                in.listed(standardized.variance)};
}

Results normalize_gradient(const OperationCall& call) {
  const Features in(call);
  const Value factor = inverse_deviation(in[3], call.real("epsilon"));
  const Value normal = (in.x - in[2]) * factor;
  const Value gradient = widen(call[4]);
  const Value of_x = standardize_gradient(gradient, normal, in[1] * factor, in.others);
  return Values{in.narrowed(of_x), in.listed(reduce(kAdd, gradient * normal, in.others)),
                in.listed(reduce(kAdd, gradient, in.others))};
}

constexpr auto kOperators = std::to_array<Operator>({
    {"reduce", reduce_dimensions},
    {"reduce_window", reduce_window},
    {"@stablehlo.dynamic_reduce_window", dynamic_reduce_window},
    {"select_and_scatter", select_and_scatter},
    {"batch_norm_inference", normalize},
    {"batch_norm_training", normalize_batch},
    {"batch_norm_grad", normalize_gradient},
});

}  // namespace

Combiner recognize(const OperationCall& call, size_t region, const Values& parts) {
  const Values scalars = each(parts, [](Value part) { return scalar_like(part, 0); });
  const Enclosure inside(call.scope(), {&call.region(region), 1}, both(scalars, scalars));
  const Values results = inside.scope().run(call.region(region), inside.own());
  require<ModelError>(std::ranges::equal(results, scalars, {}, &Value::type, &Value::type),
                      "the region must give a scalar for each input");
  const auto holds_for_all = [&](const std::function<bool(Value, Value, Value)>& test) {
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!test(results[i], inside.own()[i], inside.own()[parts.size() + i])) return false;
    }
    return true;
  };
  if (holds_for_all([](Value result, Value, Value second) { return result == second; }))
    return {Combiner::Kind::kTakesSecond};
  for (const ScalarOp op : {kAdd, kMul, kMin, kMax}) {
    const auto applies = [&](Value result, Value a, Value b) {
      const bool is_bool = result.dtype() == DType::kBool;
      if (is_bool ? !(op == kMin && result.is(kAnd)) && !(op == kMax && result.is(kOr)) : !result.is(op)) return false;
      return std::ranges::is_permutation(Values{result.operand(0), result.operand(1)}, Values{a, b});
    };
    if (holds_for_all(applies)) return {Combiner::Kind::kOperation, op};
  }
  return {};
}

std::span<const Operator> reduction_operators() { return kOperators; }

}  // namespace pumice::stablehlo

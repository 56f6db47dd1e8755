// pumice._graph: the builder, the operators and the composites. python/pumice/_graph.pyi declares their types.
//
// Each lambda is passed as a function pointer, so that nanobind compiles one wrapper for all of one signature.
#include "python/graph.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "graph/composites/attention.hpp"
#include "graph/composites/attention_training.hpp"
#include "graph/composites/einsum.hpp"
#include "graph/composites/experts.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/random.hpp"
#include "graph/composites/scatter.hpp"
#include "graph/composites/selection.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/special.hpp"
#include "graph/composites/windows.hpp"
#include "python/building.hpp"
#include "python/numerics.hpp"
#include "python/recurrent.hpp"
#include "python/signals.hpp"
#include "python/subgraphs.hpp"

namespace pumice::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)
using enum ScalarOp;
using MaybeValue = std::optional<Value>;

nb::object tuple_of(const std::vector<Value>& values) { return nb::tuple(nb::cast(values)); }

template <typename Number>
Number checked(Number converted) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return converted;
}

/// A value, a size or a Python number, as a value of `dtype`. An integer wraps.
Value as_value(Builder& builder, nb::handle operand, DType dtype) {
  if (const MaybeValue value = value_from(operand)) return cast(*value, dtype);
  if (nb::isinstance<SymbolicSize>(operand)) return builder.size_scalar(dtype, nb::cast<Size>(operand));
  if (PyComplex_Check(operand.ptr())) throw UnsupportedError("complex numbers are not supported");
  if (dtype == DType::kBool || is_float(dtype) || PyFloat_Check(operand.ptr())) {
    const double real = checked(PyFloat_AsDouble(operand.ptr()));
    return builder.constant(Literal::of_reals(dtype, {}, std::array{dtype == DType::kBool ? real != 0 : real}));
  }
  const auto integer = static_cast<int64_t>(checked(PyLong_AsUnsignedLongLongMask(operand.ptr())));
  return builder.constant(Literal::of_integers(dtype, {}, std::array{integer}));
}

Value like(Value x, nb::handle operand) { return as_value(x.builder(), operand, x.dtype()); }

// Unlike a number, a value keeps its type, so that mixing two types is an error.
template <ScalarOp kOp, bool kIsSwapped = false>
Value apply_binary(Value x, nb::handle operand) {
  const MaybeValue value = value_from(operand);
  const Value other = value ? *value : like(x, operand);
  return kIsSwapped ? elementwise(kOp, {other, x}) : elementwise(kOp, {x, other});
}

Value select_between(Value condition, nb::handle a, nb::handle b) {
  const auto typed = nb::cast<Value>(value_from(a) ? a : b);
  return elementwise(kSelect, {condition, like(typed, a), like(typed, b)});
}

// A comparison that could go either way asks for a compilation for exact sizes.
bool is_less_or_equal(const Size& a, const Size& b) {
  if (is_at_most(b + 1, a)) return false;
  return is_at_most(a, b) || Builder::require_static(a) <= Builder::require_static(b);
}

void bind_sizes(nb::module_& module) {
  using In = const Size&;
  nb::class_<SymbolicSize> symbolic(module, "Symbolic");
  const auto define = [&](const char* name, auto function) { symbolic.def(name, function, nb::is_operator()); };
  for (const char* name : {"__add__", "__radd__"}) define(name, +[](In a, In b) { return a + b; });
  for (const char* name : {"__mul__", "__rmul__"}) define(name, +[](In a, In b) { return a * b; });
  define("__sub__", +[](In a, In b) { return a - b; });
  define("__rsub__", +[](In b, In a) { return a - b; });
  define("__floordiv__", +[](In a, In b) { return floor_div(a, b); });
  define("__rfloordiv__", +[](In b, In a) { return floor_div(a, b); });
  define("__mod__", +[](In a, In b) { return a - floor_div(a, b) * b; });
  define("__rmod__", +[](In b, In a) { return a - floor_div(a, b) * b; });
  define("__eq__", +[](In a, In b) { return a == b; });
  define("__le__", is_less_or_equal);
  define("__lt__", +[](In a, In b) { return is_less_or_equal(a + 1, b); });
  define("__ge__", +[](In a, In b) { return is_less_or_equal(b, a); });
  define("__gt__", +[](In a, In b) { return is_less_or_equal(b + 1, a); });
  symbolic.def(
              "__neg__", +[](In a) { return -a; })
      .def(
          "__bool__", +[](In a) { return is_less_or_equal(1, a) || is_less_or_equal(a, -1); })
      .def("__index__", &Builder::require_static)
      .def("__repr__", +[](In a) { return format_as(a); });
  symbolic.attr("__hash__") = nb::none();
  module.def("least", +[](In a, In b) { return min(a, b); });
  module.def("greatest", +[](In a, In b) { return max(a, b); });
  module.def("is_at_most", is_at_most);
}

Value constant(Builder& builder, const nb::ndarray<nb::ro, nb::c_contig>& elements, DType dtype) {
  const auto* bytes = static_cast<const std::byte*>(elements.data());
  return builder.constant(
      {dtype, {elements.shape_ptr(), elements.shape_ptr() + elements.ndim()}, {bytes, bytes + elements.nbytes()}});
}

void require_at_most(Builder& builder, const Size& a, const Size& b, const std::string& complaint) {
  if (!builder.assume_at_most(a, b)) throw ModelError(complaint);
}

void bind_builder(nb::module_& module) {
  using In = Builder&;
  nb::class_<BuilderHandle>(module, "Builder")
      .def(
          "set_node_name", +[](In self, const std::string& name) { self.set_node_name(name); })
      .def(
          "parameter", +[](In self, DType dtype, const Shape& shape) { return self.parameter({dtype, shape}); })
      .def("constant", constant)
      .def("value", as_value)
      .def(
          "full", +[](In self, const Shape& shape, nb::handle operand,
                      DType dtype) { return broadcast_to(as_value(self, operand, dtype), shape); })
      .def(
          "iota", +[](In self, const Size& count) { return self.iota(count); })
      .def(
          "choose", +[](In self, const Size& a, const Size& b, const Size& likely,
                        const Size& otherwise) { return self.choose(a, b, likely, otherwise); })
      .def("require_at_most", require_at_most)
      .def(
          "require_constant", +[](In self, Value x) { return self.require_constant(x).reals(); })
      .def(
          "require_sizes", +[](In self, Value x) { return self.require_sizes(x); })
      .def("read_sizes", +[](In self, Value x) { return self.read_sizes(x); });
}

void bind_elementwise(nb::class_<ValueHandle>& value) {
  using Binary = Value (*)(Value, nb::handle);
  for (const auto& [name, function] :
       std::initializer_list<std::pair<const char*, Binary>>{{"__add__", apply_binary<kAdd>},
                                                             {"__radd__", apply_binary<kAdd, true>},
                                                             {"__sub__", apply_binary<kSub>},
                                                             {"__rsub__", apply_binary<kSub, true>},
                                                             {"__mul__", apply_binary<kMul>},
                                                             {"__rmul__", apply_binary<kMul, true>},
                                                             {"__truediv__", apply_binary<kDiv>},
                                                             {"__rtruediv__", apply_binary<kDiv, true>},
                                                             {"__lt__", apply_binary<kLess>},
                                                             {"__gt__", apply_binary<kLess, true>},
                                                             {"__le__", apply_binary<kLessEqual>},
                                                             {"__ge__", apply_binary<kLessEqual, true>},
                                                             {"__and__", apply_binary<kAnd>},
                                                             {"__or__", apply_binary<kOr>},
                                                             {"__xor__", apply_binary<kXor>},
                                                             {"__lshift__", apply_binary<kShiftLeft>},
                                                             {"__rshift__", apply_binary<kShiftRight>},
                                                             {"equals", apply_binary<kEqual>},
                                                             {"minimum", apply_binary<kMin>},
                                                             {"maximum", apply_binary<kMax>},
                                                             {"rem", apply_binary<kRem>},
                                                             {"atan2", apply_binary<kAtan2>},
                                                             {"like", like}}) {
    value.def(name, function);
  }
  for (const auto& [name, op] : std::initializer_list<std::pair<const char*, ScalarOp>>{{"__neg__", kNeg},
                                                                                        {"__invert__", kNot},
                                                                                        {"__abs__", kAbs},
                                                                                        {"floor", kFloor},
                                                                                        {"ceil", kCeil},
                                                                                        {"round", kRound},
                                                                                        {"sqrt", kSqrt},
                                                                                        {"exp", kExp},
                                                                                        {"log", kLog},
                                                                                        {"sin", kSin},
                                                                                        {"cos", kCos},
                                                                                        {"tanh", kTanh},
                                                                                        {"erf", kErf}}) {
    value.def(name, [op](Value x) { return elementwise(op, {x}); });
  }
  value.def("to", cast).def("bitcast", bitcast).def("widen", widen).def("is_nan", is_nan).def("select", select_between);
}

Value replace_axes(Value x, int first, int end, const Shape& sizes) {
  return reshape(x, joined(joined(sizes_between(x, 0, first), sizes), sizes_between(x, end, x.rank())));
}

Value slice_axes(Value x, const std::vector<std::tuple<Size, Size, int64_t>>& triples) {
  std::vector<op::Slice::Range> ranges;
  ranges.reserve(triples.size());
  for (const auto& [start, count, step] : triples) ranges.push_back({start, count, step});
  return slice(x, std::move(ranges));
}

void bind_value(nb::module_& module) {
  nb::enum_<ScalarOp>(module, "Combine").value("add", kAdd).value("mul", kMul).value("min", kMin).value("max", kMax);
  nb::class_<ValueHandle> value(module, "Value");
  value.def(nb::init<const ValueHandle&>())
      .def_prop_ro(
          "builder", +[](Value) -> nb::object { return nb::steal(running_builder()); })
      .def_prop_ro(
          "shape", +[](Value x) -> nb::object { return nb::tuple(nb::cast(x.shape())); })
      .def_prop_ro(
          "dtype", +[](Value x) { return x.dtype(); })
      .def_prop_ro(
          "rank", +[](Value x) { return x.rank(); })
      .def_prop_ro(
          "count", +[](Value x) { return element_count(x.shape()); })
      .def_prop_ro(
          "is_float", +[](Value x) { return is_float(x.dtype()); })
      .def(
          "__bool__", +[](Value) -> bool { throw nb::type_error("a value in a graph is neither true nor false"); })
      .def("__matmul__", matmul)
      .def("reshape", reshape)
      .def("flat", flat)
      .def("broadcast_to", broadcast_to)
      .def("permute", transpose)
      .def("move", move_axis)
      .def("replace_axes", replace_axes)
      .def("along", along_axis)
      .def("without", squeeze)
      .def("slice", slice_axes)
      .def(
          "narrow",
          +[](Value x, int axis, const Size& start, const Size& count, int64_t step) {
            return slice(x, axis, {start, count, step});
          },
          "axis"_a, "start"_a, "count"_a, "step"_a = 1)
      .def("pad", nb::overload_cast<Value, int, const Size&, const Size&>(pad_or_crop))
      .def("positions", positions)
      .def(
          "reduce", +[](Value x, ScalarOp op, const Axes& axes) { return reduce(op, x, axes); })
      .def(
          "sum", +[](Value x, const Axes& axes) { return reduce(kAdd, x, axes); })
      .def("mean", mean);
  bind_elementwise(value);
}

void bind_mathematics(nb::module_& module) {
  for (const auto& [name, function] :
       std::initializer_list<std::pair<const char*, Value (*)(Value)>>{{"expm1", expm1},
                                                                       {"log1p", log1p},
                                                                       {"tan", tan},
                                                                       {"asin", asin},
                                                                       {"acos", acos},
                                                                       {"sinh", sinh},
                                                                       {"cosh", cosh},
                                                                       {"asinh", asinh},
                                                                       {"acosh", acosh},
                                                                       {"atanh", atanh},
                                                                       {"erfc", erfc},
                                                                       {"inverse_erf", inverse_erf},
                                                                       {"sigmoid", sigmoid},
                                                                       {"gelu", gelu},
                                                                       {"gelu_tanh", gelu_tanh}}) {
    module.def(name, function);
  }
  module.def("power", +[](Value base, Value exponent) { return power(base, exponent); });
  module.def("integer_power", integer_power);
  module.def("floor_mod", floor_mod);
  module.def(
      "einsum",
      +[](const std::string& equation, const std::vector<Value>& operands) { return einsum(equation, operands); });
  module.def("is_float", +[](DType dtype) { return is_float(dtype); });
  module.def("arithmetic_type", +[](DType dtype) { return arithmetic_type(dtype); });
}

template <auto kDistribution>
Value draw(Builder& builder, const Shape& shape, MaybeValue key, uint32_t stream) {
  if (key) key = cast(*key, DType::kU32);
  return kDistribution(builder, shape, {.name = stream, .key = key});
}

void bind_movement(nb::module_& module) {
  module.def("slice_between", slice_between);
  module.def("reverse", reverse);
  module.def("concat", concat);
  module.def("split_evenly", split_evenly);
  module.def("tile", tile);
  module.def("repeat_each", repeat_each);
  module.def("dilate", dilate);
  module.def("pad_or_crop", nb::overload_cast<Value, Shape, Shape, Value>(pad_or_crop));

  module.def("gather", +[](Value data, Value indices, int axis) { return gather(data, indices, axis); });
  module.def(
      "clamped_gather",
      +[](Value data, Value indices, int axis) { return gather(data, indices, axis, op::Gather::Bounds::kClamped); });
  module.def("gather_elements", gather_elements);
  module.def("flat_offsets", flat_offsets);
  module.def("scatter", scatter);
  module.def("scatter_along", scatter_along);
  module.def("scatter_elements", scatter_elements);
  module.attr("NOWHERE") = op::Scatter::kNowhere;

  module.def("random_uniform", draw<random_uniform>);
  module.def("random_normal", draw<random_normal>);
}

void bind_ordering(nb::module_& module) {
  module.def("accumulate", accumulate, "combine"_a, "x"_a, "axis"_a, "exclusive"_a = false);
  module.def("sort_keys", sort_keys);
  module.def("argsort", argsort);
  module.def(
      "top_k", +[](Value x, int axis, const Size& count, bool greatest) {
        const auto [values, places] = top_k(x, axis, count, greatest);
        return tuple_of({values, places});
      });
  module.def(
      "position_of_extreme", +[](ScalarOp op, Value x, int axis) { return position_of_extreme(op, x, axis, false); });
  module.def(
      "true_positions", +[](Value mask) {
        const auto [places, count] = true_positions(mask);
        return tuple_of({places, count});
      });
  module.def("unravel", unravel);
  module.def(
      "equal_rows", +[](Value rows) {
        const auto [count, first, sizes, of_row] = equal_rows(rows, true);
        return tuple_of({count, first, sizes, of_row});
      });
}

nb::object statistics(const Standardized& it) {
  return tuple_of({it.result, it.mean, it.variance, it.inverse_deviation});
}

void bind_normalization(nb::module_& module) {
  module.def("log_sum_exp", log_sum_exp);
  module.def("softmax", softmax);
  module.def("log_softmax", log_softmax);
  module.def(
      "standardize",
      +[](Value x, const Axes& axes, double epsilon) { return statistics(standardize(x, axes, epsilon)); });
  module.def(
      "standardize_groups",
      +[](Value x, const Size& groups, double epsilon) { return statistics(standardize_groups(x, groups, epsilon)); });
  module.def("inverse_deviation", inverse_deviation);
  module.def("scale_and_shift", scale_and_shift);
  module.def("standardize_gradient", standardize_gradient);
  module.def("batch_norm", batch_norm);
}

void bind_windows(nb::module_& module) {
  nb::class_<WindowAxis>(module, "WindowAxis")
      .def(nb::init<int64_t, int64_t, int64_t, Size, Size>())
      .def_ro("size", &WindowAxis::size)
      .def_ro("stride", &WindowAxis::stride)
      .def_ro("dilation", &WindowAxis::dilation)
      .def_ro("before", &WindowAxis::pad_before)
      .def_ro("after", &WindowAxis::pad_after)
      .def_prop_ro("span", &WindowAxis::span);
  module.def("with_partial_windows", with_partial_windows);
  module.def("convolve", convolve);
  module.def("convolve_transposed", convolve_transposed);
  module.def("max_pool", max_pool);
  module.def("max_pool_offsets", max_pool_offsets);
  module.def("max_pool_gradient", max_pool_gradient);
  module.def("scatter_to_offsets", scatter_to_offsets);
  module.def("sum_pool", sum_pool);
  module.def("pool_counts", pool_counts);
  module.def("average_pool", average_pool);
}

// In the order of the stub's _Attention.
using AttentionOperands =
    std::tuple<Value, Value, Value, std::optional<double>, bool, MaybeValue, double, std::vector<Value>>;

TrainedAttention attention_of(const AttentionOperands& operands) {
  const auto& [q, k, v, scale, is_causal, bias, dropout, seeds] = operands;
  TrainedAttention attention(q, k, v, scale, is_causal, bias);
  if (dropout != 0) attention.drop_out(dropout, seeds.at(0), seeds.at(1));
  return attention;
}

void bind_layers(nb::module_& module) {
  module.def("attention", +[](const AttentionOperands& operands) { return attention_of(operands).result(); });
  module.def(
      "attention_log_sums", +[](const AttentionOperands& operands) { return attention_of(operands).log_sums(); });
  module.def(
      "attention_gradients", +[](const AttentionOperands& operands, Value gradient, Value result) {
        const auto [of_queries, of_keys, of_values, of_scores] = attention_of(operands).gradients(gradient, result);
        return tuple_of({of_queries, of_keys, of_values, of_scores});
      });
  module.def("expert_matmul", expert_matmul);
  module.def(
      "sort_into_tiles", +[](Value choices, const Size& experts, const Size& tiles, const Size& tile_rows) {
        const ExpertTiles sorted = sort_into_tiles(choices, experts, tiles, tile_rows);
        return tuple_of({sorted.experts, sorted.tokens, sorted.rows});
      });
}

}  // namespace

void bind_graph() {
  PyObject* added = PyImport_AddModule("pumice._graph");
  if (added == nullptr) throw nb::python_error();
  auto module = nb::borrow<nb::module_>(added);
  for (const auto bind :
       {bind_sizes, bind_builder, bind_value, bind_mathematics, bind_numerics, bind_movement, bind_ordering,
        bind_normalization, bind_windows, bind_layers, bind_recurrent, bind_signals, bind_subgraphs, bind_building}) {
    bind(module);
  }
}

}  // namespace pumice::python

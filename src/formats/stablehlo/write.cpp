// The StableHLO writer: spells each primitive.
#include "formats/stablehlo/write.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/check.hpp"
#include "base/visit.hpp"
#include "formats/stablehlo/text.hpp"
#include "graph/composites/attention.hpp"
#include "graph/composites/attention_training.hpp"
#include "graph/quantized.hpp"

namespace pumice::stablehlo {
namespace {

// Operators whose operands and result have one type.
std::string_view operator_for(ScalarOp op, DType dtype) {
  using enum ScalarOp;
  constexpr auto kRenamed = std::to_array<std::pair<ScalarOp, std::string_view>>({
      {kNeg, "negate"},    {kAbs, "abs"},
      {kNot, "not"},       {kFloor, "floor"},
      {kCeil, "ceil"},     {kSqrt, "sqrt"},
      {kLog, "log"},       {kExp, "exponential"},
      {kSin, "sine"},      {kCos, "cosine"},
      {kTanh, "tanh"},     {kRound, "round_nearest_even"},
      {kAdd, "add"},       {kSub, "subtract"},
      {kMul, "multiply"},  {kDiv, "divide"},
      {kRem, "remainder"}, {kPow, "power"},
      {kAtan2, "atan2"},   {kMin, "minimum"},
      {kMax, "maximum"},   {kAnd, "and"},
      {kOr, "or"},         {kXor, "xor"},
      {kSelect, "select"}, {kShiftLeft, "shift_left"},
  });
  if (op == kShiftRight) return is_signed_integer(dtype) ? "shift_right_arithmetic" : "shift_right_logical";
  const auto* entry = std::ranges::find(kRenamed, op, &std::pair<ScalarOp, std::string_view>::first);
  ensure(entry != kRenamed.end(), "a scalar operation has no StableHLO operator");
  return entry->second;
}

std::string integer_array(const std::vector<int64_t>& values) {
  return values.empty() ? "array<i64>" : fmt::format("array<i64: {}>", fmt::join(values, ", "));
}

Axes all_but(int axis, int rank) {
  Axes axes = axis_range(0, rank);
  axes.erase(axes.begin() + axis);
  return axes;
}

std::vector<op::Slice::Range> with_range(const Shape& shape, int axis, const op::Slice::Range& range) {
  std::vector<op::Slice::Range> ranges;
  for (const Size& size : shape) ranges.push_back({0, size, 1});
  ranges[axis] = range;
  return ranges;
}

// A window's measures, as the lists that attributes hold.
struct Measures {
  explicit Measures(const Window& window) {
    for (const WindowAxis& axis : window) {
      sizes.push_back(axis.size);
      strides.push_back(axis.stride);
      dilations.push_back(axis.dilation);
      padding.push_back({axis.pad_before.constant(), axis.pad_after.constant()});
    }
  }

  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
  std::vector<std::array<int64_t, 2>> padding;
};

// For building graphs that ask for no constant's value.
class NoEvaluator final : public Evaluator {
 public:
  std::vector<Literal> evaluate(const Graph& /*graph*/) const override {
    internal_error("the writer evaluates nothing");
  }
};

class Writer {
 public:
  explicit Writer(Text& text) : text_(text) {}

  Names write(const Graph& graph, const Names& parameters) {
    std::vector<Names> values;
    const auto named = [&](const std::vector<Ref>& refs) {
      Names names;
      for (const Ref ref : refs) names.push_back(values[ref.node][ref.result]);
      return names;
    };
    for (const Node& node : graph.nodes) {
      const auto* parameter = node.as<op::Parameter>();
      values.push_back(parameter ? Names{parameters[parameter->index]} : write(node, named(node.operands)));
    }
    return named(graph.results);
  }

 private:
  Names write(const Node& node, const Names& in) {
    if (node.as<op::If>()) return branch(node, in);
    if (node.as<op::While>()) return loop(node, in);
    const TensorType& type = node.types[0];
    if (element_count(type.shape) == 0) return {text_.constant(Literal(type.dtype, to_constants(type.shape), {}))};
    return {match(
        node.primitive,  //
        [&](const op::Constant& constant) { return text_.constant(constant.value); },
        [&](const op::Dequantize& packed) { return text_.constant(packed.value->expand()); },
        [&](const op::Iota&) { return text_.iota(type.shape, 0); },  //
        [&](const op::Seed&) { return seed(type); },
        [&](const op::Elementwise& elementwise) { return map(elementwise.op, in, type); },
        [&](const op::Reshape&) { return text_.reshape(in[0], type.shape); },
        [&](const op::Transpose& transpose) {
          return text_.apply("transpose", in, type, fmt::format(", dims = {}", transpose.permutation));
        },
        [&](const op::Broadcast&) { return text_.broadcast(in[0], type.shape); },
        [&](const op::Slice& slice) { return text_.slice(in[0], slice.ranges); },
        [&](const op::Pad& pad) { return text_.pad(in[0], text_.reshape(in[1], {}), pad.before, pad.after); },
        [&](const op::Concat& concat) {
          return text_.apply("concatenate", in, type, fmt::format(", dim = {}", concat.axis));
        },
        [&](const op::Gather& op) { return gather(op, in[0], in[1], type); },
        [&](const op::Scatter& op) { return scatter(op.axis, in[0], in[1], in[2]); },
        [&](const op::Scan& op) { return in.size() == 1 ? scan(op, in[0]) : scan_groups(op, in[0], in[1]); },
        [&](const op::Sort&) {
          const Shape all(in[0].type.shape.begin(), in[0].type.shape.end() - 1);
          const Named order = sort(is_float(in[0].type.dtype) ? ranking_keys(in[0]) : in[0], {type.dtype, all});
          return all == type.shape ? order
                                   : text_.slice(order, with_range(all, type.rank() - 1, {0, type.shape.back()}));
        },
        [&](const op::Reduce& op) { return reduce(op.op, in[0], op.axes); },
        [&](const op::MatMul&) { return contract(in[0], in[1], type.rank() - 2, type.dtype); },
        [&](const op::Convolution& op) { return convolve(op, in[0], in[1], type); },
        [&](const op::Pool& pool) {
          Window window = pool.window;
          window.emplace(window.begin());
          window.emplace_back();
          return reduce_window(pool.op, in[0], window, type.shape);
        },
        [&](const op::Attention& op) { return attend(op, in); },
        [&](const op::AttentionMatMul& op) { return attend(op, in); },
        [&](const auto&) -> Named {
          fail<UnsupportedError>("node {:?} ({}) has no form in StableHLO", node.name, name_of(node.primitive));
        })};
  }

  Named seed(const TensorType& type) {
    const Named shape = text_.constant(Literal::of_integers(DType::kI64, {1}, to_constants(type.shape)));
    const Names operands{text_.filled(Scalar::lowest(type.dtype), {}), text_.filled(Scalar::highest(type.dtype), {}),
                         shape};
    return text_.apply("rng", operands, type, ", distribution = UNIFORM");
  }

  Named map(ScalarOp op, Names in, const TensorType& type) {
    using enum ScalarOp;
    for (Named& operand : in) operand = text_.broadcast(operand, type.shape);
    if (op == kCast) return text_.convert(in[0], type.dtype);
    if (op == kBitcast) return text_.apply("bitcast_convert", in, type);
    if (op == kErf) return text_.apply_generic("chlo.erf", in, {type}, "")[0];
    if (op == kAbs && is_unsigned_integer(type.dtype)) return in[0];
    if (info(op).gives_bool) return text_.compare(op == kEqual ? "EQ" : op == kLess ? "LT" : "LE", in[0], in[1]);
    Named result = text_.map(operator_for(op, type.dtype), in);
    if ((op != kDiv && op != kRem) || is_float(type.dtype)) return result;
    const Named zero = text_.filled_like(result, 0);
    return text_.map("select", {text_.compare("EQ", in[1], zero), zero, result});
  }

  Named from_the_end(const Named& indices, const Size& extent) {
    const Named size = text_.filled_like(indices, static_cast<double>(extent.constant()));
    const Named is_negative = text_.compare("LT", indices, text_.filled_like(indices, 0));
    return text_.map("select", {is_negative, text_.map("add", {indices, size}), indices});
  }

  Named gather(const op::Gather& op, const Named& data, Named indices, const TensorType& type) {
    if (op.bounds == op::Gather::Bounds::kChecked) indices = from_the_end(indices, data.type.shape[op.axis]);
    Axes offsets = all_but(op.axis, data.type.rank());
    for (int& axis : offsets) axis += axis > op.axis ? indices.type.rank() - 1 : 0;
    std::vector<int64_t> sizes = to_constants(data.type.shape);
    sizes[op.axis] = 1;
    const std::string attributes = fmt::format(
        "dimension_numbers = #stablehlo.gather<offset_dims = {0}, collapsed_slice_dims = [{1}], start_index_map = "
        "[{1}], index_vector_dim = {2}>, slice_sizes = {3}",
        offsets, op.axis, indices.type.rank(), integer_array(sizes));
    return text_.apply_generic("stablehlo.gather", {data, indices}, {type}, attributes)[0];
  }

  Named scatter(int axis, const Named& data, const Named& indices, const Named& updates) {
    const Named places = text_.broadcast(from_the_end(indices, data.type.shape[axis]), updates.type.shape);
    const std::string attributes = fmt::format(
        "scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [{0}], input_batching_dims = {1}, "
        "scatter_indices_batching_dims = {1}, scatter_dims_to_operand_dims = [{0}], index_vector_dim = {2}>",
        axis, all_but(axis, data.type.rank()), data.type.rank());
    const TensorType element{data.type.dtype, {}};
    const Text::Region replace{{element, element}, [](const Names& pair) { return Names{pair[1]}; }};
    return text_.apply_generic("stablehlo.scatter", {data, places, updates}, {data.type}, attributes, {replace})[0];
  }

  // Applies a reducing operator, in the type that sums are taken in.
  Named combine(std::string_view name, ScalarOp op, const Named& x, const Shape& shape, std::string_view attributes) {
    const TensorType element{arithmetic_type(x.type.dtype), {}};
    const Names operands{text_.convert(x, element.dtype), text_.filled(identity_of(op, element.dtype), {})};
    const Text::Region region{{element, element}, [&](const Names& pair) { return Names{map(op, pair, element)}; }};
    const Names total = text_.apply_generic(name, operands, {{element.dtype, shape}}, attributes, {region});
    return text_.convert(total[0], x.type.dtype);
  }

  Named reduce(ScalarOp op, const Named& x, const Axes& axes) {
    Shape kept = x.type.shape;
    Shape dropped;
    for (const int axis : axes) kept[axis] = 1;
    for (int axis = 0; axis < x.type.rank(); ++axis) {
      if (std::ranges::count(axes, axis) == 0) dropped.push_back(kept[axis]);
    }
    const std::string attributes = "dimensions = " + integer_array({axes.begin(), axes.end()});
    return text_.reshape(combine("stablehlo.reduce", op, x, dropped, attributes), kept);
  }

  Named reduce_window(ScalarOp op, const Named& x, const Window& window, const Shape& shape) {
    const Measures measures(window);
    return combine("stablehlo.reduce_window", op, x, shape,
                   fmt::format("window_dimensions = {}, window_strides = {}, window_dilations = {}, padding = "
                               "dense<{}> : tensor<{}x2xi64>",
                               integer_array(measures.sizes), integer_array(measures.strides),
                               integer_array(measures.dilations), measures.padding, window.size()));
  }

  Named scan(const op::Scan& op, const Named& x) {
    Window window(x.type.rank());
    const int64_t extent = x.type.shape[op.axis].constant();
    window[op.axis] = {.size = extent, .pad_before = extent - 1};
    return reduce_window(op.op, x, window, x.type.shape);
  }

  // Each round takes in the element twice as far back, if that is of the same group.
  Named scan_groups(const op::Scan& op, Named x, const Named& groups) {
    const Shape shape = x.type.shape;
    const Named positions = text_.iota(shape, op.axis);
    for (int64_t distance = 1; distance < shape[op.axis].constant(); distance *= 2) {
      const auto earlier = [&](const Named& values) {
        Shape before(shape.size());
        Shape after(shape.size());
        before[op.axis] = distance;
        after[op.axis] = -distance;
        return text_.pad(values, text_.filled(Scalar::of_real(values.type.dtype, 0), {}), before, after);
      };
      const Named exists = text_.compare("GE", positions, text_.filled_like(positions, static_cast<double>(distance)));
      const Named joins = text_.map("and", {exists, text_.compare("EQ", groups, earlier(groups))});
      x = text_.map("select", {joins, map(op.op, {earlier(x), x}, x.type), x});
    }
    return x;
  }

  // Words that ascend as the scores descend, with the two zeros equal, and all NaNs first.
  Named ranking_keys(const Named& scores) {
    const TensorType type{DType::kU32, scores.type.shape};
    const auto word = [&](int64_t bits) { return text_.filled(Scalar::of_integer(type.dtype, bits), type.shape); };
    const auto choose = [&](const Named& condition, const Named& a, const Named& b) {
      return map(ScalarOp::kSelect, {condition, a, b}, type);
    };
    const Named bits = text_.apply("bitcast_convert", {scores}, type);
    const Named sign = word(0x80000000);
    const Named magnitude = text_.map("and", {bits, word(0x7fffffff)});
    const Named key = choose(text_.compare("LT", sign, bits), text_.map("add", {sign, magnitude}),
                             text_.map("subtract", {sign, magnitude}));
    return choose(text_.compare("LT", word(0x7f800000), magnitude), word(0), key);
  }

  Named sort(const Named& keys, const TensorType& type) {
    const int64_t words = keys.type.shape.back().constant();
    Names operands;
    for (int64_t word = 0; word < words; ++word)
      operands.push_back(
          text_.reshape(text_.slice(keys, with_range(keys.type.shape, type.rank(), {word, 1})), type.shape));
    operands.push_back(text_.iota(type.shape, type.rank() - 1));
    Text::Region comparator{{}, [&](const Names& pairs) {
                              Named is_less = text_.compare("LT", pairs[2 * words - 2], pairs[2 * words - 1]);
                              for (int64_t word = words - 2; word >= 0; --word) {
                                const Named& a = pairs[2 * word];
                                const Named& b = pairs[2 * word + 1];
                                is_less = text_.map("and", {text_.compare("EQ", a, b), is_less});
                                is_less = text_.map("or", {text_.compare("LT", a, b), is_less});
                              }
                              return Names{is_less};
                            }};
    std::vector<TensorType> types;
    for (const Named& operand : operands) {
      types.push_back(operand.type);
      comparator.arguments.insert(comparator.arguments.end(), 2, {operand.type.dtype, {}});
    }
    const std::string attributes = fmt::format("dimension = {} : i64, is_stable = true", type.rank() - 1);
    return text_.apply_generic("stablehlo.sort", operands, types, attributes, {comparator}).back();
  }

  // Contracts the last axis of `a` with one of the last two of `b`.
  Named contract(const Named& a, const Named& b, int axis, DType dtype) {
    const int batch = a.type.rank() - 2;
    TensorType type{dtype, a.type.shape};
    type.shape.back() = b.type.shape[axis == batch ? batch + 1 : batch];
    const Names operands = is_float(dtype) ? Names{a, b} : Names{text_.convert(a, dtype), text_.convert(b, dtype)};
    return text_.apply("dot_general", operands, type,
                       fmt::format(", batching_dims = {0} x {0}, contracting_dims = [{1}] x [{2}], precision = "
                                   "[HIGHEST, HIGHEST]",
                                   axis_range(0, batch), batch + 1, axis));
  }

  Named convolve(const op::Convolution& op, const Named& x, const Named& filter, const TensorType& type) {
    const Measures measures(op.window);
    const std::string attributes = fmt::format(
        "dimension_numbers = #stablehlo.conv<[b, {0}, f]x[{0}, i, o]->[b, {0}, f]>, window_strides = {1}, "
        "rhs_dilation = {2}, padding = dense<{3}> : tensor<{4}x2xi64>, feature_group_count = {5} : i64, "
        "batch_group_count = 1 : i64, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision "
        "HIGHEST>]",
        fmt::to_string(fmt::join(axis_range(0, type.rank() - 2), ", ")), integer_array(measures.strides),
        integer_array(measures.dilations), measures.padding, op.window.size(), op.groups);
    const Names operands{text_.convert(x, type.dtype), text_.convert(filter, type.dtype)};
    return text_.apply_generic("stablehlo.convolution", operands, {type}, attributes)[0];
  }

  // StableHLO has no attention, so it is written in the other primitives. The scores are f32, as they are in kernels.
  template <typename Kind>
  Named attend(const Kind& op, const Names& in) {
    const NoEvaluator evaluator;
    std::vector<Guard> guards;
    Builder builder(evaluator, guards);
    std::vector<Value> operands;
    for (const Named& operand : in) operands.push_back(builder.parameter(operand.type));
    for (const size_t i : {0, 1}) operands[i] = cast(operands[i], DType::kF32);
    const Value result = expand_attention(op, operands);
    return write(std::move(builder).finish({result}), in)[0];
  }

  Names branch(const Node& node, const Names& in) {
    std::vector<Text::Region> regions;
    for (const Graph& region : node.regions)
      regions.push_back({{}, [&](const Names&) { return write(region, {in.begin() + 1, in.end()}); }});
    return text_.apply_generic("stablehlo.if", {in[0]}, node.types, "", regions);
  }

  Names loop(const Node& node, const Names& in) {
    const auto condition = [](const Names& carried) { return Names{carried[0]}; };
    const auto body = [&](const Names& carried) {
      Names arguments = in;
      std::ranges::copy(carried, arguments.begin());
      return write(node.regions[0], arguments);
    };
    return text_.apply_generic("stablehlo.while", {in.begin(), in.begin() + std::ssize(node.types)}, node.types, "",
                               {{node.types, condition}, {node.types, body}});
  }

  Text& text_;
};

}  // namespace

std::string write(const Function& function) {
  const Graph& graph = function.body;
  for (const Node& node : graph.nodes) {
    for (const TensorType& type : node.types)
      require<UnsupportedError>(is_static(type.shape), "StableHLO is written for fixed shapes, but {:?} is {}",
                                node.name, type);
  }
  Names parameters;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  for (size_t i = 0; i < graph.parameter_count; ++i) {
    const Named& parameter = parameters.emplace_back(Named{fmt::format("%arg{}", i), graph.parameter_type(i)});
    inputs.push_back(fmt::format("{}: {} {{pumice.name = {}}}", parameter.name, spelling(parameter.type),
                                 string_literal(function.parameter_names[i])));
  }
  for (size_t i = 0; i < graph.results.size(); ++i) {
    outputs.push_back(fmt::format("{} {{pumice.name = {}}}", spelling(graph.type(graph.results[i])),
                                  string_literal(function.result_names[i])));
  }
  Text text;
  text.line("module {");
  text.indent(1);
  text.line(fmt::format("func.func @main({}) -> ({}) {{", fmt::join(inputs, ", "), fmt::join(outputs, ", ")));
  text.indent(1);
  const Names results = Writer(text).write(graph, parameters);
  text.line(results.empty() ? "return" : fmt::format("return {} : {}", names_of(results), types_of(results)));
  text.indent(-1);
  text.line("}");
  text.indent(-1);
  text.line("}");
  return std::move(text).finish();
}

}  // namespace pumice::stablehlo

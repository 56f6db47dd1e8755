// Operators that make tensors, or rearrange them without looking at their elements.
#include "graph/composites/shapes.hpp"

#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"

namespace pumice::onnx {
namespace {

std::vector<Size> required_list(const Call& call, std::string_view name, int since, size_t index) {
  std::optional<std::vector<Size>> list = call.moved_list(name, since, index);
  if (!list) fail<ModelError>("{:?} is missing", name);
  return std::move(*list);
}

Literal constant_value(const Call& call) {
  if (call.attribute("value_int")) return Literal(Scalar::of_integer(DType::kI64, call.integer("value_int")));
  if (call.attribute("value_float")) return Literal(Scalar::of_real(DType::kF32, call.real("value_float")));
  if (call.attribute("value_ints")) {
    const Integers values = call.integers("value_ints");
    return Literal::of_integers(DType::kI64, {std::ssize(values)}, values);
  }
  if (call.attribute("value_floats")) {
    const std::vector<double> values = call.reals("value_floats");
    return Literal::of_reals(DType::kF32, {std::ssize(values)}, values);
  }
  for (const std::string_view name : {"value_string", "value_strings"}) {
    require<UnsupportedError>(!call.attribute(name), "{} is not supported", name);
  }
  return call.literal(call.attribute("sparse_value") ? "sparse_value" : "value");
}

Value constant_of_shape(const Call& call) {
  Builder& builder = call.builder();
  const Value value =
      call.attribute("value") ? builder.constant(call.literal("value")) : builder.scalar(DType::kF32, 0);
  return broadcast_to(reshape(value, {}), call.sizes(0));
}

// A scalar as a size, if it is a whole number. Exporters cast sizes to floats for `arange(n, dtype=float)`.
std::optional<Size> whole_number(Value x) {
  Builder& builder = x.builder();
  if (is_integer(x.dtype())) return builder.require_sizes(x)[0];
  Value source = x;
  while (source.as<op::Reshape>()) source = source.operand(0);
  if (!is_half(x.dtype()) && source.is(ScalarOp::kCast) && source.operand(0).as<op::Sizes>())
    return builder.require_sizes(source.operand(0))[0];
  const double value = builder.require_constant(x)[0].real();
  return value == std::floor(value) && std::abs(value) < kMaxElements ? std::optional<Size>(static_cast<int64_t>(value))
                                                                      : std::nullopt;
}

Size range_count(const Call& call) {
  const double delta = call.constant_real(2);
  require<ModelError>(delta != 0, "the step is 0");
  const auto start = whole_number(call.scalar(0));
  const auto limit = whole_number(call.scalar(1));
  if (const auto step = whole_number(call.scalar(2)); start && limit && step) {
    return delta > 0 ? count_steps(call.builder(), *limit - *start, *step)
                     : count_steps(call.builder(), *start - *limit, -*step);
  }
  const double distance =
      Scalar::of_real(arithmetic_type(call[0].dtype()), call.constant_real(1) - call.constant_real(0)).real();
  return max(Scalar::of_real(DType::kI64, std::ceil(distance / delta)).integer(), 0);
}

Value range(const Call& call) {
  const Value start = widen(call.scalar(0));
  const Value step = widen(call.scalar(2));
  Value values = cast(call.builder().iota(range_count(call)), start.dtype());
  if (uniform_value(step) != Scalar::of_integer(step.dtype(), 1)) values = values * step;
  if (uniform_value(start) != Scalar::of_integer(start.dtype(), 0)) values = values + start;
  return cast(values, call[0].dtype());
}

Value contrib_range(const Call& call) {
  return range(call.with_inputs({call[0], call[1], call.optional(2).value_or(scalar_like(call[0], 1))}));
}

Value shape(const Call& call) {
  const int64_t rank = call[0].rank();
  const auto bound = [&](int64_t axis) {
    return static_cast<int>(std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank));
  };
  const int start = bound(call.integer("start", 0));
  const int end = std::max(start, bound(call.integer("end", rank)));
  return call.builder().sizes({DType::kI64, {end - start}}, sizes_between(call[0], start, end));
}

// A size of 0 means "as before", and one of -1 "whatever is left". A symbolic size may turn out to be either.
Value reshape(const Call& call) {
  Builder& builder = call.builder();
  const Value x = call[0];
  // Some early exporters already gave the shape as an input.
  const Shape requested = call.has(1) ? call.sizes(1) : required_list(call, "shape", 5, 1);
  const auto require_fit = [&](bool fits) {
    if (!fits) fail<ModelError>("{} cannot be reshaped to {}", x.type(), to_string(requested));
  };
  Shape shape = requested;
  Size inferred_count = 0;
  Size others = 1;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Size& size = shape[axis];
    require_fit(builder.assume_at_most(-1, size));
    const Size is_inferred = builder.choose(0, size, 0, 1);
    if (!call.flag("allowzero")) {
      const Size magnitude = size + 2 * is_inferred;
      if (axis >= x.rank()) {
        require_fit(builder.assume_at_most(1, magnitude));
      } else {  // where the size before was 0 too, both readings agree
        size = size == 0 ? x.size(axis) : builder.choose(min(x.size(axis), 1), magnitude, size, x.size(axis));
      }
    }
    inferred_count = inferred_count + is_inferred;
    others = others * builder.choose(is_inferred, 0, size, 1);
  }
  if (inferred_count == 0) return pumice::reshape(x, shape);

  require_fit(builder.assume_at_most(inferred_count, 1) && builder.assume_at_most(inferred_count, others));
  const Size total = element_count(x.shape());
  const Size inferred = exact_div(total, others).value_or(floor_div(total, others));
  for (size_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] = builder.choose(0, requested[axis], shape[axis], inferred);
  require_fit(builder.assume_equal(element_count(shape), total));
  return pumice::reshape(x, shape);
}

Value flatten(const Call& call) {
  const Value x = call[0];
  const int axis = call.integer("axis", 1) == x.rank() ? x.rank() : call.axis(x, 1);
  return pumice::reshape(x,
                         {element_count(sizes_between(x, 0, axis)), element_count(sizes_between(x, axis, x.rank()))});
}

Value squeeze(const Call& call) {
  const Value x = call[0];
  if (const auto axes = call.moved_list("axes", 13, 1); axes && !axes->empty())
    return pumice::squeeze(x, checked_axes(*axes, x.rank()));
  Shape shape;
  for (const Size& size : x.shape()) {
    if (size == 0 || call.builder().decide_at_most(2, size)) shape.push_back(size);
  }
  return pumice::reshape(x, shape);
}

Value unsqueeze(const Call& call) {
  const std::vector<Size> axes = required_list(call, "axes", 13, 1);
  require<UnsupportedError>(std::ssize(axes) <= kMaxRank, "{} axes are added; the highest rank is {}", axes.size(),
                            kMaxRank);
  return pumice::unsqueeze(call[0], checked_axes(axes, call[0].rank() + static_cast<int>(axes.size())));
}

Value expand_dims(const Call& call) {
  return pumice::unsqueeze(call[0], checked_axes({call.size(1)}, call[0].rank() + 1));
}

Value transpose(const Call& call) {
  const Value x = call[0];
  if (call.attribute("perm")) return pumice::transpose(x, checked_axes(to_shape(call.integers("perm")), x.rank()));
  Axes reversed = axis_range(0, x.rank());
  std::ranges::reverse(reversed);
  return pumice::transpose(x, reversed);
}

Value expand(const Call& call) {
  return broadcast_to(call[0], broadcast_shapes(call.builder(), call[0].shape(), call.sizes(1)));
}

Value concat(const Call& call) {
  std::vector<Value> parts = call.tensors();
  // PyTorch lets the empty vector be joined with anything.
  const auto is_empty_vector = [](Value part) { return part.shape() == Shape{0}; };
  if (!std::ranges::all_of(parts, is_empty_vector)) std::erase_if(parts, is_empty_vector);
  return pumice::concat(parts, call.axis(parts[0], call.opset() < 4 ? std::optional(1) : std::nullopt));
}

Items split(const Call& call) {
  const Value x = call[0];
  const int axis = call.axis(x, 0);
  const auto count = static_cast<int64_t>(call.output_count());
  // In opset 1, the sizes may be an input too, of the data's type.
  std::vector<Size> sizes = call.opset() == 1 && call.has(1) ? call.builder().require_sizes(cast(call[1], DType::kI64))
                                                             : call.moved_list("split", 13, 1).value_or(Shape());
  if (sizes.empty()) {
    require<ModelError>(call.integer("num_outputs", count) == count, "num_outputs is not the number of outputs, {}",
                        count);
    sizes.assign(count, ceil_div(x.size(axis), count));
    if (call.opset() >= 18) sizes.back() = x.size(axis) - sizes[0] * (count - 1);
  }
  require<ModelError>(std::ssize(sizes) == count, "there are {} sizes for {} outputs", sizes.size(), count);
  const std::vector<Value> parts = pumice::split(x, axis, sizes);
  return {parts.begin(), parts.end()};
}

template <int kBoundsAreInputsSince>
Value slice(const Call& call) {
  Value x = call[0];
  const std::vector<Size> starts = required_list(call, "starts", kBoundsAreInputsSince, 1);
  const std::vector<Size> ends = required_list(call, "ends", kBoundsAreInputsSince, 2);
  const std::vector<Size> steps = call.has(4) ? call.sizes(4) : Shape(starts.size(), 1);
  const auto named = call.moved_list("axes", kBoundsAreInputsSince, 3);
  const Axes axes = named ? checked_axes(*named, x.rank()) : axis_range(0, static_cast<int>(starts.size()));
  require<ModelError>(ends.size() == starts.size() && steps.size() == starts.size() && axes.size() == starts.size(),
                      "starts, ends, axes and steps differ in length");
  for (size_t i = 0; i < axes.size(); ++i)
    x = slice_between(x, axes[i], starts[i], ends[i], Builder::require_static(steps[i]));
  return x;
}

Value tile(const Call& call) {
  Value x = call[0];
  if (call.has(2)) {
    require<ModelError>(call.opset() < 6, "an axis is an input only before opset 6");
    const Size times = call.builder().require_sizes(cast(call.scalar(1), DType::kI64))[0];
    return pumice::tile(x, x.axis(call.builder().require_constant(cast(call.scalar(2), DType::kI64))[0].integer()),
                        times);
  }
  const std::vector<Size> repeats = call.sizes(1);
  require<ModelError>(std::ssize(repeats) == x.rank(), "there are {} repeats for {}", repeats.size(), x.type());
  for (int axis = 0; axis < x.rank(); ++axis) x = pumice::tile(x, axis, repeats[axis]);
  return x;
}

template <int kPadsAreInputSince>
Value pad(const Call& call) {
  Value x = call[0];
  const std::vector<Size> amounts =
      required_list(call, call.opset() == 1 && call.attribute("paddings") ? "paddings" : "pads", kPadsAreInputSince, 1);
  const Axes axes = call.has(3) ? checked_axes(call.sizes(3), x.rank()) : axis_range(0, x.rank());
  require<ModelError>(amounts.size() == 2 * axes.size(), "there are {} pads for {} axes", amounts.size(), axes.size());
  Shape before(x.rank(), 0);
  Shape after(x.rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = amounts[i];
    after[axes[i]] = amounts[axes.size() + i];
  }
  const std::string_view mode = call.choice("mode", {"constant", "edge", "reflect", "wrap"});
  if (mode == "constant") {
    const bool has_value = call.has(2) && element_count(call[2].shape()) != 0;
    return pad_or_crop(x, before, after, has_value ? call.scalar(2) : scalar_like(x, call.real("value", 0)));
  }
  Border border = Border::kEdge;
  if (mode == "reflect") border = Border::kReflect;
  if (mode == "wrap") border = Border::kWrap;
  for (const int axis : axes) x = pad_from_border(x, axis, before[axis], after[axis], border);
  return x;
}

Value center_crop_pad(const Call& call) {
  Value x = call[0];
  const std::vector<Size> sizes = call.sizes(1);
  const Axes axes =
      call.attribute("axes") ? checked_axes(to_shape(call.integers("axes")), x.rank()) : axis_range(0, x.rank());
  require<ModelError>(sizes.size() == axes.size(), "there are {} sizes for {} axes", sizes.size(), axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    const Size& extent = x.size(axes[i]);
    const Size kept = min(extent, sizes[i]);
    const Size added = sizes[i] - kept;
    x = pumice::slice(x, axes[i], {floor_div(extent - kept, 2), kept, 1});
    x = pad_or_crop(x, axes[i], floor_div(added, 2), added - floor_div(added, 2));
  }
  return x;
}

Size block_size(const Call& call) {
  require<ModelError>(call.integer("blocksize") > 0, "the block size must be positive");
  return call.integer("blocksize");
}

Value depth_to_space(const Call& call) {
  const Value x = call.ranked(0, 4);
  const Size block = block_size(call);
  const Size channels = floor_div(x.size(1), block * block);
  const Value blocks = call.choice("mode", {"DCR", "CRD"}) == "DCR"
                           ? pumice::transpose(split_axis(x, 1, {block, block, channels}), {0, 3, 4, 1, 5, 2})
                           : pumice::transpose(split_axis(x, 1, {channels, block, block}), {0, 1, 4, 2, 5, 3});
  return pumice::reshape(blocks, {x.size(0), channels, x.size(2) * block, x.size(3) * block});
}

Value space_to_depth(const Call& call) {
  const Value x = call.ranked(0, 4);
  const Size block = block_size(call);
  const Value blocks = pumice::reshape(
      x, {x.size(0), x.size(1), floor_div(x.size(2), block), block, floor_div(x.size(3), block), block});
  const Axes order = call.choice("mode", {"DCR", "CRD"}) == "DCR" ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4};
  return merge_axes(pumice::transpose(blocks, order), 1, 4);
}

constexpr Operator kOperators[] = {
    {"CenterCropPad", 2, center_crop_pad},
    {"Concat", kAnyCount, concat},
    {"Constant", 0, [](const Call& call) { return call.builder().constant(constant_value(call)); }},
    {"ConstantOfShape", 1, constant_of_shape},
    {"DepthToSpace", 1, depth_to_space},
    {"DynamicSlice", 4, slice<1>},
    {"Expand", 2, expand},
    {"Flatten", 1, flatten},
    {"Identity", 1, [](const Call& call) { return call.items(); }},
    {"Pad", 4, pad<11>},
    {"Range", 3, range},
    {"Reshape", 2, reshape},
    {"Shape", 1, shape},
    {"Size", 1,
     [](const Call& call) { return call.builder().size_scalar(DType::kI64, element_count(call[0].shape())); }},
    {"Slice", 5, slice<10>},
    {"SpaceToDepth", 1, space_to_depth},
    {"Split", 2, split},
    {"Squeeze", 2, squeeze},
    {"Tile", 3, tile},
    {"Transpose", 1, transpose},
    {"Unsqueeze", 2, unsqueeze},
    {"com.microsoft.ExpandDims", 2, expand_dims},
    {"com.microsoft.Pad", 3, pad<1>},
    {"com.microsoft.Range", 3, contrib_range},
};

}  // namespace

OperatorSection shape_operators() { return {"Shapes and constants", kOperators}; }

}  // namespace pumice::onnx

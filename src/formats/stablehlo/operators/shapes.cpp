// Constants, and operators that rearrange elements. The dynamic forms take from operands what the others have written.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

Literal elements_of(const Call& call, const Attribute& value) {
  if (value.elements) return *value.elements;
  require<ModelError>(value.kind == Attribute::Kind::kResource, "the value must be dense elements");
  const auto& resources = call.scope().progress().module.resources;
  const auto blob = resources.find(value.word);
  require<ModelError>(blob != resources.end(),
                      "the elements {:?} were left out of the text; print it with no limit on the size of constants",
                      value.word);
  const int64_t count = element_count(to_shape(value.type.shape)).constant() * (value.type.is_complex() ? 2 : 1);
  return {value.type.dtype, {count}, blob->second.bytes(), std::make_shared<Literal>(blob->second)};
}

Results constant(const Call& call) {
  const Attribute& value = call.attribute("value");
  const Value elements = call.builder().constant(elements_of(call, value));
  const Shape shape = to_shape(value.type.shape);
  const auto shaped = [&](Value x) { return x.size(0) == 1 ? broadcast_to(reshape(x, {}), shape) : reshape(x, shape); };
  if (!value.type.is_complex()) return shaped(elements);
  const Size count = floor_div(elements.size(0), 2);
  return Complex{shaped(slice(elements, 0, {0, count, 2})), shaped(slice(elements, 0, {1, count, 2}))};
}

Results iota(const Call& call, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  const int axis = call.axis("iota_dimension", rank);
  const Value counts = cast(along_axis(call.builder().iota(shape[axis]), axis, rank), call.result_type().dtype);
  if (!call.result_type().is_complex()) return broadcast_to(counts, shape);
  return Complex{broadcast_to(counts, shape), broadcast_to(scalar_like(counts, 0), shape)};
}

Value broadcast_in_dim(const Call& call, const Shape& shape) {
  const Value x = call[0];
  const int rank = static_cast<int>(shape.size());
  const Axes targets = call.axes("broadcast_dimensions", rank);
  require<ModelError>(std::ssize(targets) == x.rank(), "{} dimensions are given for {}", targets.size(), x.type());
  Axes order = axis_range(0, x.rank());
  std::ranges::sort(order, {}, [&](int axis) { return targets[axis]; });
  // An earlier broadcast is folded in, so that elementwise work sees through both.
  const Value source = x.as<op::Broadcast>() ? x.operand(0) : x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    require<ModelError>(x.size(axis) == 1 || x.size(axis) == shape[targets[axis]], "{} cannot be broadcast to {}",
                        x.type(), to_string(shape));
  }
  return broadcast_to(unsqueeze(arrange(source, order), other_axes(rank, targets)), shape);
}

Value cut(Value x, const Integers& starts, const Integers& limits, const Integers& strides) {
  require<ModelError>(
      starts.size() == x.shape().size() && limits.size() == starts.size() && strides.size() == starts.size(),
      "there must be a range for each axis of {}", x.type());
  std::vector<op::Slice::Range> ranges;
  for (int axis = 0; axis < x.rank(); ++axis) {
    require<ModelError>(0 <= starts[axis] && starts[axis] <= limits[axis] && is_at_most(limits[axis], x.size(axis)) &&
                            strides[axis] > 0,
                        "{}:{}:{} does not fit axis {} of {}", starts[axis], limits[axis], strides[axis], axis,
                        x.type());
    ranges.push_back({starts[axis], ceil_div(Size(limits[axis] - starts[axis]), strides[axis]), strides[axis]});
  }
  return slice(x, ranges);
}

Value surround(Value x, Value fill, const Integers& low, const Integers& high, const Integers& interior) {
  require<ModelError>(low.size() == x.shape().size() && high.size() == low.size() && interior.size() == low.size(),
                      "there must be padding for each axis of {}", x.type());
  for (int axis = 0; axis < x.rank(); ++axis) {
    require<ModelError>(interior[axis] >= 0, "the interior padding is negative");
    x = spread(x, axis, interior[axis] + 1, fill);
  }
  // Padding comes first, since a crop at one end may reach into what is added at the other.
  Shape before = to_shape(low);
  Shape after = to_shape(high);
  std::vector<op::Slice::Range> kept;
  for (int axis = 0; axis < x.rank(); ++axis) {
    kept.push_back({max(0, -before[axis]), before[axis] + x.size(axis) + after[axis]});
    before[axis] = max(0, before[axis]);
    after[axis] = max(0, after[axis]);
  }
  return slice(pad(x, before, after, fill), kept);
}

Results reverse_axes(const Call& call) {
  Value x = call[0];
  for (const int axis : call.axes("dimensions", x.rank())) x = reverse(x, axis);
  return x;
}

Results tuple_element(const Call& call) {
  const std::vector<Type>& items = call.operand_type(0).items;
  const int index = call.axis("index", static_cast<int>(items.size()));
  const Values parts = call.parts(0, 1);
  auto first = parts.begin();
  for (int i = 0; i < index; ++i) first += static_cast<ptrdiff_t>(items[i].count_parts());
  return Values(first, first + static_cast<ptrdiff_t>(items[index].count_parts()));
}

Results dimension_size(const Call& call) {
  const Value x = call.on_part(0)[0];
  return index_scalar(call.builder(), x.size(call.axis("dimension", x.rank())));
}

Results check_shapes(const Call& call) {
  const Value holds = sole_scalar({call[0]}, DType::kBool);
  require<ModelError>(call.builder().require_constant(holds)[0].bits() != 0, "{}",
                      call.word("error_message", "the sizes do not fit"));
  return Values();
}

Results identity(const Call& call) { return call.parts(); }
Results zero(const Call& call) { return call.builder().scalar(DType::kU32, 0); }

// With one device, a collective has only its own operands to gather.
Results alone(const Call& call) {
  require<UnsupportedError>(call.integers("replica_groups").size() <= 1, "it needs several devices");
  return call.parts();
}

constexpr int kMoves = Operator::kEachPart;
constexpr int kPasses = Operator::kElementwise | Operator::kAnyShapes;

constexpr auto kOperators = std::to_array<Operator>({
    {"constant", constant},
    {"chlo.constant", constant},
    {"arith.constant", constant},
    {"iota", [](const Call& call) { return iota(call, call.result_shape()); }},
    {"dynamic_iota", [](const Call& call) { return iota(call, to_shape(call.known_integers(0))); }},
    {"reshape", [](const Call& call) -> Results { return reshape(call[0], call.result_shape()); }, kMoves},
    {"dynamic_reshape", [](const Call& call) -> Results { return reshape(call[0], to_shape(call.known_integers(1))); },
     kMoves},
    {"broadcast",
     [](const Call& call) -> Results {
       return broadcast_to(call[0], joined(to_shape(call.integers("broadcast_sizes")), call[0].shape()));
     },
     kMoves},
    {"broadcast_in_dim", [](const Call& call) -> Results { return broadcast_in_dim(call, call.result_shape()); },
     kMoves},
    {"dynamic_broadcast_in_dim",
     [](const Call& call) -> Results { return broadcast_in_dim(call, to_shape(call.known_integers(1))); }, kMoves},
    {"transpose",
     [](const Call& call) -> Results { return arrange(call[0], call.axes("permutation", call[0].rank())); }, kMoves},
    {"reverse", reverse_axes, kMoves},
    {"concatenate",
     [](const Call& call) -> Results { return concat(call.operands(), call.axis("dimension", call[0].rank())); },
     kMoves},
    {"slice",
     [](const Call& call) -> Results {
       return cut(call[0], call.integers("start_indices"), call.integers("limit_indices"), call.integers("strides"));
     },
     kMoves},
    {"real_dynamic_slice",
     [](const Call& call) -> Results {
       return cut(call[0], call.known_integers(1), call.known_integers(2), call.known_integers(3));
     },
     kMoves},
    {"pad",
     [](const Call& call) -> Results {
       return surround(call[0], call[1], call.integers("edge_padding_low"), call.integers("edge_padding_high"),
                       call.integers("interior_padding"));
     },
     kMoves},
    {"dynamic_pad",
     [](const Call& call) -> Results {
       return surround(call[0], call[1], call.known_integers(2), call.known_integers(3), call.known_integers(4));
     },
     kMoves},
    {"get_dimension_size", dimension_size},
    {"@shape_assertion", check_shapes},

    {"tuple", identity, kPasses},
    {"get_tuple_element", tuple_element, kPasses},
    {"after_all", identity},
    {"create_token", identity},
    {"copy", identity, kPasses},
    {"optimization_barrier", identity, kPasses},
    {"replica_id", zero},
    {"partition_id", zero},
    {"all_gather", alone},
    {"all_reduce", alone},
    {"all_to_all", alone},
    {"reduce_scatter", alone},
    {"sdy.sharding_constraint", identity, kPasses},
    {"@Sharding", identity, kPasses},
    {"@LayoutConstraint", identity, kPasses},
    {"@annotate_device_placement", identity, kPasses},
});

}  // namespace

std::span<const Operator> shape_operators() { return kOperators; }

}  // namespace pumice::stablehlo

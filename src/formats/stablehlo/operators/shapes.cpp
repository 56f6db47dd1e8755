// Constants, and operators that rearrange elements. A dynamic form takes its sizes as operands.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

Literal elements_of(const OperationCall& call, const Attribute& value) {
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

Results constant(const OperationCall& call) {
  const Attribute& value = call.attribute("value");
  const Value elements = call.builder().constant(elements_of(call, value));
  const Shape shape = to_shape(value.type.shape);
  const auto shaped = [&](Value x) { return x.size(0) == 1 ? broadcast_to(reshape(x, {}), shape) : reshape(x, shape); };
  if (!value.type.is_complex()) return shaped(elements);
  const Size count = floor_div(elements.size(0), 2);
  return Complex{shaped(slice(elements, 0, {0, count, 2})), shaped(slice(elements, 0, {1, count, 2}))};
}

Results iota(const OperationCall& call, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  const int axis = call.axis("iota_dimension", rank);
  const Value counts = cast(along_axis(call.builder().iota(shape[axis]), axis, rank), call.result_type().dtype);
  if (!call.result_type().is_complex()) return broadcast_to(counts, shape);
  return Complex{broadcast_to(counts, shape), broadcast_to(scalar_like(counts, 0), shape)};
}

Value broadcast_in_dim(const OperationCall& call, const Shape& shape) {
  const Value x = call[0];
  const int rank = static_cast<int>(shape.size());
  const Axes targets = call.axes("broadcast_dimensions", rank);
  require<ModelError>(std::ssize(targets) == x.rank(), "{} dimensions are given for {}", targets.size(), x.type());
  Axes order = axis_range(0, x.rank());
  std::ranges::sort(order, {}, [&](int axis) { return targets[axis]; });
  for (int axis = 0; axis < x.rank(); ++axis) {
    require<ModelError>(call.builder().assume_broadcasts(x.size(axis), shape[targets[axis]]),
                        "{} cannot be broadcast to {}", x.type(), to_string(shape));
  }
  // An earlier broadcast is folded in, so that elementwise work sees through both.
  const Value source = x.as<op::Broadcast>() ? x.operand(0) : x;
  return broadcast_to(unsqueeze(arrange(source, order), other_axes(rank, targets)), shape);
}

Value surround(Value x, Value fill, Shape before, Shape after, const Integers& interior) {
  require<ModelError>(
      before.size() == x.shape().size() && after.size() == before.size() && interior.size() == before.size(),
      "there must be padding for each axis of {}", x.type());
  for (int axis = 0; axis < x.rank(); ++axis) {
    require<ModelError>(interior[axis] >= 0, "the interior padding is negative");
    x = spread(x, axis, interior[axis] + 1, fill);
  }
  // Padding comes first, since a crop at one end may reach into what is added at the other.
  std::vector<op::Slice::Range> kept;
  for (int axis = 0; axis < x.rank(); ++axis) {
    kept.push_back({max(0, -before[axis]), before[axis] + x.size(axis) + after[axis]});
    require<ModelError>(x.builder().assume_at_most(0, kept.back().count), "more is cropped than axis {} of {} has",
                        axis, x.type());
    before[axis] = max(0, before[axis]);
    after[axis] = max(0, after[axis]);
  }
  return slice(pad(x, before, after, fill), kept);
}

Results reverse_axes(const OperationCall& call) {
  Value x = call[0];
  for (const int axis : call.axes("dimensions", x.rank())) x = reverse(x, axis);
  return x;
}

Results tuple_element(const OperationCall& call) {
  const std::vector<Type>& items = call.operand_type(0).items;
  const int index = call.axis("index", static_cast<int>(items.size()));
  const Values parts = call.parts(0, 1);
  auto first = parts.begin();
  for (int i = 0; i < index; ++i) first += static_cast<ptrdiff_t>(items[i].count_parts());
  return Values(first, first + static_cast<ptrdiff_t>(items[index].count_parts()));
}

Results identity(const OperationCall& call) { return call.parts(); }
Results zero(const OperationCall& call) { return call.builder().scalar(DType::kU32, 0); }

// With one device, a collective has only its own operands to gather.
Results alone(const OperationCall& call) {
  require<UnsupportedError>(call.integers("replica_groups").size() <= 1, "it needs several devices");
  return call.parts();
}

constexpr int kMoves = Operator::kEachPart;
constexpr int kPasses = Operator::kElementwise | Operator::kAnyShapes;

constexpr auto kOperators = std::to_array<Operator>({
    {"constant", constant},
    {"chlo.constant", constant},
    {"arith.constant", constant},
    {"iota", [](const OperationCall& call) { return iota(call, call.result_shape()); }},
    {"dynamic_iota", [](const OperationCall& call) { return iota(call, call.known_shape(0)); }},
    {"reshape", [](const OperationCall& call) -> Results { return reshape(call[0], call.result_shape()); }, kMoves},
    {"dynamic_reshape", [](const OperationCall& call) -> Results { return reshape(call[0], call.known_shape(1)); },
     kMoves},
    {"broadcast",
     [](const OperationCall& call) -> Results {
       return broadcast_to(call[0], joined(to_shape(call.integers("broadcast_sizes")), call[0].shape()));
     },
     kMoves},
    {"broadcast_in_dim",
     [](const OperationCall& call) -> Results { return broadcast_in_dim(call, call.result_shape()); }, kMoves},
    {"dynamic_broadcast_in_dim",
     [](const OperationCall& call) -> Results { return broadcast_in_dim(call, call.known_shape(1)); }, kMoves},
    {"transpose",
     [](const OperationCall& call) -> Results { return arrange(call[0], call.axes("permutation", call[0].rank())); },
     kMoves},
    {"reverse", reverse_axes, kMoves},
    {"concatenate",
     [](const OperationCall& call) -> Results {
       return concat(call.operands(), call.axis("dimension", call[0].rank()));
     },
     kMoves},
    {"pad",
     [](const OperationCall& call) -> Results {
       return surround(call[0], call[1], to_shape(call.integers("edge_padding_low")),
                       to_shape(call.integers("edge_padding_high")), call.integers("interior_padding"));
     },
     kMoves},
    {"dynamic_pad",
     [](const OperationCall& call) -> Results {
       return surround(call[0], call[1], call.known_sizes(2), call.known_sizes(3), call.known_integers(4));
     },
     kMoves},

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

// One operation as its lowering sees it: operands, attributes and regions, each checked as it is asked for.
#include "formats/stablehlo/operation_call.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/check.hpp"
#include "graph/composites/math.hpp"

namespace pumice::stablehlo {
namespace {

using Kind = Attribute::Kind;

// No list has more than two numbers for each axis.
constexpr int64_t kLongestList = int64_t{2} * kMaxRank;

// Within these bounds, arithmetic on a few of them cannot overflow.
void require_in_range(int64_t value, std::string_view name) {
  require<ModelError>(value >= -kMaxElements && value <= kMaxElements, "{} is out of range for {}", value, name);
}

Integers in_range(Integers values, std::string_view name) {
  for (const int64_t value : values) require_in_range(value, name);
  return values;
}

void append_integers(const Attribute& attribute, std::string_view name, Integers& values) {
  if (attribute.kind == Kind::kInteger) return values.push_back(attribute.integer);
  if (attribute.kind == Kind::kList) {
    for (const Attribute& item : attribute.items) append_integers(item, name, values);
    return;
  }
  const int64_t count = element_count(to_shape(attribute.type.shape)).constant();
  if (!attribute.elements || is_float(attribute.type.dtype) || count > kLongestList)
    fail<ModelError>("{} must be a short list of integers", name);
  for (int64_t i = 0; i < count; ++i) values.push_back((*attribute.elements)[i % attribute.elements->size()].integer());
}

Value checked_list(Value list) {
  for (const Size& size : list.shape()) Builder::require_static(size);
  require<ModelError>(is_integer(list.dtype()) && is_at_most(element_count(list.shape()), kLongestList),
                      "an operand is {}, but must be a short list of integers", list.type());
  return list;
}

Shape sizes_in_range(Shape sizes) {
  for (const Size& size : sizes) require_in_range(size.addend(), "a size");
  return sizes;
}

Shape shape_from(Value list) {
  Builder& builder = list.builder();
  Shape shape = sizes_in_range(builder.require_sizes(checked_list(list)));
  for (const Size& size : shape) require<ModelError>(builder.assume_at_most(0, size), "the size {} is negative", size);
  return shape;
}

constexpr std::string_view kShapeOperands = "indices_of_shape_operands";

}  // namespace

OperationCall::OperationCall(const Scope& scope, const Operation& operation)
    : scope_(&scope), operation_(&operation), operand_count_(operation.operands.size()) {
  const Integers shapes = integers(kShapeOperands);
  while (operand_count_ > 0 && std::ranges::count(shapes, static_cast<int64_t>(operand_count_) - 1) > 0)
    --operand_count_;
}

OperationCall OperationCall::on_part(size_t part) const {
  OperationCall call = *this;
  call.part_ = part;
  return call;
}

const Type& OperationCall::operand_type(size_t index) const {
  require<ModelError>(index < operand_count(), "there are {} operands, which is too few", operand_count());
  return scope_->type_of(operation_->operands[index]);
}

Value OperationCall::operator[](size_t index) const {
  const Type& type = operand_type(index);
  require<ModelError>(type.kind != Type::Kind::kTuple, "operand {} must be a tensor", index);
  require<UnsupportedError>(!type.is_complex() || part_, "complex numbers are not supported here");
  return scope_->parts_of(operation_->operands[index])[type.is_complex() ? part_.value_or(0) : 0];
}

Values OperationCall::operands(size_t first, size_t end) const {
  Values values;
  for (size_t index = first; index < (end == SIZE_MAX ? operand_count() : end); ++index)
    values.push_back((*this)[index]);
  return values;
}

Values OperationCall::parts(size_t first, size_t end) const {
  end = std::min(end, operand_count());
  return scope_->parts_of(std::span(operation_->operands).first(end).subspan(std::min(first, end)));
}

Complex OperationCall::complex(size_t index) const {
  const Value real = on_part(0)[index];
  return {real,
          operand_type(index).is_complex() ? on_part(1)[index] : broadcast_to(scalar_like(real, 0), real.shape())};
}

Shape OperationCall::known_sizes(size_t index) const {
  return sizes_in_range(builder().require_sizes(checked_list((*this)[index])));
}

Shape OperationCall::known_shape(size_t index) const { return shape_from((*this)[index]); }

Integers OperationCall::known_integers(size_t index) const {
  return in_range(builder().require_constant(checked_list((*this)[index])).integers(), "a size");
}

const Type& OperationCall::result_type(size_t index) const {
  require<ModelError>(index < operation_->results.size(), "there are {} results, which is too few",
                      operation_->results.size());
  return scope_->type_of(operation_->results[index]);
}

Shape OperationCall::result_shape(size_t index) const {
  const Type& type = result_type(index);
  if (const Integers shapes = integers(kShapeOperands); index < shapes.size()) {
    const auto operand = static_cast<size_t>(shapes[index]);
    require<ModelError>(
        operand < operation_->operands.size() && scope_->parts_of(operation_->operands[operand]).size() == 1,
        "operand {} cannot give a shape", shapes[index]);
    return shape_from(scope_->parts_of(operation_->operands[operand])[0]);
  }
  require<ModelError>(std::ranges::count(type.shape, Type::kUnknownSize) == 0, "the result {} must have fixed sizes",
                      type);
  return to_shape(type.shape);
}

const Attribute& OperationCall::attribute(std::string_view name) const {
  const Attribute* found = find(name);
  if (!found) fail<ModelError>("the attribute {} is missing", name);
  return *found;
}

int64_t OperationCall::integer(std::string_view name, std::optional<int64_t> otherwise) const {
  return integers(name, 1, otherwise)[0];
}

int64_t OperationCall::setting(std::string_view name) const {
  for (const std::string_view group : {"mhlo.attributes", "mhlo.backend_config", "backend_config"}) {
    if (const Attribute* found = find(group) ? find(group)->find(name) : nullptr) return found->integer;
  }
  return integer(name);
}

double OperationCall::real(std::string_view name) const {
  require<ModelError>(attribute(name).kind == Kind::kReal, "{} must be a real number", name);
  return attribute(name).real;
}

std::string_view OperationCall::word(std::string_view name, std::optional<std::string_view> otherwise) const {
  if (otherwise && !find(name)) return *otherwise;
  require<ModelError>(attribute(name).kind == Kind::kWord, "{} must be a word", name);
  return attribute(name).word;
}

Integers OperationCall::integers(std::string_view name) const {
  Integers values;
  if (const Attribute* found = find(name)) append_integers(*found, name, values);
  return in_range(std::move(values), name);
}

Integers OperationCall::integers(std::string_view name, size_t count, std::optional<int64_t> otherwise) const {
  Integers values = integers(name);
  if (values.empty() && otherwise) values.assign(count, *otherwise);
  if (count > 0 && values.empty()) attribute(name);
  require<ModelError>(values.size() == count, "{} has {} numbers, but must have {}", name, values.size(), count);
  return values;
}

int OperationCall::axis(std::string_view name, int rank) const {
  const int64_t axis = integer(name);
  require<ModelError>(axis >= 0 && axis < rank, "{} is {}, but there are {} axes", name, axis, rank);
  return static_cast<int>(axis);
}

Axes OperationCall::axes(std::string_view name, int rank) const {
  const Integers values = integers(name);
  Axes axes(values.begin(), values.end());
  require<ModelError>(other_axes(rank, axes).size() + axes.size() == static_cast<size_t>(rank),
                      "{} is {}, but must name different axes of {}", name, axes, rank);
  return axes;
}

const Region& OperationCall::region(size_t index) const {
  require<ModelError>(index < operation_->regions.size(), "there are {} regions, which is too few",
                      operation_->regions.size());
  return operation_->regions[index];
}

const FunctionDef& OperationCall::function(std::string_view name) const {
  const ModuleDef& module = scope_->progress().module;
  const auto found = module.function_by_name.find(name);
  require<ModelError>(found != module.function_by_name.end(), "there is no function {:?}", name);
  return module.functions[found->second];
}

Values OperationCall::map(size_t region, const Values& arguments) const {
  Shape shape;
  for (const Value argument : arguments) shape = broadcast_shapes(builder(), shape, argument.shape());
  Values results = scope_->run(this->region(region), arguments, true);
  for (Value& result : results) result = broadcast_to(result, shape);
  return results;
}

Axes other_axes(int rank, const Axes& axes) {
  Axes others = axis_range(0, rank);
  std::erase_if(others, [&](int axis) { return std::ranges::count(axes, axis) > 0; });
  return others;
}

Axes chained(Axes first, const Axes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Value arrange(Value x, const Axes& permutation) {
  require<ModelError>(std::ranges::is_permutation(permutation, axis_range(0, x.rank())),
                      "{} does not name each axis of {} once", permutation, x.type());
  if (const auto* earlier = x.as<op::Transpose>())
    return arrange(x.operand(0), permuted(earlier->permutation, permutation));
  Axes moved = permutation;
  std::erase_if(moved, [&](int axis) { return x.shape()[axis] == 1; });
  return std::ranges::is_sorted(moved) ? reshape(x, permuted(x.shape(), permutation)) : transpose(x, permutation);
}

Value sole_scalar(const Values& parts, DType dtype) {
  require<ModelError>(parts.size() == 1 && parts[0].type() == TensorType{dtype, {}}, "one {} scalar is needed", dtype);
  return parts[0];
}

}  // namespace pumice::stablehlo

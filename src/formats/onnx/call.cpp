// One use of an operator, as its lowering sees it.
#include "formats/onnx/call.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "formats/onnx/scope.hpp"

namespace pumice::onnx {

Value tensor_of(const Item& item, std::string_view what) {
  require<ModelError>(!std::holds_alternative<std::monostate>(item), "{} is missing", what);
  require<ModelError>(std::holds_alternative<Value>(item), "{} is a sequence, but must be a tensor", what);
  return std::get<Value>(item);
}

Call::Call(const Scope& scope, const NodeDef& node) : scope_(scope), node_(node) {
  for (const std::string& name : node.inputs) inputs_.push_back(name.empty() ? Item() : scope.find(name));
}

Builder& Call::builder() const { return scope_.builder(); }
int64_t Call::opset() const { return scope_.opset(node_.domain); }

const Item& Call::item(size_t index) const {
  require<ModelError>(has(index), "input {} is missing", index);
  return inputs_[index];
}

Value Call::operator[](size_t index) const {
  const auto* value = std::get_if<Value>(&item(index));
  if (!value) fail<ModelError>("input {} is a sequence, but must be a tensor", index);
  return *value;
}

std::optional<Value> Call::optional(size_t index) const {
  return has(index) ? std::optional((*this)[index]) : std::nullopt;
}

Value Call::ranked(size_t index, int rank) const {
  const Value x = (*this)[index];
  require<ModelError>(x.rank() == rank, "input {} is {}, but must have rank {}", index, x.type(), rank);
  return x;
}

Value Call::scalar(size_t index) const {
  const Value x = (*this)[index];
  require<ModelError>(builder().assume_equal(element_count(x.shape()), 1), "input {} is {}, but must have one element",
                      index, x.type());
  return reshape(x, {});
}

const Sequence& Call::sequence(size_t index) const {
  const auto* values = std::get_if<Sequence>(&item(index));
  if (!values) fail<ModelError>("input {} is a tensor, but must be a sequence", index);
  return *values;
}

std::vector<Value> Call::tensors() const {
  std::vector<Value> values{(*this)[0]};
  for (size_t index = 1; index < inputs_.size(); ++index) values.push_back((*this)[index]);
  return values;
}

std::vector<Size> Call::sizes(size_t index) const {
  constexpr int64_t kMaxCount = 65536;
  const Value x = (*this)[index];
  require<ModelError>(element_count(x.shape()).bounds().low <= kMaxCount,
                      "input {} is {}, which is too long for sizes or axes", index, x.type());
  return builder().require_sizes(x);
}

std::optional<std::vector<Size>> Call::moved_list(std::string_view name, int since, size_t index) const {
  // A model whose version was raised by hand has the list in the wrong place, where it must not be overlooked.
  require<ModelError>(opset() < since ? !has(index) : !attribute(name),
                      "{:?} is an attribute before opset {} and an input from then on, and the model has opset {}",
                      name, since, opset());
  if (has(index)) return sizes(index);
  return attribute(name) ? std::optional(to_shape(integers(name))) : std::nullopt;
}

size_t Call::output_count() const { return node_.outputs.size(); }
bool Call::is_used(size_t output) const { return output < output_count() && !node_.outputs[output].empty(); }

const Attribute* Call::attribute(std::string_view name) const {
  const auto found = std::ranges::find(node_.attributes, name, &Attribute::name);
  if (found == node_.attributes.end()) return nullptr;
  const auto* reference = std::get_if<Attribute::Reference>(&found->value);
  return reference ? scope_.function_attribute(reference->name) : &*found;
}

template <typename T>
T Call::get(std::string_view name, std::optional<T> fallback, std::string_view kind) const {
  if (const Attribute* found = attribute(name)) {
    require<ModelError>(std::holds_alternative<T>(found->value), "the attribute {:?} must be {}", name, kind);
    return std::get<T>(found->value);
  }
  if (!fallback) fail<ModelError>("the attribute {:?} is missing", name);
  return std::move(*fallback);
}

int64_t Call::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return get(name, fallback, "an integer");
}
double Call::real(std::string_view name, std::optional<double> fallback) const {
  return get(name, fallback, "a float");
}
std::string Call::text(std::string_view name, std::optional<std::string> fallback) const {
  return get(name, std::move(fallback), "a string");
}
Integers Call::integers(std::string_view name, std::optional<Integers> fallback) const {
  return get(name, std::move(fallback), "a list of integers");
}
std::vector<double> Call::reals(std::string_view name, std::optional<std::vector<double>> fallback) const {
  return get(name, std::move(fallback), "a list of floats");
}
std::vector<std::string> Call::texts(std::string_view name, std::vector<std::string> fallback) const {
  return get(name, std::optional(std::move(fallback)), "a list of strings");
}
Literal Call::literal(std::string_view name) const { return get<Literal>(name, {}, "a tensor"); }

const GraphDef& Call::graph(std::string_view name) const {
  const GraphDef& graph = *get<std::shared_ptr<const GraphDef>>(name, {}, "a graph");
  const std::vector<const GraphDef*> own = node_.subgraphs();
  require<UnsupportedError>(std::ranges::find(own, &graph) != own.end(),
                            "a graph is passed to a function as an attribute");
  return graph;
}

DType Call::dtype(std::string_view name, std::optional<DType> fallback) const {
  if (fallback && integer(name, 0) == 0) return *fallback;
  const std::optional<DType> dtype = dtype_from_code(integer(name));
  if (!dtype) fail<UnsupportedError>("the element type {} is not supported", type_name_from_code(integer(name)));
  return *dtype;
}

std::string_view Call::choice(std::string_view name, std::initializer_list<std::string_view> options) const {
  const std::string chosen = text(name, std::string(*options.begin()));
  const auto* found = std::ranges::find(options, chosen);
  require<UnsupportedError>(found != options.end(), "{}={:?} is not supported", name, chosen);
  return *found;
}

Axes checked_axes(const std::vector<Size>& axes, int rank) {
  Axes result;
  for (const Size& size : axes) {
    const int64_t axis = Builder::require_static(size);
    require<ModelError>(axis >= -rank && axis < rank, "axis {} is out of range for rank {}", axis, rank);
    result.push_back(static_cast<int>(axis < 0 ? axis + rank : axis));
    require<ModelError>(std::ranges::count(result, result.back()) == 1, "axis {} is named twice", axis);
  }
  return result;
}

}  // namespace pumice::onnx

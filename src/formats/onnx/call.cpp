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

Call::Call(const Scope& scope, const NodeDef& node) : Attributes(node, scope.frame()), scope_(scope) {
  for (const std::string& name : node.inputs) inputs_.push_back(name.empty() ? Item() : scope.find(name));
}

Builder& Call::builder() const { return scope_.builder(); }
int64_t Call::opset() const { return scope_.opset(node().domain); }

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

Value Call::short_list(size_t index) const {
  constexpr int64_t kMaxCount = 65536;
  const Value x = (*this)[index];
  require<ModelError>(element_count(x.shape()).bounds().low <= kMaxCount,
                      "input {} is {}, which is too long for sizes, scales or axes", index, x.type());
  return x;
}

std::optional<std::vector<Size>> Call::moved_list(std::string_view name, int since, size_t index) const {
  // A model whose version was raised by hand has the list in the wrong place, where it must not be overlooked.
  require<ModelError>(opset() < since ? !has(index) : !attribute(name),
                      "{:?} is an attribute before opset {} and an input from then on, and the model has opset {}",
                      name, since, opset());
  if (has(index)) return sizes(index);
  return attribute(name) ? std::optional(to_shape(integers(name))) : std::nullopt;
}

size_t Call::output_count() const { return node().outputs.size(); }
bool Call::is_used(size_t output) const { return output < output_count() && !node().outputs[output].empty(); }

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

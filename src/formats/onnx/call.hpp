// One use of an operator, as its lowering sees it: inputs and attributes, each checked as it is read.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "formats/onnx/attributes.hpp"
#include "graph/operators.hpp"

namespace pumice::onnx {

class Scope;

/// Sequences exist only while importing, so their lengths must be known then.
using Sequence = std::vector<Value>;

/// What a name stands for. Nothing is an input that was left out, or an optional that is empty.
using Item = std::variant<std::monostate, Value, Sequence>;
using Items = std::vector<Item>;

/// Throws ModelError, which starts with `what`, if the item is not a tensor.
Value tensor_of(const Item& item, std::string_view what);

class Call : public Attributes {
 public:
  Call(const Scope& scope, const NodeDef& node);

  /// The same node, for an operator that is another one on other inputs.
  Call with_inputs(Items inputs) const {
    Call call = *this;
    call.inputs_ = std::move(inputs);
    return call;
  }

  const Scope& scope() const { return scope_; }
  Builder& builder() const;
  /// The version of the operator's domain that the model uses.
  int64_t opset() const;

  // Inputs

  const Items& items() const { return inputs_; }
  bool has(size_t index) const { return index < inputs_.size() && inputs_[index].index() != 0; }
  const Item& item(size_t index) const;
  Value operator[](size_t index) const;
  std::optional<Value> optional(size_t index) const;
  /// An input that must have this rank.
  Value ranked(size_t index, int rank) const;
  /// An input of one element, as a scalar.
  Value scalar(size_t index) const;
  const Sequence& sequence(size_t index) const;
  /// All inputs, of which there must be one at least.
  std::vector<Value> tensors() const;

  /// The elements of an integer input, which may be symbolic.
  std::vector<Size> sizes(size_t index) const { return builder().require_sizes(short_list(index)); }
  Size size(size_t index) const { return builder().require_sizes(scalar(index))[0]; }
  /// The elements of a short input, which must be known now.
  Literal constant(size_t index) const { return builder().require_constant(short_list(index)); }
  double constant_real(size_t index) const { return builder().require_constant(scalar(index))[0].real(); }
  int64_t constant_integer(size_t index) const { return Builder::require_static(size(index)); }

  /// A list that is the attribute `name` before version `since`, and input `index` from then on.
  std::optional<std::vector<Size>> moved_list(std::string_view name, int since, size_t index) const;

  // Outputs

  size_t output_count() const;
  bool is_used(size_t output) const;

  /// An integer attribute, as an axis of `x`.
  int axis(Value x, std::optional<int64_t> fallback, std::string_view name = "axis") const {
    return x.axis(integer(name, fallback));
  }

 private:
  Value short_list(size_t index) const;

  const Scope& scope_;
  Items inputs_;
};

/// Axes of a tensor of rank `rank`, counted from the start. Throws ModelError if one is out of range or named twice.
Axes checked_axes(const std::vector<Size>& axes, int rank);

}  // namespace pumice::onnx

// A model's declared inputs, and the checking of a call against them.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "execute/call.hpp"
#include "graph/literal.hpp"
#include "pumice/model.hpp"

namespace pumice::model {

using execute::InputValue;

DType dtype_of(const InputValue& value);
const std::vector<int64_t>& shape_of(const InputValue& value);
/// A copy in host memory.
Literal to_literal(const InputValue& value);

/// Replaces named dimensions by the sizes in `dims`.
std::vector<TensorInfo> with_fixed_dims(std::vector<TensorInfo> tensors, const std::map<std::string, int64_t>& dims);

/// Throws InputError if `dims` has a name that no input has, or a size that is out of range.
void check_dims(std::span<const TensorInfo> inputs, const std::map<std::string, int64_t>& dims);

/// Throws InputError for a wrong type or shape.
void check_value(const TensorInfo& declared, const InputValue& value);

/// The call's values in the order of `declared`. Throws InputError for a wrong name, type or shape.
std::vector<const InputValue*> match_inputs(std::span<const TensorInfo> declared, const std::vector<Input>& given);

/// Throws InputError for shapes that suit their declarations, but that the model refused for this cause. The message
/// starts with the input at fault, if the declarations show which that is.
[[noreturn]] void refuse_inputs(std::span<const TensorInfo> declared, std::span<const std::vector<int64_t>> shapes,
                                std::string_view cause);

/// `"a", "b"`, for anything with names.
std::string quoted_names(const auto& items) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "\"" : ", \"") + item.name + '"';
  return text.empty() ? "none" : text;
}

}  // namespace pumice::model

// What images and sounds have in common as inputs: their options, and which axis of an input is which.
#include "cli/media.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>

#include "base/check.hpp"

namespace pumice::cli {

std::optional<int64_t> fixed_size(const Dimension& dimension) {
  const auto* size = std::get_if<int64_t>(&dimension);
  return size != nullptr ? std::optional(*size) : std::nullopt;
}

Layout::Layout(std::string letters, const TensorInfo& input, std::string_view required)
    : letters_(std::move(letters)), input_(input) {
  for (char& letter : letters_) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  const auto stands_once = [&](char letter) { return std::ranges::count(letters_, letter) == 1; };
  const bool has_others = letters_.find_first_not_of(fmt::format("NC{}", required)) != std::string::npos;
  require<InputError>(
      std::ranges::all_of(required, stands_once) && std::ranges::count(letters_, 'C') < 2 && !has_others,
      "--layout {} does not suit this file: it needs the letters {}, and may have one C and any N", letters_, required);
  if (!input.shape) return;
  require<InputError>(input.shape->size() == letters_.size(), "--layout {} has {} axes, but the model takes {}",
                      letters_, letters_.size(), describe_type(input));
  for (size_t axis = 0; axis < letters_.size(); ++axis) {
    const int64_t size = fixed_size((*input.shape)[axis]).value_or(1);
    require<InputError>(letters_[axis] == 'N' ? size == 1 : size > 0,
                        "the model takes {}, which in the layout {} is not the shape of one file", describe_type(input),
                        letters_);
  }
}

std::optional<int64_t> Layout::size(char letter) const {
  const size_t axis = letters_.find(letter);
  if (axis == std::string::npos) return 1;
  return input_.shape ? fixed_size((*input_.shape)[axis]) : std::nullopt;
}

formats::Tensor Layout::arrange(std::span<const float> values, std::string_view order,
                                std::vector<int64_t> sizes) const {
  formats::Tensor tensor{.name = input_.name, .shape = std::vector<int64_t>(letters_.size(), 1)};
  std::vector<int64_t> strides(sizes.size());  // in the tensor, of each axis of the values
  int64_t stride = 1;
  for (size_t axis = letters_.size(); axis-- > 0;) {
    const size_t from = order.find(letters_[axis]);
    if (from == std::string_view::npos) continue;
    tensor.shape[axis] = sizes[from];
    strides[from] = stride;
    stride *= sizes[from];
  }

  tensor.bytes.resize(values.size_bytes());
  const bool rounds = is_integer(input_.dtype) || input_.dtype == DType::kBool;
  std::vector<int64_t> index(sizes.size());
  int64_t place = 0;
  for (const float value : values) {
    const float element = rounds ? std::nearbyint(value) : value;
    std::memcpy(&tensor.bytes[place * sizeof element], &element, sizeof element);
    for (size_t axis = sizes.size(); axis-- > 0;) {
      place += strides[axis];
      if (++index[axis] < sizes[axis]) break;
      place -= strides[axis] * sizes[axis];
      index[axis] = 0;
    }
  }
  return formats::convert(std::move(tensor), input_.dtype);
}

}  // namespace pumice::cli

// Showing names, tables and tensors to people.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/tensors/tensor.hpp"

namespace pumice::cli {

enum class Newlines : uint8_t { kEscape, kKeep };

/// Spells out control characters, so that a name from a model cannot steer the terminal.
std::string printable(std::string_view text, Newlines newlines = Newlines::kEscape);

using Rows = std::vector<std::vector<std::string>>;

/// One line for each row, with aligned columns.
std::string table(const Rows& rows);

/// "1.5 MiB"
std::string byte_size(uint64_t bytes);

/// "f32[1,10]"
std::string type_of(const formats::Tensor& tensor);

/// The elements in nested brackets, indented. Of a large tensor, the edges and a summary.
std::string elements_of(const formats::Tensor& tensor);

}  // namespace pumice::cli

// Showing names and tables to people.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pumice {

enum class Newlines : uint8_t { kEscape, kKeep };

/// Spells out control characters, so that a name from a model cannot steer the terminal.
std::string printable(std::string_view text, Newlines newlines = Newlines::kEscape);

using Rows = std::vector<std::vector<std::string>>;

/// One line for each row, with aligned columns: to the right where `alignments` has a '>', and else to the left.
std::string table(const Rows& rows, std::string_view alignments = "");

}  // namespace pumice

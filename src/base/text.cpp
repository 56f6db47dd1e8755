// Showing names and tables to people.
#include "base/text.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace pumice {

std::string printable(std::string_view text, Newlines newlines) {
  std::string result;
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    const bool is_control = (code < ' ' || code == 0x7f) && (code != '\n' || newlines == Newlines::kEscape);
    result += is_control ? fmt::format("\\x{:02x}", code) : std::string(1, character);
  }
  return result;
}

std::string table(const Rows& rows, std::string_view alignments) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], printable(row[column]).size());
    }
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string cell = printable(row[column]);
      const bool is_right = column < alignments.size() && alignments[column] == '>';
      text += is_right ? fmt::format("{:>{}}  ", cell, widths[column]) : fmt::format("{:{}}  ", cell, widths[column]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace pumice

// The table of ONNX operators, and the page of the manual that is made from it.
#include "formats/onnx/operator_table.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

namespace pumice::onnx {
namespace {

constexpr std::string_view kMarker = "<!-- The rest is generated: PUMICE_UPDATE_DOCS=1 build/tests/formats_test -->\n";

std::string wrapped(const std::vector<std::string_view>& names) {
  constexpr size_t kWidth = 120;
  std::string text;
  size_t line_start = 0;
  for (const std::string_view name : names) {
    const bool fits = text.size() - line_start + name.size() + 3 <= kWidth;
    if (!text.empty()) text += fits ? ", " : ",\n";
    if (!fits) line_start = text.size();
    text += name;
  }
  return text;
}

std::string listing() {
  std::string text = fmt::format("\nStandard operators have the meaning of each opset from 1 to {}.\n", kNewestOpset);
  for (const auto& [title, operators] : operator_table()) {
    std::vector<std::string_view> names;
    std::string limits;
    for (const Operator& entry : operators) {
      names.push_back(entry.name());
      if (!entry.limits().empty()) limits += fmt::format("- {}: {}.\n", entry.name(), entry.limits());
    }
    text += fmt::format("\n### {}\n\n{}\n{}{}", title, wrapped(names), limits.empty() ? "" : "\n", limits);
  }
  return text;
}

TEST(OperatorTable, NamesEachOperatorOnce) {
  std::set<std::string_view> names;
  for (const OperatorSection& section : operator_table()) {
    for (const Operator& entry : section.operators) {
      EXPECT_TRUE(names.insert(entry.name()).second) << entry.name();
      EXPECT_EQ(find_operator(entry.name()), &entry);
    }
  }
}

TEST(OperatorTable, IsWhatTheManualLists) {
  const std::filesystem::path path = std::filesystem::path(PUMICE_SOURCE_DIR) / "docs/operators.md";
  std::stringstream stream;
  stream << std::ifstream(path).rdbuf();
  const std::string page = stream.str();
  ASSERT_NE(page.find(kMarker), std::string::npos);
  const std::string current = page.substr(0, page.find(kMarker) + kMarker.size()) + listing();
  if (std::getenv("PUMICE_UPDATE_DOCS")) std::ofstream(path) << current;
  EXPECT_EQ(page, current);
}

}  // namespace
}  // namespace pumice::onnx

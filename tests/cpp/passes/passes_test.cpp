// Each pass, on the cases of the file that is named for it in cases/. A case is
//
//     === what it shows
//     the graph before
//     ---
//     the graph after, or the word "unchanged"
//
// in the syntax of graph/parse.hpp. Both graphs are also run, so that a wrong "after" cannot be accepted by mistake.
#include "passes/passes.hpp"

#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <functional>
#include <map>

#include "execute/cpu_evaluator.hpp"
#include "graph/parse.hpp"
#include "graph/print.hpp"
#include "graph/verify.hpp"
#include "passes/cut_at_reads.hpp"

namespace pumice::passes {
namespace {

using Pass = Graph (*)(Graph, const Context&);

constexpr auto kPasses = std::to_array<std::pair<std::string_view, Pass>>({
    {"drop_unused_rows", drop_unused_rows},
    {"eliminate_common_subexpressions", eliminate_common_subexpressions},
    {"eliminate_dead_code", [](Graph graph, const Context&) { return eliminate_dead_code(std::move(graph)); }},
    {"find_attention_bounds", find_attention_bounds},
    {"fold_constants", fold_constants},
    {"fold_into_convolutions", fold_into_convolutions},
    {"hoist_from_loops", hoist_from_loops},
    {"keep_constants_packed", keep_constants_packed},
    {"lower_attention", lower_attention},
    {"lower_recurrences", lower_recurrences},
    {"make_channels_last", make_channels_last},
    {"raise_attention", raise_attention},
    {"shrink_uniform_operands", shrink_uniform_operands},
    {"simplify_concatenations", simplify_concatenations},
    {"split_gated_projections", split_gated_projections},
    {"swap_transposed_matmuls", swap_transposed_matmuls},
    {"split_long_reductions", split_long_reductions},
});

struct Case {
  std::string pass;
  std::string name;
  std::string before = {};
  std::string after = {};

  bool is_unchanged() const { return after.starts_with("unchanged"); }
};

void PrintTo(const Case& test, std::ostream* out) { *out << test.name; }  // NOLINT(readability-identifier-naming)

std::vector<Case> cases_of(const std::string& pass) {
  std::ifstream file(PUMICE_SOURCE_DIR "/tests/cpp/passes/cases/" + pass + ".txt");
  std::vector<Case> cases;
  std::string* part = nullptr;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("=== ")) {
      part = &cases.emplace_back(pass, line.substr(4)).before;
    } else if (line == "---") {
      part = &cases.back().after;
    } else if (part && !line.empty()) {
      *part += line + '\n';
    }
  }
  return cases;
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const auto& [name, pass] : kPasses) std::ranges::move(cases_of(std::string(name)), std::back_inserter(cases));
  return cases;
}

std::string test_name(const testing::TestParamInfo<Case>& info) {
  std::string name = info.param.pass + "__" + info.param.name;
  std::ranges::replace_if(name, [](unsigned char character) { return std::isalnum(character) == 0; }, '_');
  return name;
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

// The results with 5 and 3 for the symbols, and numbers of both signs for the parameters.
std::vector<Literal> results_of(const Graph& symbolic) {
  Graph graph = parse_graph(replaced(replaced(to_string(symbolic), "s0", "5"), "s1", "3"));
  for (size_t index = 0; index < graph.parameter_count; ++index) {
    const auto& [dtype, shape] = graph.parameter_type(index);
    std::vector<double> values(element_count(shape).constant());
    for (size_t i = 0; i < values.size(); ++i) values[i] = 2 * std::sin(static_cast<double>(7 * i + index + 1));
    if (dtype == DType::kBool) std::ranges::transform(values, values.begin(), [](double x) { return x > -1 ? 1 : 0; });
    graph.nodes[index].primitive = op::Constant{Literal::of_reals(dtype, to_constants(shape), values)};
  }
  for (size_t index = 0; index < graph.nodes.size(); ++index) {  // since the text leaves out their elements
    if (symbolic.nodes[index].as<op::Constant>()) graph.nodes[index] = symbolic.nodes[index];
  }
  graph.parameter_count = 0;
  return execute::CpuEvaluator().evaluate(graph);
}

void expect_same_results(const Graph& before, const Graph& after) {
  const std::vector<Literal> expected = results_of(before);
  const std::vector<Literal> results = results_of(after);
  ASSERT_EQ(results.size(), expected.size());
  for (size_t result = 0; result < results.size(); ++result) {
    ASSERT_EQ(results[result].shape(), expected[result].shape());
    for (size_t i = 0; i < results[result].size(); ++i) {
      const double wanted = expected[result][i].real();
      ASSERT_NEAR(results[result][i].real(), wanted, 1e-4 * (1 + std::abs(wanted))) << "element " << i;
    }
  }
}

// C++ leaves open which argument of a call is built first, so the order of a pass's nodes depends on the compiler. This
// puts them in the order that a walk from the results finds them, with the unused ones last.
Graph in_canonical_order(const Graph& graph) {
  Graph sorted = graph;
  sorted.nodes.clear();
  std::map<uint32_t, uint32_t> new_index;
  const std::function<uint32_t(uint32_t)> place = [&](uint32_t index) {
    if (!new_index.contains(index)) {
      Node node = graph.nodes[index];
      for (Ref& operand : node.operands) operand.node = place(operand.node);
      for (Graph& region : node.regions) region = in_canonical_order(region);
      new_index[index] = sorted.nodes.size();
      sorted.nodes.push_back(std::move(node));
    }
    return new_index[index];
  };
  for (uint32_t index = 0; index < graph.parameter_count; ++index) place(index);
  for (Ref& result : sorted.results) result.node = place(result.node);
  for (uint32_t index = 0; index < graph.nodes.size(); ++index) place(index);
  return sorted;
}

class PassTest : public testing::TestWithParam<Case> {};

TEST_P(PassTest, GivesTheGraphAfter) {
  const Case& test = GetParam();
  const Graph before = parse_graph(test.before);
  const execute::CpuEvaluator evaluator;
  std::vector<Guard> guards;
  const Pass pass = std::ranges::find(kPasses, test.pass, &std::pair<std::string_view, Pass>::first)->second;
  Graph after = pass(before, {evaluator, guards});
  if (test.pass != "eliminate_dead_code") after = eliminate_dead_code(std::move(after));  // as the pipeline does
  verify(after);
  expect_same_results(before, after);
  after.guards = guards;
  const std::string text = to_string(in_canonical_order(after));
  const Graph expected = test.is_unchanged() ? before : parse_graph(test.after);
  EXPECT_EQ(text, to_string(in_canonical_order(expected))) << "the pass gives\n" << text;
}

INSTANTIATE_TEST_SUITE_P(, PassTest, testing::ValuesIn(all_cases()), test_name);

class CutAtReadsTest : public testing::TestWithParam<Case> {};

// Each subgraph is shown with the tensors that it takes, and the symbols that are read after it.
TEST_P(CutAtReadsTest, GivesTheSubgraphs) {
  const Case& test = GetParam();
  const Function before = parse_function(test.before);
  const std::vector<Subgraph> subgraphs = cut_at_reads(before, execute::CpuEvaluator());
  std::string text;
  for (const Subgraph& subgraph : subgraphs) {
    verify(subgraph.function);
    if (subgraphs.size() > 1) text += fmt::format("// takes {}, reads {}\n", subgraph.inputs, subgraph.reads);
    text += to_string(subgraph.function);
  }
  EXPECT_EQ(text, test.is_unchanged() ? to_string(before) : test.after) << "the pass gives\n" << text;
}

INSTANTIATE_TEST_SUITE_P(, CutAtReadsTest, testing::ValuesIn(cases_of("cut_at_reads")), test_name);

TEST(Passes, EachHasACaseThatItChangesAndOneThatItLeavesAlone) {
  std::vector<std::string> passes = {"cut_at_reads"};
  std::ifstream header(PUMICE_SOURCE_DIR "/src/passes/passes.hpp");
  for (std::string line; std::getline(header, line);) {
    if (line.starts_with("Graph ")) passes.push_back(line.substr(6, line.find('(') - 6));
  }
  EXPECT_EQ(passes.size(), kPasses.size() + 1);
  for (const std::string& pass : passes) {
    const std::vector<Case> cases = cases_of(pass);
    EXPECT_TRUE(std::ranges::any_of(cases, &Case::is_unchanged)) << pass;
    EXPECT_FALSE(std::ranges::all_of(cases, &Case::is_unchanged)) << pass;
  }
}

}  // namespace
}  // namespace pumice::passes

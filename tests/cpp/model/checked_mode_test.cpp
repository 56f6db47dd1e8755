// Faults planted in a plan, which the checked mode must catch on every driver.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "execute/cpu_evaluator.hpp"
#include "execute/executable.hpp"
#include "graph/operators.hpp"
#include "plan/checks.hpp"
#include "plan/fusion.hpp"
#include "pumice/errors.hpp"
#include "turns.hpp"

namespace pumice::model {
namespace {

// The call is shorter than the capacity of its tensors, so the out-of-bounds accesses land in their own memory.
constexpr int64_t kLength = 5;
constexpr int64_t kCapacity = 32;

class CheckedMode : public testing::OnEachDriver {
 protected:
  /// Computes -|x| in two steps, after `plant` has had its way with the first.
  std::vector<float> run(const std::function<void(plan::Step&)>& plant) {
    const execute::CpuEvaluator evaluator;
    std::vector<Guard> guards;
    Builder builder(evaluator, guards);
    const Value x = builder.parameter({DType::kF32, {Size::symbol(0)}});
    builder.set_node_name("culprit");
    const Value magnitude = abs(x);
    builder.set_node_name("bystander");
    const Value negated = -magnitude;

    const std::string uri = device().info().uri;
    compile::Compiler compiler(get_device(uri.substr(0, uri.find('?')) + "?checked=1&fusion=0"));
    const auto graph = std::make_shared<compile::CompiledGraph>(compiler, passes::Subgraph{});
    graph->plan = plan::fuse({.symbol_count = 1, .body = std::move(builder).finish({negated})}, compiler.target());
    graph->outlook.limits = {kCapacity};
    plant(graph->plan.segments[0][0]);
    plan::add_checks(graph->plan);
    const std::vector<float> numbers{1, -2, 3, -4, 5};
    const std::variant<HostView, Array> input = HostView(std::span(numbers), {kLength});
    return execute::Executable(graph).run({std::array{&input}, std::array{kLength}}).at(0).to_vector<float>();
  }

  std::string complaint_about(const std::function<void(plan::Step&)>& plant) {
    try {
      run(plant);
    } catch (const Error& error) {
      return error.what();
    }
    return "none";
  }
};

TEST_P(CheckedMode, LetsASoundPlanRun) {
  EXPECT_EQ(run([](plan::Step&) {}), (std::vector<float>{-1, -2, -3, -4, -5}));
}

TEST_P(CheckedMode, NamesTheNodeThatWritesOutOfBounds) {
  for (const int shift : {1, -1}) {
    EXPECT_EQ(complaint_about([&](plan::Step& step) { step.stores[0].to.layout.offset = shift; }),
              "node \"culprit\" wrote outside a tensor");
  }
}

TEST_P(CheckedMode, NamesTheNodeThatReadsOutOfBounds) {
  const auto shift_load = [](plan::Step& step) {
    std::get<plan::body::Load>(step.body[0].kind).from.layout.offset = 1;
  };
  EXPECT_EQ(complaint_about(shift_load), "node \"culprit\" read outside a tensor");
}

TEST_P(CheckedMode, ShowsPoisonWhereNothingWasWritten) {
  const std::vector<float> results = run([](plan::Step& step) {
    step.columns = 2;
    step.stores[0].to.layout = std::get<plan::body::Load>(step.body[0].kind).from.layout = plan::Layout::dense({1, 2});
  });
  EXPECT_EQ(results[1], -2);
  EXPECT_TRUE(std::all_of(results.begin() + 2, results.end(), [](float result) { return std::isnan(result); }));
}

INSTANTIATE_TEST_SUITE_P(Drivers, CheckedMode, testing::drivers());

}  // namespace
}  // namespace pumice::model

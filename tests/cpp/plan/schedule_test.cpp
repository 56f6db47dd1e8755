// Waves and arenas, on a graph of several chains of products.
#include "plan/schedule.hpp"

#include <gtest/gtest.h>

#include "graph/operators.hpp"
#include "plan/fusion.hpp"
#include "pumice/errors.hpp"

namespace pumice::plan {
namespace {

constexpr int kChains = 3;
constexpr int kLength = 6;
constexpr uint64_t kMatrixBytes = sizeof(float) * 16 * 16;

class NoEvaluator final : public Evaluator {
  std::vector<Literal> evaluate(const Graph& /*graph*/) const override { throw Error("nothing should be evaluated"); }
};

Schedule schedule_chains(const Target& target) {
  const NoEvaluator evaluator;
  std::vector<Guard> guards;
  Builder builder(evaluator, guards);
  const Value x = builder.parameter({DType::kF32, {16, 16}});
  std::vector<Value> ends(kChains, x);
  for (Value& end : ends) {
    for (int i = 0; i < kLength; ++i) end = matmul(end, x);
  }
  const Plan plan = fuse({.body = std::move(builder).finish(ends)}, target);
  return schedule(plan, {std::vector<Kernel>(plan.segments[0].size())}, {}, target);
}

TEST(Schedule, ChainsShareBarriersAndReuseMemory) {
  const Schedule result = schedule_chains({.kind = Target::Kind::kVulkan});
  EXPECT_EQ(result.waves[0].size(), kLength);
  EXPECT_EQ(result.arenas, std::vector{kMatrixBytes * 2 * kChains});
}

TEST(Schedule, ArenasAreCutToTheDevicesLimit) {
  const Schedule result = schedule_chains({.kind = Target::Kind::kVulkan, .max_buffer_bytes = 4 * kMatrixBytes});
  EXPECT_EQ(result.arenas, (std::vector{4 * kMatrixBytes, 2 * kMatrixBytes}));
}

}  // namespace
}  // namespace pumice::plan

// Waves and arenas, on a graph of several chains of matmuls.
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
  return schedule(plan, {std::vector<uint64_t>(plan.segments[0].size())}, {}, target);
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

TEST(Schedule, ASerialDeviceFinishesABranchThatFreesLargeTensors) {
  constexpr int64_t kSide = 1024;
  const NoEvaluator evaluator;
  std::vector<Guard> guards;
  Builder builder(evaluator, guards);
  const Value x = builder.parameter({DType::kF32, {kSide, kSide}});
  const Value column = builder.parameter({DType::kF32, {kSide, 1}});
  std::vector<Value> ends;
  for (int branch = 0; branch < kChains; ++branch) ends.push_back(builder.parameter({DType::kF32, {kSide, kSide}}));
  for (Value& end : ends) end = matmul(matmul(x, end), column);
  const Target target{.is_serial = true};
  const Plan plan = fuse({.body = std::move(builder).finish(ends)}, target);
  const Schedule result = schedule(plan, {std::vector<uint64_t>(plan.segments[0].size())}, {}, target);
  EXPECT_EQ(result.waves[0].size(), 2 * kChains);
  EXPECT_EQ(result.arenas, std::vector<uint64_t>{sizeof(float) * kSide * kSide});
}

}  // namespace
}  // namespace pumice::plan

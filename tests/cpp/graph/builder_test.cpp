// The builder, the verifier and the printer.
#include <gtest/gtest.h>

#include "graph/operators.hpp"
#include "graph/print.hpp"
#include "graph/source.hpp"
#include "graph/verify.hpp"

namespace pumice {
namespace {

class NoEvaluator final : public Evaluator {
  std::vector<Literal> evaluate(const Graph& /*graph*/) const override { throw Error("nothing should be evaluated"); }
};

struct BuilderTest : testing::Test {
  NoEvaluator evaluator;
  std::vector<Guard> guards;
  Builder builder{evaluator, guards};
  Size n = Size::symbol(0);
};

TEST_F(BuilderTest, ShapeArithmeticFoldsIntoSizes) {
  const Value shape = builder.sizes({DType::kI64, {3}}, {n, 8, 4});
  const Value product = reduce(ScalarOp::kMul, slice(shape, 0, {0, 2}), {0});
  const Value target = concat({product / 2, select(equal(product, -1), product, 7)}, 0);
  EXPECT_EQ(builder.require_sizes(target), (Shape{n * 4, 7}));
}

TEST_F(BuilderTest, BroadcastingUnknownSizesLeavesAGuard) {
  const Value x = builder.parameter({DType::kF32, {n}});
  const Value y = builder.parameter({DType::kF32, {Size::symbol(1)}});
  EXPECT_EQ((x + y).shape(), Shape{n});
  ASSERT_EQ(guards.size(), 1);
  EXPECT_TRUE(guards[0].holds(std::vector<int64_t>{3, 3}));
  EXPECT_FALSE(guards[0].holds(std::vector<int64_t>{3, 1}));
}

TEST_F(BuilderTest, ASizeFromAnInputAsksForItsValue) {
  builder.parameter({DType::kF32, {4}});
  const Value count = builder.parameter({DType::kI64, {1}});
  try {
    builder.require_sizes(count + 1);
    FAIL();
  } catch (const NeedsSpecialization& needs) {
    EXPECT_EQ(needs.values_of, std::vector{1});
    EXPECT_FALSE(needs.static_sizes);
  }
}

TEST_F(BuilderTest, ErrorsSayWhatWasExpectedAndFound) {
  const Value x = builder.parameter({DType::kF32, {1, 8, 8}});
  const Value y = builder.parameter({DType::kF32, {1, 8, 7}});
  try {
    concat({x, x, y}, 1);
    FAIL();
  } catch (const ModelError& error) {
    EXPECT_STREQ(error.what(), "input 2 is f32[1,8,7], but input 0 is f32[1,8,8]; they may differ only on axis 1");
  }
}

// total += x, while a flag says so.
Function counter(Builder& builder) {
  const Value x = builder.parameter({DType::kF32, {}});
  const Value total = builder.parameter({DType::kF32, {}});
  Builder body = builder.nested();
  body.parameter({DType::kBool, {}});
  const Value sum = body.parameter(total.type());
  const Value next = sum + body.parameter(x.type());
  const Value goes_on = next < 10;
  const Value result = builder.add(op::While{}, {x > 0, total, x}, {std::move(body).finish({goes_on, next})})[1];
  return {"add", 0, {"x", "total"}, {"total"}, {}, std::move(builder).finish({result})};
}

TEST_F(BuilderTest, PrintsFunctionsAndRegions) {
  const Function function = counter(builder);
  verify(function);
  EXPECT_EQ(to_string(function), R"(function "add"("x", "total") -> ("total")
  %0 = parameter() : f32[]
  %1 = parameter() : f32[]
  %2 = constant{0}() : f32[]
  %3 = less(%2, %0) : bool[]
  %4 = while(%3, %1, %0) : bool[], f32[]
  {
    %0 = parameter() : bool[]
    %1 = parameter() : f32[]
    %2 = parameter() : f32[]
    %3 = add(%1, %2) : f32[]
    %4 = constant{10}() : f32[]
    %5 = less(%3, %4) : bool[]
    return %5, %3
  }
  return %4.1
)");
}

TEST_F(BuilderTest, VerifierRefusesDamagedFunctions) {
  const Function intact = counter(builder);
  const std::vector<void (*)(Function&)> damages{
      [](Function& function) { function.body.nodes[3].operands[0].node = 4; },
      [](Function& function) { function.body.nodes[3].types[0].shape = {2}; },
      [](Function& function) { function.body.nodes[4].regions[0].results.push_back({9, 0}); },
      [](Function& function) { function.body.results[0].result = 2; },
      [](Function& function) { function.result_names.clear(); },
  };
  for (const auto damage : damages) {
    Function function = intact;
    damage(function);
    EXPECT_THROW(verify(function), Error);
  }
}

}  // namespace
}  // namespace pumice

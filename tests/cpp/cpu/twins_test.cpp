// Which steps may share a routine.
#include "cpu/twins.hpp"

#include "step_case.hpp"

namespace pumice::cpu::testing {
namespace {

TEST(Twins, DifferInNothingButTheirTensors) {
  struct Layer {
    double addend = 0;
    DType weights = DType::kF32;
    int64_t offset = 0;
    bool squares = false;  // its input, in place of multiplying it by the weights
    bool is_in_place = false;
  };
  StepCase c(2, 8);
  const auto add_step = [&](const Layer& layer) {
    c.step.body.clear();
    c.step.stores.clear();
    const plan::Access input = c.random({layer.offset, c.dense().axes});
    const InstructionId x = c.load(input), weights = c.load(c.per_column(), layer.weights);
    c.step.body[weights].dtype = DType::kF32;
    c.store(
        c.apply(ScalarOp::kAdd, {c.apply(ScalarOp::kMul, {x, layer.squares ? x : weights}), c.number(layer.addend)}));
    if (layer.is_in_place) c.step.stores[0].to.tensor = input.tensor;
    std::vector<TensorId> tensors = c.step.reads();
    tensors.push_back(c.step.stores[0].to.tensor);
    return std::pair(c.step, tensors);
  };
  const auto first = add_step({});
  const auto is_twin = [&](const Layer& layer) {
    const auto other = add_step(layer);
    const bool forwards = are_twins(c.plan, {first.first, first.second}, {other.first, other.second});
    EXPECT_EQ(are_twins(c.plan, {other.first, other.second}, {first.first, first.second}), forwards);
    return forwards;
  };
  EXPECT_TRUE(is_twin({}));
  EXPECT_FALSE(is_twin({.addend = -0.0}));
  EXPECT_FALSE(is_twin({.weights = DType::kF16}));
  EXPECT_FALSE(is_twin({.offset = 1}));
  EXPECT_FALSE(is_twin({.squares = true}));
  EXPECT_FALSE(is_twin({.is_in_place = true}));
}

}  // namespace
}  // namespace pumice::cpu::testing

// A source with inputs that have become weights.
#include "graph/fixed_inputs.hpp"

#include <gtest/gtest.h>

namespace pumice {
namespace {

class Sum final : public Source {
 public:
  const std::vector<TensorInfo>& inputs() const override { return inputs_; }
  const std::vector<TensorInfo>& outputs() const override { return outputs_; }
  std::map<std::string, std::string> node_types() const override { return {{"sum", "Add"}}; }
  std::vector<Value> build(Builder& /*builder*/, const std::vector<Value>& x) const override { return x; }

 private:
  std::vector<TensorInfo> inputs_{{.name = "x"}, {.name = "w"}};
  std::vector<TensorInfo> outputs_{{.name = "y"}};
};

TEST(FixedInputs, DropTheInputAndKeepTheNodeTypesForProfiles) {
  const auto whole = std::make_shared<const Sum>();
  const auto fixed = with_fixed_inputs(whole, {{"w", Literal(Scalar::of_real(DType::kF32, 1))}});
  ASSERT_EQ(fixed->inputs().size(), 1);
  EXPECT_EQ(fixed->inputs()[0].name, "x");
  EXPECT_EQ(fixed->node_types(), whole->node_types());
}

}  // namespace
}  // namespace pumice

// Matmuls of bytes, and matmuls with weights that are narrower than f32.
#include "base/instruction_sets.hpp"
#include "cpu/simd/simd.hpp"
#include "graph/quantized.hpp"
#include "step_case.hpp"

namespace pumice::cpu::testing {
namespace {

struct Sizes {
  int64_t rows, k, columns;
};
constexpr auto kSizes = std::to_array<Sizes>({{1, 96, 150}, {2, 32, 16}, {7, 224, 70}, {13, 1120, 65}});

// Bytes that look random, and reach both ends of their range.
int64_t scrambled(int64_t index) { return (index * 2'654'435'761 >> 7) % 256; }

Literal scrambled(DType dtype, int64_t count, double step, int64_t modulus = 256) {
  std::vector<double> values(count);
  for (int64_t index = 0; index < count; ++index)
    values[index] = step * static_cast<double>(scrambled(index) % modulus);
  return Literal::of_reals(dtype, {count}, values);
}

TEST(MatmulsOfBytes, AreExact) {
  for (const auto [rows, k, columns] : kSizes) {
    for (const bool is_constant : {true, false}) {
      for (const int64_t divisor : {1, 2}) {  // Small weights have a kernel of their own.
        SCOPED_TRACE(::testing::Message() << rows << " rows, constant " << is_constant << ", divisor " << divisor);
        StepCase c(rows, columns);
        const plan::Access a = c.random(Layout::dense({1, rows, 4 * k}), DType::kU8);
        const plan::Access b = c.random(Layout::dense({1, 4 * k, columns}), DType::kI8);
        for (int64_t i = 0; i < rows * 4 * k; ++i) c.set(a.tensor, i, static_cast<double>(scrambled(i)));
        for (int64_t i = 0; i < 4 * k * columns; ++i) {
          const int64_t weight = (scrambled(i) - 128) / divisor;
          c.set(b.tensor, i, static_cast<double>(weight));
        }
        if (is_constant) c.freeze(b.tensor);
        const InstructionId sums = c.anchor({op::MatMul{}, {a, b}});
        c.step.body[sums].dtype = DType::kI32;
        c.store(c.apply(ScalarOp::kMax, {sums, c.number(-1000, DType::kI32)}));
        c.check({});
      }
    }
  }
}

TEST(MatmulsOfBytes, HaveAKernelForEachDotProductOfTheProcessor) {
  const std::vector<InstructionSet> sets = find_instruction_sets();
  for (size_t i = 1; i < sets.size(); ++i) {
    const bool adds_none = sets[i] == InstructionSet::kNeon || sets[i] == InstructionSet::kAvx512Bf16;
    EXPECT_EQ(simd_for(sets[i]).multiply_bytes == simd_for(sets[i - 1]).multiply_bytes, adds_none) << i;
  }
}

// The reference reads the weights in full, and the back end is given `describe`'s form of them.
void check_matmul(const Sizes& sizes, const Literal& weights, const std::function<void(plan::Tensor&)>& describe) {
  SCOPED_TRACE(::testing::Message() << sizes.rows << " rows");
  StepCase c(sizes.rows, sizes.columns);
  const plan::Access a = c.random(Layout::dense({1, sizes.rows, sizes.k}));
  const plan::Access b = c.random(stored_as({1, sizes.k, sizes.columns}, {0, 2, 1}));
  for (int64_t i = 0; i < sizes.k * sizes.columns; ++i) c.set(b.tensor, i, weights[i].real());
  c.plan.tensors[b.tensor].role = plan::Tensor::Role::kWeight;
  describe(c.plan.tensors[b.tensor]);
  c.store(c.apply(ScalarOp::kAdd, {c.anchor({op::MatMul{}, {a, b}}), c.load(c.per_column())}));
  c.check({.of_largest = 3e-6});
}

TEST(NarrowWeights, OfSixteenBitsAreWidenedAsTheyAreRead) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (Sizes sizes : kSizes) {
      sizes.k += 3;
      const Literal weights = scrambled(dtype, sizes.k * sizes.columns, -0.01);
      check_matmul(sizes, weights, [&](plan::Tensor& tensor) { tensor.literal = weights; });
    }
  }
}

TEST(NarrowWeights, OfF16StayNarrowWhereInstructionsConvertThem) {
  for (const InstructionSet set : find_instruction_sets()) {
    if (set == InstructionSet::kBaseline) continue;
    EXPECT_NE(simd_for(set).find_half_kernels(DType::kF16), nullptr);
    EXPECT_NE(simd_for(set).find_conversion(DType::kF16, DType::kF32), nullptr);
    EXPECT_NE(simd_for(set).find_conversion(DType::kF32, DType::kF16), nullptr);
  }
}

TEST(NarrowWeights, OfCodesAreDecodedAsTheyAreRead) {
  constexpr int64_t kBlock = 32;
  for (const DType code : {DType::kU2, DType::kI4, DType::kU4, DType::kI8, DType::kU8}) {
    for (const Sizes& sizes : kSizes) {
      SCOPED_TRACE(name_of(code));
      const int64_t count = sizes.k * sizes.columns, blocks = count / kBlock;
      const Literal zero_points = sizes.rows == 7 ? scrambled(DType::kF32, blocks, 0.3, 8)
                                                  : scrambled(held_type(code), sizes.rows == 2 ? 1 : blocks, 1, 2);
      const auto packed = std::make_shared<const QuantizedLiteral>(
          QuantizedLiteral{code,
                           {sizes.columns, sizes.k},
                           scrambled(DType::kU8, packed_bytes(code, count), 1),
                           {{{1, kBlock}, scrambled(DType::kF32, blocks, 1e-3), zero_points}},
                           DType::kF32});
      check_matmul(sizes, packed->expand(), [&](plan::Tensor& tensor) { tensor.quantized = packed; });
    }
  }
}

}  // namespace
}  // namespace pumice::cpu::testing

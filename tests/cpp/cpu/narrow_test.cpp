// Matmuls of bytes, and anchors whose operands are narrower than f32 or are looked up.
#include <cmath>

#include "base/instruction_sets.hpp"
#include "base/integers.hpp"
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

// Activations that rounding to bytes leaves as they are, with another scale in each unit. Some units are all at one
// end of the range, where sums are the largest.
void put_on_grid(StepCase& c, TensorId tensor, int64_t rows, int64_t k) {
  for (int64_t index = 0; index < rows * k; ++index) {
    const int64_t unit = index / k + index % k / 32, extreme = unit % 2 == 0 ? 127 : -127;
    const int64_t steps = index % k % 32 == 0 || unit % 5 < 2 ? extreme : scrambled(index) % 255 - 127;
    c.set(tensor, index, std::ldexp(static_cast<double>(steps), static_cast<int>(-7 - unit % 3)));
  }
}

// Rows of blocks with random bits, but that the first row has the least of all codes and the second the greatest.
std::shared_ptr<const QuantizedLiteral> random_blocks(const BlockType& type, int64_t rows, int64_t k) {
  const int64_t row_bytes = k / type.elements * type.bytes;
  std::vector<std::byte> bytes(rows * row_bytes);
  for (int64_t at = 0; at < std::ssize(bytes); ++at)
    bytes[at] = static_cast<std::byte>(at < row_bytes       ? (type.bits() == 8 ? 128 : 0)
                                       : at < 2 * row_bytes ? 255
                                                            : scrambled(at));
  for (int64_t at = 0; at < std::ssize(bytes); at += type.bytes) {
    const auto set = [&](int offset) {
      Scalar::of_real(DType::kF16, 1e-4 * static_cast<double>(scrambled(at + offset) - 100)).store(&bytes[at + offset]);
    };
    if (type.minimum) set(*type.minimum);
    if (type.has_exponent_scale) {
      bytes[at + type.scale] = static_cast<std::byte>(120 + scrambled(at) % 4);
    } else {
      set(type.scale);
    }
  }
  return std::make_shared<const QuantizedLiteral>(
      QuantizedLiteral{.code = DType::kU8,
                       .shape = {rows, k},
                       .codes = Literal(DType::kU8, {rows, row_bytes}, std::move(bytes)),
                       .dtype = DType::kF32,
                       .block_type = &type});
}

// The reference reads the weights in full, and the back end is given `describe`'s form of them.
void check_matmul(const Sizes& sizes, const Literal& weights, const std::function<void(plan::Tensor&)>& describe,
                  bool may_round = true) {
  SCOPED_TRACE(::testing::Message() << sizes.rows << " rows");
  StepCase c(sizes.rows, sizes.columns);
  c.plan.may_round_activations = may_round;
  const plan::Access a = c.random(Layout::dense({1, sizes.rows, sizes.k}));
  put_on_grid(c, a.tensor, sizes.rows, sizes.k);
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

TEST(NarrowWeights, OfCodesTakeRoundedActivationsInBlocksOfAnyLength) {
  constexpr int64_t kK = 336, kColumns = 21;
  for (const DType code : {DType::kU2, DType::kU4, DType::kI8}) {
    for (const int64_t block : {16, 48, 128, 336}) {
      SCOPED_TRACE(::testing::Message() << name_of(code) << " in blocks of " << block);
      const int64_t blocks = kColumns * ceil_div<int64_t>(kK, block);
      const auto packed = std::make_shared<const QuantizedLiteral>(
          QuantizedLiteral{code,
                           {kColumns, kK},
                           scrambled(DType::kU8, packed_bytes(code, kK * kColumns), 1),
                           {{{1, block},
                             scrambled(DType::kF16, blocks, 1e-3),
                             scrambled(held_type(code), blocks, code == DType::kI8 ? 0 : 1, 4),
                             true}},
                           DType::kF32});
      check_matmul({3, kK, kColumns}, packed->expand(), [&](plan::Tensor& tensor) { tensor.quantized = packed; });
    }
  }
}

TEST(NarrowWeights, OfEachBlockTypeAreRightWithFloatsAndWithBytes) {
  for (const char* name :
       {"q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4"}) {
    for (const Sizes& sizes : {Sizes{1, 512, 21}, Sizes{3, 1280, 5}}) {
      const auto packed = random_blocks(*find_block_type(name), sizes.columns, sizes.k);
      for (const bool may_round : {false, true}) {
        SCOPED_TRACE(::testing::Message() << name << (may_round ? " with bytes" : " with floats"));
        check_matmul(sizes, packed->expand(), [&](plan::Tensor& tensor) { tensor.quantized = packed; }, may_round);
      }
    }
  }
}

TEST(NarrowWeights, TakeManyRoundedRowsInTiles) {
  const auto packed = random_blocks(*find_block_type("q4_0"), 150, 64);
  check_matmul({131, 64, 150}, packed->expand(), [&](plan::Tensor& tensor) { tensor.quantized = packed; });
}

TEST(Experts, AreReadWhereTheyLie) {
  constexpr int64_t kExperts = 4, kK = 64, kColumns = 21;
  const auto blocks = random_blocks(*find_block_type("q4_1"), kExperts * kColumns, kK);
  const Literal halves = scrambled(DType::kBF16, kExperts * kColumns * kK, 0.01);
  enum class Kind : uint8_t { kVariable, kConstant, kHalves, kCodes, kRounded };
  for (const Kind kind : {Kind::kVariable, Kind::kConstant, Kind::kHalves, Kind::kCodes, Kind::kRounded}) {
    for (const auto& [batches, rows] : {std::pair<int64_t, int64_t>{2, 1}, {11, 1}, {30, 5}}) {
      SCOPED_TRACE(::testing::Message() << "kind " << static_cast<int>(kind) << ", " << batches << " batches");
      StepCase c(batches * rows, kColumns);
      const plan::Access a = c.random(Layout::dense({batches, rows, kK}));
      put_on_grid(c, a.tensor, batches * rows, kK);
      const TensorId all = c.random(Layout::dense({kExperts, kColumns, kK})).tensor;
      const Literal weights = kind == Kind::kHalves ? halves : blocks->expand();
      for (int64_t i = 0; i < kExperts * kColumns * kK; ++i) c.set(all, i, weights[i].real());
      if (kind != Kind::kVariable) c.plan.tensors[all].role = plan::Tensor::Role::kWeight;
      if (kind == Kind::kConstant || kind == Kind::kHalves) c.plan.tensors[all].literal = weights;
      if (kind == Kind::kCodes || kind == Kind::kRounded) c.plan.tensors[all].quantized = blocks;
      c.plan.may_round_activations = kind == Kind::kRounded;

      const Shape shape = {batches, kK, kColumns};
      const plan::Access indices = c.random(Layout::strided(shape, {1, 0, 0}), DType::kI32);  // some are out of range
      const InstructionId product = c.anchor(
          {op::MatMul{}, {a, {all, Layout::strided(shape, {0, 1, kK})}}, {{1, indices, kExperts, kColumns * kK}}});
      c.store(c.apply(ScalarOp::kMul, {product, c.load(c.per_row())}));
      c.check({.of_largest = 3e-6});
    }
  }
}

TEST(Caches, OfAnyFloatAreReadInPlaceAndInPages) {
  constexpr int64_t kSequences = 2, kHeads = 2, kGroup = 3, kPages = 9, kPage = 20, kKeys = 7 * kPage;
  constexpr int64_t kBatches = kSequences * kHeads * kGroup;
  struct Case {
    int64_t queries, size;
    bool is_paged, is_transposed;
  };
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const auto [queries, size, is_paged, is_transposed] :
         {Case{1, 48, true, false}, Case{1, 6, true, false}, Case{2, 32, false, true}, Case{5, 8, false, false}}) {
      SCOPED_TRACE(::testing::Message() << name_of(dtype) << ", " << queries << " queries of " << size);
      StepCase c(kBatches * queries, size);
      plan::Anchor anchor{op::Attention{.scale = 0.5f, .has_lengths = true},
                          {c.random(Layout::dense({kBatches, queries, size}))}};
      const auto per_sequence = [](int64_t stride) {
        return plan::AxisLayout{{kSequences, stride}, {kHeads * kGroup, 0}};
      };
      const plan::Access table = c.random({0, {per_sequence(7), {{7, 1}, {kPage, 0}}, {{size, 0}}}}, DType::kI32);
      for (const size_t operand : {1, 2}) {
        const int64_t head = (is_paged ? kPage : kKeys) * size;
        const plan::AxisLayout batch = {{kSequences, is_paged ? 0 : kHeads * head}, {kHeads, head}, {kGroup, 0}};
        const plan::AxisLayout keys =
            is_paged ? plan::AxisLayout{{7, 0}, {kPage, size}} : plan::AxisLayout{{kKeys, is_transposed ? 1 : size}};
        anchor.operands.push_back(
            {c.random(Layout::dense({is_paged ? kPages : kSequences, kHeads * head}), dtype).tensor,
             {0, {batch, keys, {{size, is_transposed ? kKeys : 1}}}}});
        if (is_paged) anchor.lookups.push_back({operand, table, kPages, kHeads * head});
      }
      const TensorId lengths =
          c.tensor(DType::kI32, {Scalar::of_integer(DType::kI32, 133), Scalar::of_integer(DType::kI32, 21)});
      anchor.operands.push_back({lengths, {0, {per_sequence(1), {{1, 0}}, {{1, 0}}}}});
      c.store(c.anchor(anchor));
      c.check({.of_largest = 3e-6});
    }
  }
}

}  // namespace
}  // namespace pumice::cpu::testing

// Matmuls, convolutions, pooling and attention, with their epilogues.
#include <cmath>

#include "step_case.hpp"

namespace pumice::cpu::testing {
namespace {

using enum ScalarOp;

constexpr Tolerance kSums = {.of_largest = 3e-6};

enum class Ending : uint8_t { kNone, kInRegisters, kInterpreted };
constexpr auto kEndings = std::to_array({Ending::kNone, Ending::kInRegisters, Ending::kInterpreted});

void end_with(StepCase& c, InstructionId x, Ending ending) {
  if (ending == Ending::kInRegisters) x = c.apply(kMul, {x, c.load(c.per_column())});
  if (ending != Ending::kNone) x = c.apply(kAdd, {c.load(c.per_column()), x});
  if (ending == Ending::kInRegisters) {
    x = c.apply(kMax, {c.apply(kMin, {c.apply(kAdd, {x, c.load(c.dense())}), c.number(60)}), c.number(-0.5)});
  } else if (ending == Ending::kInterpreted) {
    c.store(c.apply(kMul, {x, c.load(c.per_row())}), stored_as({c.step.rows, c.step.columns}, {1, 0}));
  }
  c.store(x);
}

/// Calls `check(is_constant, ending)` with both kinds of weights, and with endings that rotate from case to case.
template <typename Case, typename Check>
void for_each_case(const std::vector<Case>& cases, const Check& check) {
  size_t turn = 0;
  for (const Case& test : cases) {
    for (const bool is_constant : {true, false}) {
      SCOPED_TRACE(std::string(test.name) + (is_constant ? ", constant" : ", variable"));
      check(test, is_constant, kEndings[turn++ % kEndings.size()]);
    }
  }
}

struct MatMulCase {
  const char* name;
  int64_t batch, m, k, n;
  Axes a_order = {0, 1, 2};
  Axes b_order = {0, 1, 2};
  bool shares_b = true;
};

TEST(MatMul, MatchesTheReference) {
  const std::vector<MatMulCase> cases = {
      {"one element", 1, 1, 1, 1},
      {"a K of 0", 1, 5, 0, 7},
      {"no rows", 1, 0, 3, 7},
      {"no columns", 2, 3, 3, 0},
      {"ragged tiles", 1, 37, 29, 83},
      {"whole tiles", 1, 24, 16, 128},
      {"several K tiles", 1, 14, 1100, 70},
      {"several blocks of rows", 1, 1100, 8, 17},
      {"large transposed weights", 1, 15, 300, 230, {0, 1, 2}, {0, 2, 1}},
      {"a row times a matrix", 1, 1, 530, 160},
      {"a row times a transposed matrix", 2, 2, 77, 90, {0, 1, 2}, {0, 2, 1}, false},
      {"a matrix times a column", 2, 45, 77, 1, {0, 1, 2}, {0, 1, 2}, false},
      {"a matrix times three columns", 2, 70, 32, 3},
      {"transposed left operand", 1, 20, 33, 48, {0, 2, 1}},
      {"batches that share weights", 3, 7, 10, 20, {1, 0, 2}},
      {"batches with their own", 5, 13, 21, 35, {1, 0, 2}, {2, 0, 1}, false},
  };
  for_each_case(cases, [](const MatMulCase& test, bool is_constant, Ending ending) {
    StepCase c(test.batch * test.m, test.n);
    const plan::Access a = c.random(stored_as({test.batch, test.m, test.k}, test.a_order));
    const Layout own = stored_as({test.shares_b ? 1 : test.batch, test.k, test.n}, test.b_order);
    const plan::Access b = c.random(own.broadcast({test.batch, test.k, test.n}));
    if (is_constant) c.freeze(b.tensor);
    end_with(c, c.anchor({op::MatMul{}, {a, b}}), ending);
    c.check(kSums);
  });
}

TEST(MatMul, FollowsSymbolsReversalsAndBatchDigits) {
  const Size length = Size::symbol(0);
  StepCase c(6 * length, length + 1, {20});
  const plan::Access a =
      c.random(Layout::strided({2, 3, length, 5}, {5, 10, 30, -1}, 4).merged(std::array<size_t, 3>{2, 3, 4}));
  const plan::Access b =
      c.random(Layout::strided({2, 3, 5, length + 1}, {200, 0, 1, 5}).merged(std::array<size_t, 3>{2, 3, 4}));
  c.freeze(b.tensor);
  end_with(c, c.anchor({op::MatMul{}, {a, b}}), Ending::kInRegisters);
  c.check(kSums, {{20}, {1}, {15}});
}

TEST(MatMul, EpiloguesKeepTheirOrderAndNaN) {
  using Chain = std::vector<std::pair<ScalarOp, double>>;  // an addition or a product is by column
  for (const Chain& chain :
       {Chain{{kMax, 0}, {kAdd, 0}}, Chain{{kMin, 0.25}, {kMax, 0.5}}, Chain{{kMax, 0.5}, {kMax, 0}},
        Chain{{kMax, NAN}}, Chain{{kAdd, 0}, {kMul, 0}}, Chain{{kMul, 0}, {kMul, 0}}, Chain{{kMax, 0}, {kMul, 0}},
        Chain{{kAdd, 0}, {kAdd, 0}, {kAdd, 0}, {kMin, 1}}}) {
    StepCase c(9, 16);
    const plan::Access a = c.random(Layout::dense({1, 9, 4}));
    c.set(a.tensor, 5, NAN);
    InstructionId x = c.anchor({op::MatMul{}, {a, c.random(Layout::dense({1, 4, 16}))}});
    for (const auto& [op, bound] : chain)
      x = c.apply(op, {x, op == kAdd || op == kMul ? c.load(c.per_column()) : c.number(bound)});
    c.store(x);
    c.check(kSums);
  }
}

struct WindowCase {
  const char* name;
  Shape input;  ///< [n, spatial..., c]
  Window window;
  int64_t outputs = 0;
  int64_t groups = 1;
  bool is_channels_first = false;

  Size rows() const {
    Size count = input[0];
    for (size_t axis = 0; axis < window.size(); ++axis) count = count * window[axis].positions(input[axis + 1]);
    return count;
  }
  Layout input_layout() const {
    Axes order = axis_range(0, static_cast<int>(input.size()));
    if (is_channels_first) std::rotate(order.begin() + 1, order.end() - 1, order.end());
    return stored_as(input, order);
  }
};

// NOLINTBEGIN(bugprone-throwing-static-initialization): constant sizes allocate nothing
const WindowAxis kOne = {1, 1, 1, 0, 0};
const WindowAxis kSame = {3, 1, 1, 1, 1};
const WindowAxis kHalving = {3, 2, 1, 1, 1};
// NOLINTEND(bugprone-throwing-static-initialization)

void check_convolution(const WindowCase& test, bool is_constant, Ending ending, Tolerance tolerance = kSums) {
  StepCase c(test.rows(), test.outputs);
  Shape filter;
  for (const WindowAxis& axis : test.window) filter.emplace_back(axis.size);
  filter.insert(filter.end(), {test.input.back().constant() / test.groups, test.outputs});
  Axes order = axis_range(-2, static_cast<int>(test.window.size()));  // [o, c, window...], as models have it
  order[0] = static_cast<int>(filter.size()) - 1;
  order[1] = order[0] - 1;
  const plan::Access x = c.random(test.input_layout()), weights = c.random(stored_as(filter, order));
  if (is_constant) c.freeze(weights.tensor);
  end_with(c, c.anchor({op::Convolution{test.window, test.groups}, {x, weights}}), ending);
  c.check(tolerance);
}

TEST(Convolution, MatchesTheReference) {
  const std::vector<WindowCase> cases = {
      {"pointwise", {2, 5, 6, 19}, {kOne, kOne}, 70},
      {"strided pointwise", {2, 7, 7, 8}, {{1, 2, 1, 0, 0}, {1, 2, 1, 0, 0}}, 16},
      {"padded pointwise", {1, 3, 4, 8}, {{1, 1, 1, 2, 0}, {1, 2, 1, 1, 3}}, 5},
      {"pointwise from channels-first", {1, 9, 9, 20}, {kOne, kOne}, 9, 1, true},
      {"same size", {2, 9, 11, 5}, {kSame, kSame}, 21},
      {"deep", {1, 4, 3, 170}, {kHalving, kSame}, 33},
      {"deeper than a slice in each segment", {1, 2, 3, 350}, {{2, 1, 1, 1, 0}, kSame}, 5},
      {"first layer", {1, 30, 34, 3}, {{7, 2, 1, 3, 3}, {7, 2, 1, 3, 3}}, 16, 1, true},
      {"patches", {1, 16, 24, 3}, {{8, 8, 1, 0, 0}, {8, 8, 1, 0, 0}}, 20, 1, true},
      {"dilated and lopsided", {1, 12, 13, 4}, {{2, 1, 3, 0, 4}, {3, 2, 2, 5, 1}}, 6},
      {"gaps between windows", {1, 20, 2}, {{2, 5, 1, 1, 0}}, 3},
      {"one long axis", {2, 400, 1}, {{5, 1, 1, 2, 2}}, 4},
      {"three axes", {2, 4, 5, 6, 3}, {kSame, kHalving, {2, 1, 1, 0, 1}}, 7},
      {"groups", {1, 6, 6, 12}, {kSame, kSame}, 54, 3},
      {"pointwise groups", {1, 6, 6, 12}, {kOne, kOne}, 8, 4},
      {"depthwise with a multiplier", {1, 6, 6, 5}, {kSame, kSame}, 10, 5},
      {"depthwise with a large multiplier", {1, 6, 6, 2}, {kSame, kSame}, 18, 2},
      {"depthwise", {2, 7, 13, 35}, {kSame, kSame}, 35, 35},
      {"strided depthwise", {1, 9, 20, 32}, {kHalving, {5, 2, 1, 2, 2}}, 32, 32},
      {"depthwise from channels-first", {1, 5, 9, 18}, {kSame, {3, 1, 2, 0, 3}}, 18, 18, true},
      {"long depthwise", {1, 150, 64}, {{4, 1, 1, 3, 0}}, 64, 64},
      {"nothing but padding", {1, 0, 3, 2}, {{1, 1, 1, 1, 1}, kSame}, 3},
      {"no channels", {1, 3, 3, 0}, {kSame, kSame}, 3},
  };
  for_each_case(cases, [](const WindowCase& test, bool is_constant, Ending ending) {
    check_convolution(test, is_constant, ending);
  });
}

TEST(Convolution, ByWinogradsMethodIsNearlyAsAccurate) {
  const std::vector<WindowCase> cases = {
      {"whole squares", {1, 12, 12, 16}, {kSame, kSame}, 16},
      {"ragged squares and panels", {2, 9, 10, 32}, {kSame, kSame}, 80},
      {"several blocks, lopsided", {1, 31, 43, 16}, {{3, 1, 1, 0, 0}, {3, 1, 1, 3, 0}}, 16},
  };
  for (size_t index = 0; index < cases.size(); ++index) {
    SCOPED_TRACE(cases[index].name);
    check_convolution(cases[index], /*is_constant=*/true, kEndings[index], {.of_largest = 5e-6});
  }
}

TEST(Convolution, FollowsSymbolicImages) {
  const WindowCase test = {"", {Size::symbol(0), Size::symbol(1), Size::symbol(2), 16}, {kSame, kSame}};
  for (const bool is_constant : {true, false}) {
    StepCase c(test.rows(), 16, {2, 7, 9});
    const plan::Access filter = c.random(Layout::dense({3, 3, 16, 16}));
    if (is_constant) c.freeze(filter.tensor);
    end_with(c, c.anchor({op::Convolution{test.window}, {c.random(test.input_layout()), filter}}),
             Ending::kInterpreted);
    c.check({.of_largest = 5e-6}, {{2, 7, 9}, {1, 1, 1}, {2, 5, 2}});
  }
}

TEST(Pool, MatchesTheReference) {
  const std::vector<WindowCase> cases = {
      {"halving", {2, 11, 21, 37}, {kHalving, kHalving}},
      {"from channels-first", {1, 8, 8, 3}, {{2, 2, 1, 0, 0}, {2, 2, 1, 0, 1}}, 0, 1, true},
      {"long lines from channels-first", {1, 3, 4, 90, 130}, {{2, 1, 2, 1, 0}, kHalving, {4, 1, 2, 9, 3}}, 0, 1, true},
      {"one channel", {1, 30, 1}, {{3, 1, 2, 2, 2}}},
      {"windows wholly in the padding", {1, 2, 2, 16}, {{2, 1, 1, 3, 0}, {5, 1, 1, 4, 7}}},
      {"three axes", {1, 4, 5, 6, 8}, {kSame, kHalving, kSame}},
  };
  for_each_case(cases, [](const WindowCase& test, bool takes_maximum, Ending ending) {
    StepCase c(test.rows(), test.input.back());
    const plan::Access x = c.random(test.input_layout());
    c.set(x.tensor, 7, NAN);
    end_with(c, c.anchor({op::Pool{takes_maximum ? kMax : kAdd, test.window}, {x}}), ending);
    c.check(kSums);
  });
}

struct AttentionCase {
  const char* name;
  int64_t heads, queries, keys, head_size, value_size;
  Shape bias_strides = {};
  Axes order = {1, 0, 2};
  Shape mask_strides = {};
};

TEST(Attention, MatchesTheReference) {
  const std::vector<AttentionCase> cases = {
      {"one of everything", 1, 1, 1, 1, 1},
      {"no keys", 2, 3, 0, 4, 4},
      {"ragged", 3, 19, 23, 7, 9},
      {"several panels and blocks", 2, 70, 150, 16, 24, {0, 150, 1}},
      {"a mask too large to keep", 1, 130, 350, 2, 3, {0, 350, 1}},
      {"a mask on the keys", 2, 33, 280, 8, 8, {0, 0, 1}},
      {"a bias for each head", 2, 20, 21, 8, 8, {420, 21, 1}, {0, 2, 1}},
      {"decoding", 4, 1, 300, 64, 64, {0, 0, 1}, {0, 1, 2}},
      {"decoding wide heads", 2, 3, 41, 21, 80},
      {"decoding ragged heads", 2, 2, 75, 21, 37, {150, 75, 1}},
      {"a bool mask", 2, 70, 150, 16, 24, {}, {1, 0, 2}, {0, 150, 1}},
      {"a bool mask too large to keep", 1, 260, 1100, 2, 3, {}, {1, 0, 2}, {0, 1100, 1}},
      {"a bool mask on the keys, and a bias", 2, 20, 21, 8, 8, {420, 21, 1}, {1, 0, 2}, {21, 0, 1}},
      {"decoding with both", 4, 1, 300, 64, 64, {0, 0, 1}, {0, 1, 2}, {300, 0, 1}},
  };
  for_each_case(cases, [](const AttentionCase& test, bool zero_nan_rows, Ending ending) {
    StepCase c(test.heads * test.queries, test.value_size);
    std::vector operands = {c.random(stored_as({test.heads, test.queries, test.head_size}, test.order)),
                            c.random(stored_as({test.heads, test.keys, test.head_size}, test.order)),
                            c.random(stored_as({test.heads, test.keys, test.value_size}, test.order))};
    if (!test.bias_strides.empty()) {
      operands.push_back(c.random(Layout::strided({test.heads, test.queries, test.keys}, test.bias_strides)));
      for (int64_t key = 0; key < test.keys * 3 / 4; ++key) c.set(operands[3].tensor, key, -INFINITY);
    }
    if (!test.mask_strides.empty())
      operands.push_back(
          c.random(Layout::strided({test.heads, test.queries, test.keys}, test.mask_strides), DType::kBool));
    const op::Attention options{
        .scale = 1.5f, .zero_nan_rows = zero_nan_rows, .fill = -2, .has_mask = !test.mask_strides.empty()};
    end_with(c, c.anchor({options, operands}), ending);
    c.check(kSums);
  });
}

TEST(Attention, AppliesBoundsCapAndSinks) {
  const std::vector<op::Attention> cases = {
      {.offset = 60, .keys_after = 0},
      {.softcap = 0.5f, .offset = -3, .keys_before = 20, .keys_after = 4, .has_sinks = true},
      {.fill = -2, .bias_first = true, .offset = 130, .keys_before = 9, .has_mask = true, .has_offsets = true},
      {.zero_nan_rows = true, .has_lengths = true},
  };
  for (op::Attention options : cases) {
    for (const int64_t queries : {2, 70}) {
      constexpr int64_t kHeads = 3, kKeys = 150;
      StepCase c(kHeads * queries, 16);
      const auto operand = [&](int64_t rows, int64_t columns, DType dtype = DType::kF32) {
        return c.random(Layout::dense({kHeads, rows, columns}), dtype);
      };
      std::vector operands = {operand(queries, 16), operand(kKeys, 16), operand(kKeys, 16)};
      AttentionExtras<plan::Access> extras{.bias = operand(queries, kKeys)};
      if (options.has_mask) extras.mask = operand(queries, kKeys, DType::kBool);
      if (options.has_sinks) extras.sinks = operand(1, 1);
      if (options.has_offsets) extras.offsets = operand(1, 1, DType::kI32);
      if (options.has_lengths) extras.lengths = operand(1, 1, DType::kI32);
      extras.append_to(options, operands);
      c.store(c.anchor({options, operands}));
      c.check(kSums);
    }
  }
}

TEST(Attention, RowsWithoutASoftmaxAreNaNOrZero) {
  for (const bool zero_nan_rows : {false, true}) {
    for (const int64_t queries : {1, 4}) {
      constexpr int64_t kKeys = 150;
      StepCase c(4, 16);
      const auto operand = [&](int64_t rows, int64_t columns) {
        return c.random(Layout::dense({4 / queries, rows, columns}));
      };
      const std::vector operands = {operand(queries, 16), operand(kKeys, 16), operand(kKeys, 16),
                                    operand(queries, kKeys)};
      for (int64_t key = 0; key < kKeys; ++key) {
        c.set(operands[3].tensor, key, -INFINITY);
        c.set(operands[3].tensor, kKeys + key, std::numeric_limits<float>::lowest());  // these weigh all keys alike
      }
      c.set(operands[3].tensor, 2 * kKeys + 3, NAN);
      c.set(operands[3].tensor, 3 * kKeys + 140, INFINITY);
      c.store(c.anchor({op::Attention{1, zero_nan_rows}, operands}));
      c.check(kSums);
    }
  }
}

}  // namespace
}  // namespace pumice::cpu::testing

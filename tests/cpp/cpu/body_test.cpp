// Maps and row steps: every scalar operation on every type, and every way that a space can lie in memory.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "step_case.hpp"

namespace pumice::cpu::testing {
namespace {

using enum ScalarOp;
using enum DType;

constexpr auto kTypes = {kBool, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64, kF16, kBF16, kF32, kF64};
constexpr Tolerance kExact = {};
constexpr Tolerance kTwoUnits = {.relative = 0x1p-22};
constexpr Tolerance kSums = {.of_largest = 2e-6};

std::vector<Scalar> edge_values(DType dtype) {
  std::vector<Scalar> values = {Scalar::lowest(dtype), Scalar::highest(dtype)};
  if (is_float(dtype)) {
    for (const double x : {0.0, 0.3, 0.5, 1.0, 1.5, 2.5, 127.9, 256.0, 1 + 0x1p-11 + 0x1p-30, 65520.0, 0x1p31, 0x1p63,
                           3e38, 1e-7, 1e-41}) {
      values.insert(values.end(), {Scalar::of_real(dtype, x), Scalar::of_real(dtype, -x)});
    }
    values.push_back(Scalar::of_real(dtype, NAN));
  } else {
    for (const int64_t x :
         {0L, 1L, -1L, 2L, -3L, 7L, 8L, 16L, 31L, 32L, 63L, 64L, 200L, -30000L, 16777217L, (1L << 53) + 1}) {
      values.push_back(Scalar::of_integer(dtype, x));
    }
  }
  return values;
}

TEST(ScalarOps, MatchTheirDefinitionsOnEveryPairOfEdgeValues) {
  for (const DType dtype : kTypes) {
    for (auto op = kNeg; op <= kSelect; op = static_cast<ScalarOp>(static_cast<int>(op) + 1)) {
      if (!info(op).accepts(dtype)) continue;
      SCOPED_TRACE(std::string(info(op).name) + " of " + std::string(name_of(dtype)));
      const std::vector<Scalar> values = edge_values(dtype);
      StepCase c(info(op).arity == 1 ? 1 : std::ssize(values), std::ssize(values));
      const TensorId tensor = c.tensor(dtype, values);
      std::vector operands = {c.load({tensor, c.per_column()})};
      if (info(op).arity > 1) operands.push_back(c.load({tensor, c.per_row()}));
      if (info(op).arity > 2) operands.insert(operands.begin(), c.load(c.dense(), kBool));
      const InstructionId result = c.apply(op, operands);
      // A 16-bit float is computed as f32, and shows that if its tensor is one.
      const TensorId stored = c.store(is_half(c.step.body[result].dtype) ? c.cast(result, kF32) : result);
      ASSERT_FALSE(is_half(c.plan.tensors[stored].dtype));
      const bool is_rounded_once = info(op).cost < info(kExp).cost && op != kMin && op != kMax;  // zeros may tie
      c.check(is_rounded_once ? kExact : dtype == kF64 ? Tolerance{.relative = 0x1p-52} : kTwoUnits);
    }
  }
}

TEST(ScalarOps, CastsTruncateSaturateWrapAndRound) {
  for (const DType from : kTypes) {
    SCOPED_TRACE(name_of(from));
    const std::vector<Scalar> values = edge_values(from);
    StepCase c(1, std::ssize(values));
    const InstructionId x = c.load({c.tensor(from, values), c.dense()});
    for (const DType to : kTypes) {
      c.store(c.cast(x, to));
      c.store(c.cast(c.cast(x, to), kF64));
    }
    c.check(kExact);
  }
}

TEST(ScalarOps, VectorFunctionsAreWithinTwoUnitsInTheLastPlace) {
  std::vector<Scalar> values;
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 400009) {
    values.push_back(Scalar::of_real(kF32, std::bit_cast<float>(static_cast<uint32_t>(bits))));
  }
  for (int step = -4400; step < 4400; ++step) {
    values.insert(values.end(), {Scalar::of_real(kF32, step * 0.001), Scalar::of_real(kF32, step * 0.0241)});
    values.push_back(Scalar::of_real(kF32, step * std::numbers::pi / 2));  // where a sine or cosine nearly vanishes
  }
  StepCase c(1, std::ssize(values));
  const InstructionId x = c.load({c.tensor(kF32, values), c.dense()});
  for (const ScalarOp op : {kExp, kLog, kTanh, kErf, kSin, kCos}) c.store(c.apply(op, {x}));
  c.check(kTwoUnits);
}

TEST(Maps, SaturatingStoresKeepInfinitiesAndNaN) {
  const std::vector<Scalar> values = edge_values(kF32);
  StepCase c(1, std::ssize(values));
  plan::Tensor& narrow = c.plan.tensors[c.store(c.load({c.tensor(kF32, values), c.dense()}))];
  narrow.dtype = kF16;
  narrow.saturates = true;
  c.check(kExact);
}

/// A random view of `shape`: permuted, with some axes spaced out, reversed or, if it is only read, repeated.
Layout random_view(const Shape& shape, size_t split, bool may_repeat, std::mt19937& random) {
  Axes order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (random() % 2 == 0) std::ranges::shuffle(order, random);
  Shape strides(shape.size());
  Size offset = static_cast<int64_t>(random() % 3), stride = 1;
  for (size_t place = order.size(); place-- > 0;) {
    const int axis = order[place];
    const auto choice = random() % 10;
    if (choice < 2 && may_repeat) continue;
    if (choice == 2) stride = stride * 2;
    strides[axis] = choice == 3 ? -stride : stride;
    if (choice == 3) offset = offset + stride * (shape[axis] - 1);
    stride = stride * shape[axis];
  }
  return Layout::strided(shape, strides, offset).merged(std::array{split, shape.size()});
}

Shape random_shape(std::mt19937& random) {
  constexpr std::array kExtents = {1, 2, 3, 5, 8, 16, 19, 33, 70, 300, 2100};
  Shape shape;
  while (shape.size() < 4) {
    shape.emplace_back(kExtents[random() % kExtents.size()]);
    if (element_count(shape).constant() > 9000) shape.pop_back();
  }
  std::ranges::shuffle(shape, random);
  return shape;
}

TEST(Bodies, WorkThroughRandomLayouts) {
  for (int seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const Shape shape = random_shape(random);
    const size_t split = random() % 5;
    const auto view = [&](bool may_repeat) { return random_view(shape, split, may_repeat, random); };
    StepCase c(element_count(std::span(shape).first(split)), element_count(std::span(shape).subspan(split)));
    const DType dtype = std::array{kF32, kF32, kF32, kI64, kI16, kU8}[random() % 6];
    const InstructionId x = c.load(view(true), dtype);
    InstructionId y = c.apply(kSub, {c.apply(kAbs, {x}), c.load(view(true), dtype)});
    if (seed % 2 == 0) {
      const InstructionId largest = c.reduce(kMax, y);
      y = c.apply(kSub, {y, largest});
      c.store_per_row(c.apply(kAdd, {c.reduce(kAdd, y), c.reduce(kMin, x)}));
    }
    c.store(y, view(false));
    if (seed % 3 == 0) c.store(c.add({plan::body::Position{view(true)}, kI32}), view(false));
    if (seed % 5 == 0) c.store(x, view(false));
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ": " << to_string(shape) << " split at " << split);
    c.check(kSums);
  }
}

TEST(Maps, ViewsWhoseDigitsDoNotNest) {
  StepCase c(1, 42 * 10);
  const auto transposed = [](int64_t rows, int64_t columns) { return Layout{0, {{}, {{rows, 1}, {columns, rows}}}}; };
  c.store(c.apply(kAdd, {c.load(transposed(42, 10)), c.load(transposed(12, 35))}));
  c.check(kExact);
}

TEST(Maps, LookupsWrapClampAndRaiseFaults) {
  struct Case {
    int64_t extent;
    bool is_checked, index_by_row;
  };
  for (const auto& [extent, is_checked, index_by_row] : {Case{10, true, true},
                                                         {10, true, false},
                                                         {4, true, true},
                                                         {4, false, false},
                                                         {4, false, true},
                                                         {0, true, true}}) {
    for (const DType dtype : {kU8, kF16, kF32, kI64}) {
      StepCase c(23, 37);
      const plan::Access table = {c.random(Layout::dense({extent, 37}), dtype).tensor, c.per_column()};
      plan::body::Lookup lookup = {table, c.load(index_by_row ? c.per_row() : c.dense(), kI32), extent, 37, {}};
      if (is_checked) lookup.fault = c.tensor(kI32, {Scalar::of_integer(kI32, 0)});
      c.store(c.add({lookup, dtype}));
      c.check(kExact);
    }
  }
}

void add_softmax_of_norm(StepCase& c, const Layout& layout) {
  const InstructionId x = c.load(layout), share = c.number(1.0 / 64);
  const InstructionId centred = c.apply(kSub, {x, c.apply(kMul, {c.reduce(kMax, x), share})});
  const InstructionId spread = c.apply(kSqrt, {c.reduce(kAdd, c.apply(kMul, {centred, centred}))});
  const InstructionId e = c.apply(kExp, {c.apply(kMul, {c.apply(kDiv, {centred, spread}), c.load(c.per_column())})});
  c.store(c.apply(kDiv, {e, c.reduce(kAdd, e)}), layout);
  c.store_per_row(spread);
}

TEST(RowSteps, DependentReductionsOverShortAndLongRows) {
  for (const auto& [rows, columns] : {std::pair{300, 3}, {40, 384}, {1, 1}, {2, 9000}, {70, 49}, {66, 200}}) {
    for (const Axes& order : {Axes{0, 1}, Axes{1, 0}}) {
      SCOPED_TRACE(::testing::Message() << rows << " by " << columns << ", axis " << order[1] << " along memory");
      StepCase c(rows, columns);
      add_softmax_of_norm(c, stored_as({rows, columns}, order));
      c.check(kSums);
    }
  }
}

TEST(RowSteps, OneKernelServesChangingSizes) {
  StepCase c(Size::symbol(0) * 3, Size::symbol(1), {4, 100});
  add_softmax_of_norm(c, c.dense());
  c.check(kSums, {{4, 100}, {1, 1}, {1, 17}, {1, 17}, {4, 100}});
}

TEST(RowSteps, ReduceEveryTypeEvenOverNoColumns) {
  for (const DType dtype : kTypes) {
    for (const auto& [rows, columns] : {std::pair{3, 0}, {20, 0}, {0, 3}, {3, 21}, {21, 3}}) {
      if (dtype == kBool || is_half(dtype)) continue;
      StepCase c(rows, columns);
      const InstructionId x = c.load(c.dense(), dtype);
      for (const ScalarOp op : {kAdd, kMul, kMin, kMax}) c.store_per_row(c.reduce(op, x));
      c.store(x);
      c.check(kSums);
    }
  }
}

TEST(RowSteps, MinimaAndMaximaKeepNaN) {
  for (const Axes& order : {Axes{0, 1}, Axes{1, 0}}) {
    StepCase c(90, 83);
    const plan::Access x = c.random(stored_as({90, 83}, order));
    for (int64_t index = 0; index < 83; ++index) c.set(x.tensor, index * (order[0] == 0 ? 84 : 91), NAN);
    for (const ScalarOp op : {kMin, kMax}) c.store_per_row(c.reduce(op, c.load(x)));
    c.check(kExact);
  }
}

TEST(RowSteps, LongSumsStayAccurate) {
  StepCase c(1, 500'000);
  c.store_per_row(c.reduce(kAdd, c.number(0.1)));
  c.check({.relative = 2e-6});
}

}  // namespace
}  // namespace pumice::cpu::testing

// Size expressions, against plain arithmetic on the symbols' values.
#include "graph/size.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "pumice/errors.hpp"

namespace pumice {
namespace {

TEST(Size, NormalFormSeesThroughRearrangements) {
  const Size a = Size::symbol(0);
  const Size b = Size::symbol(1);
  EXPECT_EQ((a + b) * (a - b), a * a - b * b);
  EXPECT_EQ(floor_div(a * b * 384, a * 12), b * 32);
  EXPECT_EQ(floor_div(floor_div(a - 1, 2), 2), floor_div(a + 3, 4) - 1);
  EXPECT_EQ(min(a, INT64_MAX), a);
  EXPECT_EQ(a - max(a - 1, 0), 1);
  EXPECT_EQ(exact_div(a * b + a, b + 1), a);
  EXPECT_EQ(exact_div(a + 1, a), std::nullopt);
  EXPECT_TRUE(is_at_most(min(a, 512), a));
  EXPECT_FALSE(is_at_most(a, b));
}

TEST(Size, OverflowIsAnError) { EXPECT_THROW(Size(INT64_MAX) + 1, ModelError); }

struct Sample {
  Size size;
  int64_t value;
};

Sample combine(unsigned kind, const Sample& x, const Sample& y) {
  const double quotient = y.value == 0 ? 0 : static_cast<double>(x.value) / static_cast<double>(y.value);
  switch (kind % 6) {
    case 0:
      return {x.size + y.size, x.value + y.value};
    case 1:
      return {x.size - y.size, x.value - y.value};
    case 2:
      return {x.size * y.size, x.value * y.value};
    case 3:
      return {floor_div(x.size, y.size), static_cast<int64_t>(std::floor(quotient))};
    case 4:
      return {min(x.size, y.size), std::min(x.value, y.value)};
    default:
      return {max(x.size, y.size), std::max(x.value, y.value)};
  }
}

Size sum_of_symbols(int count) {
  std::vector<Size> symbols(count);
  for (int index = 0; index < count; ++index) symbols[index] = Size::symbol(index);
  return sum_of(symbols);
}

TEST(Size, ASumMayBeLong) {
  const Size total = sum_of_symbols(5000);
  const Size width = Size::symbol(5000);
  EXPECT_EQ(exact_div(total * width * 3, width), total * 3);
  EXPECT_EQ(floor_div(total, 2).evaluate(std::vector<int64_t>(5000, 3)), 7500);
}

TEST(Size, AChainThatGrowsExponentiallyIsRefusedWithinAFewLinks) {
  const std::vector<Size (*)(const Size&)> links = {
      [](const Size& size) { return size * size; },
      [](const Size& size) { return size * sum_of_symbols(8); },
      [](const Size& size) { return min(size + Size::symbol(9), floor_div(size, 3) + Size::symbol(10)); },
  };
  for (const auto link : links) {
    Size size = sum_of_symbols(8);
    EXPECT_THROW(for (int step = 0; step < 16; ++step) size = link(size), UnsupportedError);
  }
}

TEST(Size, SimplifyingKeepsTheValueAndBoundsHoldIt) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    const auto draw = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); };
    const std::vector<int64_t> symbols{draw(1, 9), draw(1, 9)};
    const std::vector<Interval> ranges{{1, symbols[0] + 2}, {symbols[1], 12}};
    const int64_t number = draw(-4, 6);
    std::vector<Sample> pool{{Size::symbol(0), symbols[0]}, {Size::symbol(1), symbols[1]}, {number, number}, {2, 2}};
    for (int step = 0; step < 4; ++step) {
      const Sample next = combine(random(), pool[random() % pool.size()], pool[random() % pool.size()]);
      ASSERT_EQ(next.size.evaluate(symbols), next.value) << format_as(next.size);
      ASSERT_LE(next.size.bounds(ranges).low, next.value) << format_as(next.size);
      ASSERT_GE(next.size.bounds(ranges).high, next.value) << format_as(next.size);
      pool.push_back(next);
    }
  }
}

}  // namespace
}  // namespace pumice

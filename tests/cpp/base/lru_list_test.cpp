// The container of what was recently used.
#include "base/lru_list.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace pumice {
namespace {

std::vector<int> items_of(const LruList<int>& list) { return {list.begin(), list.end()}; }

TEST(LruList, DropsWhatWasUsedLongestAgo) {
  LruList<int> list(2);
  list.insert(1);
  list.insert(2);
  EXPECT_NE(list.find([](int item) { return item == 1; }), nullptr);
  list.insert(3);
  EXPECT_EQ(items_of(list), (std::vector{3, 1}));
}

TEST(LruList, NeitherCountsNorDropsWhatIsPinned) {
  LruList<int> list(1);
  for (const int item : {-1, 1, -2, 2}) list.insert(item, [](int kept) { return kept < 0; });
  EXPECT_EQ(items_of(list), (std::vector{2, -2, -1}));
}

}  // namespace
}  // namespace pumice

// Guessing how the sizes of a call follow from symbols.
#include "model/size_relations.hpp"

#include <gtest/gtest.h>

namespace pumice::model {
namespace {

struct RelationCase {
  const char* name;
  std::vector<Observations> numbers;
  const char* expected;
};

TEST(SizeRelations, ExplainEachNumberByTheFewestSymbols) {
  const RelationCase cases[] = {
      {"one call is exact", {{4}, {7}}, "[4,7]"},
      {"what never changed stays", {{4, 4}, {7, 9}}, "[4,s0]"},
      {"equal numbers share", {{7, 9}, {7, 9}}, "[s0,s0]"},
      {"a multiple", {{84, 108}, {7, 9}}, "[12*s0,s0]"},
      {"a product", {{2, 3, 5}, {7, 11, 8}, {14, 33, 40}}, "[s0,s1,s0*s1]"},
      {"an offset", {{7, 9}, {10, 12}}, "[s0,s0+3]"},
      {"the start of a last row", {{7, 9, 4}, {384, 512, 192}}, "[s0,64*s0-64]"},
      {"a negative number", {{-3, -5}}, "[-1*s0]"},
      {"0 and 1 stay", {{5, 0}, {6, 1}, {30, 9}}, "[0,1,s0]"},
      {"the end stays", {{5, INT64_MAX}, {INT64_MIN, 6}}, "[9223372036854775807,s0]"},
  };
  for (const auto& [name, numbers, expected] : cases) EXPECT_EQ(to_string(relate_sizes(numbers, 0)), expected) << name;
}

}  // namespace
}  // namespace pumice::model

// Ensembles of decision trees, from the form that libraries train them in to the tables of op::Forest.
#pragma once

#include <variant>
#include <vector>

#include "graph/operators.hpp"

namespace pumice {

struct DecisionTrees {
  /// Tests one feature. A NaN fails every test but kNotEqual, unless `nan_passes`.
  struct Branch {
    enum class Test : uint8_t { kLessEqual, kLess, kGreaterEqual, kGreater, kEqual, kNotEqual, kMember };
    Test test = Test::kLessEqual;
    int64_t feature = 0;
    double threshold = 0;
    bool nan_passes = false;
    size_t if_true = 0;
    size_t if_false = 0;
    std::vector<double> members = {};
  };
  struct Vote {
    int64_t target = 0;
    double weight = 0;
  };
  using Leaf = std::vector<Vote>;

  std::vector<std::variant<Leaf, Branch>> nodes;  ///< Trees may share them.
  std::vector<size_t> roots;
  int64_t targets = 1;
};

/// For `x`, f32 or f64 [rows, features], combines by `op` the votes for each target in the leaves that a row reaches.
/// Gives [rows, targets] of the same type, with the identity of `op` where there was no vote. Throws ModelError for
/// a cycle, or an index out of range.
Value combine_votes(const DecisionTrees& trees, Value x, ScalarOp op);

}  // namespace pumice

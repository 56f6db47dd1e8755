// Ensembles of decision trees, from the form that libraries train them in to the tables of op::Forest.
//
// Features become integers that are ordered as they are, with NaN as the greatest. Whatever passes a comparison, NaN or
// not, is then one range of those, which may wrap around. A set of members becomes a search among its ranges.
#include "graph/composites/forest.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <ranges>

#include "base/check.hpp"
#include "base/hash_map.hpp"
#include "base/integers.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

using TreeBranch = DecisionTrees::Branch;

// One thread takes a row down all the trees of a group. More groups suit a few rows on many cores, and cost memory.
constexpr int64_t kTreesPerGroup = 64;
constexpr int64_t kMostGroups = 16;
constexpr int64_t kMostPartialTotals = 256;
constexpr int64_t kMostLeafElements = int64_t{1} << 28;

/// What lies below a node.
struct Subtree {
  static constexpr int64_t kNoTarget = -1;
  static constexpr int64_t kSeveralTargets = -2;

  int64_t depth = 0;
  int64_t target = kNoTarget;  ///< That all its votes are for.

  void include_target(int64_t other) {
    if (other != kNoTarget && other != target) target = target == kNoTarget ? other : kSeveralTargets;
  }
};

// Depth first with a stack of its own, because a tree can be deep.
std::vector<Subtree> survey_trees(const DecisionTrees& trees) {
  enum class Mark : uint8_t { kNew, kOpen, kDone };
  std::vector<Mark> marks(trees.nodes.size(), Mark::kNew);
  std::vector<Subtree> subtrees(trees.nodes.size());
  std::vector<size_t> stack;
  const auto visit = [&](size_t node) {
    require<ModelError>(node < marks.size(), "a tree leads to node {}, but there are only {}", node, marks.size());
    require<ModelError>(marks[node] != Mark::kOpen, "a tree has a cycle");
    stack.push_back(node);
  };
  std::ranges::for_each(trees.roots, visit);
  while (!stack.empty()) {
    const size_t node = stack.back();
    const auto* branch = std::get_if<TreeBranch>(&trees.nodes[node]);
    if (branch && marks[node] == Mark::kNew) {
      marks[node] = Mark::kOpen;
      visit(branch->if_true);
      visit(branch->if_false);
      continue;
    }
    stack.pop_back();
    if (std::exchange(marks[node], Mark::kDone) == Mark::kDone) continue;
    Subtree& subtree = subtrees[node];
    if (branch) {
      // A set takes a step for each halving of its members, and one for the last of them.
      const int steps = std::bit_width(std::max<size_t>(branch->members.size(), 1)) + 1;
      const bool is_comparison = branch->test < TreeBranch::Test::kEqual;
      for (const size_t child : {branch->if_true, branch->if_false}) {
        subtree.depth = std::max(subtree.depth, subtrees[child].depth + (is_comparison ? 1 : steps));
        subtree.include_target(subtrees[child].target);
      }
      continue;
    }
    for (const auto& [target, weight] : std::get<DecisionTrees::Leaf>(trees.nodes[node])) {
      require<ModelError>(target >= 0 && target < trees.targets, "a leaf votes for target {}, but there are only {}",
                          target, trees.targets);
      subtree.include_target(target);
    }
  }
  return subtrees;
}

/// Lays out the nodes and leaves, for features of type `Real`.
template <typename Real>
class ForestTables {
 public:
  using Word = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  static constexpr int32_t kEmptyTree = 0;

  /// Leaves have one column, or one for each target. `columns` has the column of the keys for each feature.
  ForestTables(const DecisionTrees& trees, ScalarOp op, int64_t width, const std::map<int64_t, int64_t>& columns)
      : trees_(trees), op_(op), width_(width), columns_(columns), records_(trees.nodes.size()) {
    nodes_.push_back({0, row_of({}), kNan, kEmptyTree});
  }

  /// Gives its root. A tree's nodes lie together, level by level.
  int32_t add_tree(size_t root) {
    const size_t place = reserve(1);
    pending_ = {{place, root}};
    for (size_t next = 0; next < pending_.size();) {  // the list grows as we go
      const auto [at, node] = pending_[next++];
      if (!records_[node]) records_[node] = record_of(node);
      nodes_[at] = *records_[node];
      if (std::holds_alternative<DecisionTrees::Leaf>(trees_.nodes[node])) nodes_[at].child = at;
    }
    return static_cast<int32_t>(place);
  }

  Literal nodes() const {
    return literal(sizeof(Word) == 4 ? DType::kU32 : DType::kU64, nodes_, op::Forest::kNodeWords);
  }
  /// Whether most leaves equal others, as those of a forest that counts votes do.
  bool repeats_leaves() const { return 2 * rows_.size() < leaves_seen_; }

  Literal leaves() const { return literal(kType, leaves_, width_); }

 private:
  static constexpr DType kType = sizeof(Real) == 4 ? DType::kF32 : DType::kF64;
  static constexpr Word kNan = std::numeric_limits<Word>::max();
  static constexpr Word kUnusedKey = kNan - 1;  // which lies between infinity and NaN

  struct Record {
    Word feature, low, span, child;
  };

  /// The key of the greatest `Real` that is at most some number.
  struct Floor {
    Word key = 0;
    bool is_exact = true;
  };

  template <typename T>
  static Literal literal(DType dtype, const std::vector<T>& items, int64_t columns) {
    const auto bytes = std::as_bytes(std::span(items));
    return {
        dtype, {static_cast<int64_t>(bytes.size() / sizeof(Word)) / columns, columns}, {bytes.begin(), bytes.end()}};
  }

  static Floor floor_of(double number) {
    constexpr Word kSign = Word{1} << (8 * sizeof(Word) - 1);
    constexpr double kLargest = std::numeric_limits<Real>::max();
    const auto near = static_cast<Real>(std::isinf(number) ? number : std::clamp(number, -kLargest, kLargest));
    const Word magnitude = std::bit_cast<Word>(near) & ~kSign;
    const Word key = near < 0 ? kSign - magnitude : kSign + magnitude;
    return {near > number ? key - 1 : key, near == number};
  }

  size_t reserve(size_t count) {
    nodes_.resize(nodes_.size() + count);
    require<UnsupportedError>(std::ssize(nodes_) <= kMaxElements / op::Forest::kNodeWords,
                              "the trees have too many nodes");
    return nodes_.size() - count;
  }

  Word row_of(const DecisionTrees::Leaf& leaf) {
    std::vector<Real> row(width_, static_cast<Real>(identity_of(op_, kType).real()));
    for (const auto& [target, vote] : leaf) {
      Real& total = row[width_ == 1 ? 0 : target];
      const auto weight = static_cast<Real>(vote);
      total = op_ == ScalarOp::kAdd   ? total + weight
              : op_ == ScalarOp::kMin ? std::min(total, weight)
                                      : std::max(total, weight);
    }
    ++leaves_seen_;
    // Most leaves of a classifier's deep trees are the same few rows, which then stay in the cache.
    const auto [known, is_new] =
        rows_.try_emplace(std::string(reinterpret_cast<const char*>(row.data()), width_ * sizeof(Real)), rows_.size());
    if (is_new) leaves_.insert(leaves_.end(), row.begin(), row.end());
    require<UnsupportedError>(std::ssize(leaves_) <= kMostLeafElements, "the trees have too many leaves for {} targets",
                              width_);
    return known->second;
  }

  // Leads to the first node for keys from `low` to `high`, and else to the second.
  Record decide(Word column, Word low, Word high, size_t inside, size_t outside) {
    const size_t pair = reserve(2);
    pending_.insert(pending_.end(), {{pair, inside}, {pair + 1, outside}});
    return {column, low, high - low, static_cast<Word>(pair)};
  }

  Record search(Word column, std::span<const Word> keys, size_t inside, size_t outside) {
    if (keys.size() == 1) return decide(column, keys[0], keys[0], inside, outside);
    const size_t half = keys.size() / 2;
    const size_t pair = reserve(2);
    nodes_[pair] = search(column, keys.first(half), inside, outside);
    nodes_[pair + 1] = search(column, keys.subspan(half), inside, outside);
    return {column, 0, keys[half - 1], static_cast<Word>(pair)};
  }

  Record test_membership(Word column, const TreeBranch& branch) {
    const bool is_negated = branch.test == TreeBranch::Test::kNotEqual;
    std::vector<Word> keys;
    for (const double member :
         branch.test == TreeBranch::Test::kMember ? std::span(branch.members) : std::span(&branch.threshold, 1)) {
      if (!std::isnan(member) && floor_of(member).is_exact) keys.push_back(floor_of(member).key);
    }
    if (branch.nan_passes && !is_negated) keys.push_back(kNan);
    if (keys.empty()) keys.push_back(kUnusedKey);
    std::ranges::sort(keys);
    return is_negated ? search(column, keys, branch.if_false, branch.if_true)
                      : search(column, keys, branch.if_true, branch.if_false);
  }

  Record record_of(size_t node) {
    using enum TreeBranch::Test;
    if (const auto* leaf = std::get_if<DecisionTrees::Leaf>(&trees_.nodes[node])) return {0, row_of(*leaf), kNan, 0};
    const TreeBranch& branch = std::get<TreeBranch>(trees_.nodes[node]);
    const auto column = static_cast<Word>(columns_.at(branch.feature));
    if (branch.test >= kEqual) return test_membership(column, branch);

    const auto passes = [&](Word low, Word high) { return decide(column, low, high, branch.if_true, branch.if_false); };
    const Word top = branch.nan_passes ? kNan : kUnusedKey;
    if (std::isnan(branch.threshold)) return passes(kUnusedKey, top);
    const auto [key, is_exact] = floor_of(branch.threshold);
    const Word last_below = is_exact && (branch.test == kLess || branch.test == kGreaterEqual) ? key - 1 : key;
    if (branch.test == kGreater || branch.test == kGreaterEqual) return passes(last_below + 1, top);
    return passes(branch.nan_passes ? kNan : 0, last_below);
  }

  const DecisionTrees& trees_;
  ScalarOp op_;
  int64_t width_;
  const std::map<int64_t, int64_t>& columns_;
  std::vector<std::optional<Record>> records_;      // by the trees' nodes, so that a shared one is laid out once
  std::vector<std::pair<size_t, size_t>> pending_;  // places, and the trees' nodes that go there
  std::vector<Record> nodes_;
  std::vector<Real> leaves_;
  HashMap<std::string, Word> rows_;
  size_t leaves_seen_ = 0;
};

// The keys of the features, with only those that the trees test if they are few. Fills in the column of each.
Value keys_for(const DecisionTrees& trees, Value x, std::map<int64_t, int64_t>& columns) {
  Builder& builder = x.builder();
  for (const auto& node : trees.nodes) {
    if (const auto* branch = std::get_if<TreeBranch>(&node)) columns.try_emplace(branch->feature, branch->feature);
  }
  if (columns.empty()) columns.emplace(0, 0);
  for (const int64_t feature : {columns.begin()->first, columns.rbegin()->first}) {
    require<ModelError>(feature >= 0 && feature < kMaxElements && builder.assume_at_most(feature + 1, x.size(1)),
                        "a tree tests feature {}, which {} does not have", feature, x.type());
  }
  // To pick an element out takes as long as to convert several in a row.
  constexpr int64_t kSparseness = 4;
  const int64_t needed = columns.rbegin()->first + 1;
  if (needed <= kSparseness * std::ssize(columns))
    return ordered_bits(x.size(1).is_constant() && x.size(1).constant() <= 2 * needed ? x
                                                                                      : slice(x, 1, {0, needed, 1}));
  std::vector<int64_t> features;
  for (auto& [feature, column] : columns) {
    column = std::ssize(features);
    features.push_back(feature);
  }
  const Value picks = builder.constant(Literal::of_integers(DType::kI32, {std::ssize(features)}, features));
  return ordered_bits(gather(x, picks, 1, op::Gather::Bounds::kClamped));
}

// Boosting gives each tree one target. The trees are then listed by target, so that a leaf is one number. Otherwise
// they make one list.
std::vector<std::vector<size_t>> list_trees(const DecisionTrees& trees, std::span<const Subtree> subtrees) {
  if (trees.targets > std::ssize(trees.roots)) return {trees.roots};
  std::vector<std::vector<size_t>> by_target(trees.targets);
  for (const size_t root : trees.roots) {
    if (subtrees[root].target == Subtree::kSeveralTargets) return {trees.roots};
    std::vector<size_t>& list = by_target[std::max<int64_t>(subtrees[root].target, 0)];
    list.push_back(root);
    if (list.size() * by_target.size() > 2 * trees.roots.size()) return {trees.roots};  // short lists are padded
  }
  return by_target;
}

template <typename Real>
Value combine_votes_in(const DecisionTrees& trees, Value x, ScalarOp op) {
  Builder& builder = x.builder();
  const std::vector<Subtree> subtrees = survey_trees(trees);
  std::map<int64_t, int64_t> columns;
  const Value keys = keys_for(trees, x, columns);
  const std::vector<std::vector<size_t>> lists = list_trees(trees, subtrees);
  const int64_t width = trees.targets / std::ssize(lists);
  ForestTables<Real> tables(trees, op, width, columns);
  std::vector<std::vector<int64_t>> listed_roots;
  int64_t longest = 1;
  int64_t depth = 0;
  for (const std::vector<size_t>& list : lists) {
    listed_roots.emplace_back();
    for (const size_t root : list) {
      listed_roots.back().push_back(tables.add_tree(root));
      depth = std::max(depth, subtrees[root].depth);
    }
    longest = std::max<int64_t>(longest, std::ssize(list));
  }

  // Counted votes often tie, and their sums are then equal only if each is taken in the order of the trees.
  const int64_t most_groups =
      tables.repeats_leaves() ? 1 : std::clamp<int64_t>(kMostPartialTotals / trees.targets, 1, kMostGroups);
  const int64_t groups = std::min(ceil_div(longest, kTreesPerGroup), most_groups);
  const int64_t group_size = ceil_div(longest, groups);
  std::vector<int64_t> roots;
  for (std::vector<int64_t>& list : listed_roots) {
    list.resize(groups * group_size, ForestTables<Real>::kEmptyTree);
    roots.insert(roots.end(), list.begin(), list.end());
  }
  const Literal nodes = tables.nodes();
  const Value totals =
      builder.add(op::Forest{op, std::min(depth, nodes.shape()[0] - 1)},
                  {keys, builder.constant(nodes),
                   builder.constant(Literal::of_integers(DType::kI32, {std::ssize(lists) * groups, group_size}, roots)),
                   builder.constant(tables.leaves())});
  const Value by_list = split_axis(totals, 1, {std::ssize(lists), groups});
  return reshape(groups == 1 ? by_list : reduce(op, by_list, {2}), {x.size(0), trees.targets});
}

}  // namespace

Value combine_votes(const DecisionTrees& trees, Value x, ScalarOp op) {
  require<ModelError>(trees.targets > 0, "there are {} targets", trees.targets);
  require<UnsupportedError>(trees.targets <= kMostLeafElements / 256, "there are too many targets: {}", trees.targets);
  return x.dtype() == DType::kF64 ? combine_votes_in<double>(trees, x, op) : combine_votes_in<float>(trees, x, op);
}

}  // namespace pumice

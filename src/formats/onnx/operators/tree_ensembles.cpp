// The tree ensembles of ai.onnx.ml. The older two name a node by its tree and its number there; TreeEnsemble lists
// branches and leaves apart, and names them by position.
#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "base/hash_map.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/operators/scores.hpp"
#include "graph/composites/forest.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

using Branch = DecisionTrees::Branch;
using Leaf = DecisionTrees::Leaf;

// In the order of Branch::Test, which is also that of TreeEnsemble's numbers.
constexpr std::string_view kTestNames[] = {"BRANCH_LEQ", "BRANCH_LT",  "BRANCH_GTE",   "BRANCH_GT",
                                           "BRANCH_EQ",  "BRANCH_NEQ", "BRANCH_MEMBER"};

// In the order of TreeEnsemble's numbers.
enum class Aggregate : uint8_t { kAverage, kSum, kMin, kMax };

template <typename List>
List of_length(List list, std::string_view name, size_t length) {
  require<ModelError>(list.size() == length, "{:?} has {} entries, but must have {}", name, list.size(), length);
  return list;
}

Integers integer_column(const Call& call, const std::string& name, size_t length) {
  return of_length(call.integers(name, Integers()), name, length);
}

Integers nan_column(const Call& call, size_t length) {
  const std::string name = "nodes_missing_value_tracks_true";
  return call.integers(name, Integers()).empty() ? Integers(length) : integer_column(call, name, length);
}

// Numbers that need f64 come as a tensor.
std::vector<double> reals_or_tensor(const Call& call, const std::string& name) {
  return call.attribute(name + "_as_tensor") ? call.literal(name + "_as_tensor").reals()
                                             : call.reals(name, std::vector<double>());
}

// `votes` starts the names of the attributes that list the leaves' votes.
DecisionTrees trees_by_ids(const Call& call, const std::string& votes, int64_t targets) {
  const std::vector<std::string> modes = call.texts("nodes_modes", {});
  const size_t count = modes.size();
  const Integers tree_ids = integer_column(call, "nodes_treeids", count);
  const Integers node_ids = integer_column(call, "nodes_nodeids", count);
  const Integers features = integer_column(call, "nodes_featureids", count);
  const Integers true_ids = integer_column(call, "nodes_truenodeids", count);
  const Integers false_ids = integer_column(call, "nodes_falsenodeids", count);
  const Integers nan_passes = nan_column(call, count);
  const std::vector<double> thresholds = of_length(reals_or_tensor(call, "nodes_values"), "nodes_values", count);

  DecisionTrees trees{.targets = targets};
  HashMap<int64_t, HashMap<int64_t, size_t>> positions;
  for (size_t i = 0; i < count; ++i) {
    HashMap<int64_t, size_t>& tree = positions[tree_ids[i]];
    if (tree.empty()) trees.roots.push_back(i);
    require<ModelError>(tree.emplace(node_ids[i], i).second, "tree {} has two nodes numbered {}", tree_ids[i],
                        node_ids[i]);
  }
  const auto position_of = [&](int64_t tree, int64_t node) {
    const auto found = positions[tree].find(node);
    require<ModelError>(found != positions[tree].end(), "tree {} has no node {}", tree, node);
    return found->second;
  };

  trees.nodes.resize(count);
  for (size_t i = 0; i < count; ++i) {
    if (modes[i] == "LEAF") continue;
    const auto test = static_cast<Branch::Test>(std::ranges::find(kTestNames, modes[i]) - std::begin(kTestNames));
    require<ModelError>(test < Branch::Test::kMember, "{:?} is not a mode of a node", modes[i]);
    trees.nodes[i] = Branch{test,
                            features[i],
                            thresholds[i],
                            nan_passes[i] != 0,
                            position_of(tree_ids[i], true_ids[i]),
                            position_of(tree_ids[i], false_ids[i])};
  }

  const std::vector<double> weights = reals_or_tensor(call, votes + "_weights");
  const Integers voting_trees = integer_column(call, votes + "_treeids", weights.size());
  const Integers voting_nodes = integer_column(call, votes + "_nodeids", weights.size());
  const Integers voted_for = integer_column(call, votes + "_ids", weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    // Old converters gave branches weights too, which mean nothing.
    if (auto* leaf = std::get_if<Leaf>(&trees.nodes[position_of(voting_trees[i], voting_nodes[i])]))
      leaf->push_back({voted_for[i], weights[i]});
  }
  return trees;
}

DecisionTrees trees_by_position(const Call& call) {
  const Integers modes = call.literal("nodes_modes").integers();
  const size_t count = modes.size();
  const std::vector<double> thresholds = of_length(call.literal("nodes_splits").reals(), "nodes_splits", count);
  const Integers features = integer_column(call, "nodes_featureids", count);
  const Integers nan_passes = nan_column(call, count);
  const std::vector<double> weights = call.literal("leaf_weights").reals();
  const Integers targets = integer_column(call, "leaf_targetids", weights.size());
  const auto position_of = [&](int64_t index, bool is_leaf) {
    const size_t known = is_leaf ? weights.size() : count;
    require<ModelError>(index >= 0 && std::cmp_less(index, known), "there is no {} {}", is_leaf ? "leaf" : "node",
                        index);
    return static_cast<size_t>(index) + (is_leaf ? count : 0);
  };
  const auto children = [&](const std::string& side) {
    const Integers ids = integer_column(call, "nodes_" + side + "nodeids", count);
    const Integers are_leaves = integer_column(call, "nodes_" + side + "leafs", count);
    std::vector<size_t> found(count);
    for (size_t i = 0; i < count; ++i) found[i] = position_of(ids[i], are_leaves[i] != 0);
    return found;
  };
  const std::vector<size_t> if_true = children("true");
  const std::vector<size_t> if_false = children("false");
  const std::vector<double> members =
      call.attribute("membership_values") ? call.literal("membership_values").reals() : std::vector<double>();

  DecisionTrees trees{.targets = call.integer("n_targets", 1)};
  auto next_set = members.begin();
  for (size_t i = 0; i < count; ++i) {
    require<ModelError>(modes[i] >= 0 && modes[i] < std::ssize(kTestNames), "{} is not a mode of a node", modes[i]);
    Branch branch{
        static_cast<Branch::Test>(modes[i]), features[i], thresholds[i], nan_passes[i] != 0, if_true[i], if_false[i]};
    if (branch.test == Branch::Test::kMember) {  // a NaN ends each set
      require<ModelError>(next_set != members.end(), "\"membership_values\" has too few sets");
      const auto end = std::find_if(next_set, members.end(), [](double member) { return std::isnan(member); });
      branch.members.assign(next_set, end);
      next_set = end == members.end() ? end : end + 1;
    }
    trees.nodes.emplace_back(std::move(branch));
  }
  for (size_t i = 0; i < weights.size(); ++i) trees.nodes.emplace_back(Leaf{{targets[i], weights[i]}});
  for (const int64_t root : call.integers("tree_roots")) trees.roots.push_back(position_of(root, false));
  return trees;
}

// In f64 if the features are, and else in f32.
Value totals_of(const Call& call, const DecisionTrees& trees, Aggregate aggregate) {
  const Value x = feature_rows(call, call[0].dtype() == DType::kF64 ? DType::kF64 : DType::kF32);
  if (aggregate == Aggregate::kSum) return combine_votes(trees, x, ScalarOp::kAdd);
  if (aggregate == Aggregate::kAverage)
    return combine_votes(trees, x, ScalarOp::kAdd) / static_cast<double>(std::max<size_t>(trees.roots.size(), 1));
  const ScalarOp op = aggregate == Aggregate::kMin ? ScalarOp::kMin : ScalarOp::kMax;
  const Value totals = combine_votes(trees, x, op);
  return select(equal(totals, identity_of(op, x.dtype()).real()), 0, totals);
}

Value with_base(Value totals, std::vector<double> base) {
  if (base.empty()) return totals;
  require<ModelError>(is_at_most(std::ssize(base), totals.size(1)), "there are {} base values for {} scores",
                      base.size(), totals.size(1));
  base.resize(totals.size(1).constant());
  return totals + totals.builder().constant(Literal::of_reals(totals.dtype(), {std::ssize(base)}, base));
}

Value tree_ensemble(const Call& call) {
  const int64_t aggregate = call.integer("aggregate_function", static_cast<int64_t>(Aggregate::kSum));
  const int64_t transform = call.integer("post_transform", 0);
  require<ModelError>(aggregate >= 0 && aggregate <= static_cast<int64_t>(Aggregate::kMax),
                      "{} is not an aggregate_function", aggregate);
  require<ModelError>(transform >= 0 && transform <= static_cast<int64_t>(PostTransform::kProbit),
                      "{} is not a post_transform", transform);
  const Value totals = totals_of(call, trees_by_position(call), static_cast<Aggregate>(aggregate));
  return cast(transform_scores(totals, static_cast<PostTransform>(transform)), call[0].dtype());
}

Value tree_ensemble_regressor(const Call& call) {
  const std::string_view name = call.choice("aggregate_function", {"SUM", "AVERAGE", "MIN", "MAX"});
  const Aggregate aggregate = name == "SUM"       ? Aggregate::kSum
                              : name == "AVERAGE" ? Aggregate::kAverage
                              : name == "MIN"     ? Aggregate::kMin
                                                  : Aggregate::kMax;
  const Value totals = totals_of(call, trees_by_ids(call, "target", call.integer("n_targets", 1)), aggregate);
  const Value scores = with_base(totals, reals_or_tensor(call, "base_values"));
  return transform_scores(cast(scores, DType::kF32), post_transform_of(call));
}

Items tree_ensemble_classifier(const Call& call) {
  const Integers labels = class_labels(call, "classlabels_int64s");
  const Integers voted_for = call.integers("class_ids", Integers());
  const std::vector<double> base = reals_or_tensor(call, "base_values");
  const PostTransform transform = post_transform_of(call);
  const auto scores_of = [&](int64_t targets) {
    return with_base(totals_of(call, trees_by_ids(call, "class", targets), Aggregate::kSum), base);
  };
  const bool has_one_score =
      labels.size() == 2 && !voted_for.empty() && std::ranges::count(voted_for, voted_for[0]) == std::ssize(voted_for);
  if (!has_one_score) {
    const Value scores = scores_of(std::ssize(labels));
    return {label_of_best(scores, labels), transform_scores(cast(scores, DType::kF32), transform)};
  }

  // Converters give two classes one score, the second's, which they file under the first. If no vote is negative, it is
  // a probability.
  const bool is_probability =
      std::ranges::all_of(reals_or_tensor(call, "class_weights"), [](double weight) { return weight >= 0; });
  const bool stands_for_both = voted_for[0] == 0 && base.size() < 2;
  const Value scores = scores_of(stands_for_both ? 1 : 2);
  const Value label = label_of_two(slice(scores, 1, {voted_for[0], 1, 1}) > (is_probability ? 0.5 : 0.0), labels);
  const Value narrow = cast(scores, DType::kF32);
  return {label,
          stands_for_both ? scores_of_both(narrow, transform, is_probability) : transform_scores(narrow, transform)};
}

constexpr Operator kOperators[] = {
    {"ai.onnx.ml.TreeEnsemble", 1, tree_ensemble},
    {"ai.onnx.ml.TreeEnsembleClassifier", 1, tree_ensemble_classifier},
    {"ai.onnx.ml.TreeEnsembleRegressor", 1, tree_ensemble_regressor},
};

}  // namespace

OperatorSection tree_ensemble_operators() { return {"Tree ensembles", kOperators}; }

}  // namespace pumice::onnx

// Decision trees. A thread takes one row down all the trees of a group, for a few columns of the leaves. Neighbouring
// threads have neighbouring rows, so that they start at the same nodes.
#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/scalar_ops.hpp"
#include "gpu/kernels/standalone.hpp"

namespace pumice::gpu {
namespace {

// The totals that a thread keeps. Wider leaves are shared among threads, which each repeat the descents.
constexpr int64_t kMostColumns = 16;

Expr last_index(const plan::Access& table, size_t axis) { return table.layout.extent(axis).constant() - 1; }

// The row of the leaves that a row of keys reaches from a root.
Expr descend(Context& context, const op::Forest& forest, Expr row, Expr root) {
  Kernel& k = context.k;
  const std::vector<plan::Access>& operands = context.job.step.standalone->operands;
  const plan::Access &keys = operands[0], &nodes = operands[1];
  const auto index = [](Expr word, Expr last) { return min(convert(word, Type::kU32), last); };
  const auto node_at = [&](Expr at) {
    return context.load(nodes.tensor, at * op::Forest::kNodeWords, op::Forest::kNodeWords);
  };
  const Var at = k.var(index(bitcast(root, Type::kU32), last_index(nodes, 0)));
  const Var has_moved = k.var(true);
  const auto step = [&] {
    const Exprs node = node_at(at);
    const Expr key =
        context.load(keys.tensor, context.offset(keys.layout, row, index(node[0], last_index(keys, 1))), 1)[0];
    const Expr child = convert(node[3], Type::kU32);
    const Expr next = min(select(key - node[1] <= node[2], child, child + 1), last_index(nodes, 0));
    has_moved = next != at;
    at = next;
  };
  k.loop(0, forest.depth, 1, [&](Expr /*level*/) { k.when(has_moved, step); }, Unrolling::kNone);
  return index(node_at(at)[1], last_index(operands[3], 0));
}

}  // namespace

plan::Kernel generate_forest(const Job& job, const op::Forest& forest) {
  const plan::Standalone& step = *job.step.standalone;
  const plan::Access &roots = step.operands[2], &leaves = step.operands[3];
  const DType dtype = job.dtype(leaves.tensor);
  const Size rows = step.result.layout.extent(0);
  const int64_t groups = roots.layout.extent(0).constant();
  const int64_t width = leaves.layout.extent(1).constant();
  const int64_t bands = ceil_div(width, kMostColumns);
  const int64_t band_width = ceil_div(width, bands);

  Context context(job, std::min(64, job.largest_workgroup()));
  Kernel& k = context.k;
  context.for_each_thread(rows * groups * bands, [&](Expr index) {
    const Expr row = index % context.size(rows);
    const Expr group = index / context.size(rows) % groups;
    const Expr first = index / context.size(rows) / groups * band_width;
    std::vector<Var> totals;
    for (int64_t i = 0; i < band_width; ++i) totals.push_back(k.var(constant(k, identity_of(forest.op, dtype))));
    const auto add_tree = [&](Expr tree) {
      const Expr leaf =
          descend(context, forest, row, context.load(roots.tensor, context.offset(roots.layout, group, tree), 1)[0]);
      for (int64_t i = 0; i < band_width; ++i) {
        const Expr term = context.load(leaves.tensor, leaf * width + min(first + i, width - 1), 1)[0];
        totals[i] = combine(forest.op, totals[i], term, dtype);
      }
    };
    k.loop(0, roots.layout.extent(1).constant(), 1, add_tree, Unrolling::kNone);
    for (int64_t i = 0; i < band_width; ++i) {
      k.when(first + i < width,
             [&] { context.store(step.result.tensor, (row * groups + group) * width + first + i, {totals[i]}); });
    }
  });
  return {{context.finish("forest")}};
}

}  // namespace pumice::gpu

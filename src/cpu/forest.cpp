// Decision trees. A step down a tree waits for two loads, and which way it goes cannot be predicted. So several
// descents go side by side, without a branch.
#include <algorithm>

#include "cpu/standalone.hpp"

namespace pumice::cpu {
namespace {

template <typename Word, typename Real>
class Forest final : public Routine {
 public:
  Forest(const plan::Standalone& standalone, Specializer& specializer)
      : forest_(std::get<op::Forest>(standalone.op)),
        keys_(specializer.view(standalone.operands[0])),
        nodes_(specializer.view(standalone.operands[1])),
        roots_(specializer.view(standalone.operands[2])),
        leaves_(specializer.view(standalone.operands[3])),
        result_(specializer.view(standalone.result)),
        blocks_(Cuts::even(keys_.axes[0].extent(), kBlockRows, kDescents)) {
    const int64_t cycles = blocks_.size * roots_.axes[1].extent() * (3 * forest_.depth + width());
    WorkspaceLayout workspace;
    totals_ = workspace.reserve<Real>(blocks_.size * width());
    work_ = work_of(blocks_.count() * roots_.axes[0].extent(), cycles, workspace);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t group = item.index / blocks_.count();
      const Range rows = blocks_[item.index % blocks_.count()];
      Real* totals = totals_.in(item.workspace);
      std::fill_n(totals, rows.count * width(), static_cast<Real>(identity_of(forest_.op, result_.dtype).real()));
      evaluate(group, rows, totals, bindings);
      for (int64_t row = 0; row < rows.count; ++row)
        std::copy_n(totals + row * width(), width(), result_.at<Real>(rows.begin + row, bindings) + group * width());
    });
  }

 private:
  static constexpr int64_t kDescents = 8;
  // Rows go down one tree before the next, while that tree is in the cache.
  static constexpr int64_t kBlockRows = 256;

  struct TreeNode {
    Word feature, low, span, child;
  };

  int64_t width() const { return leaves_.axes[1].extent(); }

  // Neighbouring descents are of one tree and several rows, or where there are few rows, of several trees.
  void evaluate(int64_t group, Range rows, Real* totals, Bindings bindings) const {
    const auto* nodes = nodes_.origin<TreeNode>(bindings);
    const auto* roots = roots_.at<uint32_t>(group, bindings);
    const Word* keys = keys_.at<Word>(rows.begin, bindings);
    const Real* leaves = leaves_.origin<Real>(bindings);
    const int64_t trees = roots_.axes[1].extent(), features = keys_.axes[1].extent(), columns = width();
    const Word last_node = nodes_.axes[0].extent() - 1, last_leaf = leaves_.axes[0].extent() - 1;
    const Word last_feature = features - 1;

    for (int64_t tree = 0, next_row = 0; tree < trees;) {
      std::array<Word, kDescents> at = {};
      std::array<int64_t, kDescents> row = {};
      std::array<const Word*, kDescents> own;
      int64_t count = 0;
      for (; count < kDescents && tree < trees; ++count) {
        at[count] = std::min<Word>(roots[tree], last_node);
        row[count] = next_row++;
        if (next_row == rows.count) next_row = 0, ++tree;
      }
      for (int64_t i = 0; i < kDescents; ++i) own[i] = keys + row[i] * features;

      for (int64_t level = 0; level < forest_.depth; ++level) {
        Word moved = 0;
#pragma GCC unroll 8
        for (int64_t i = 0; i < kDescents; ++i) {
          const TreeNode& node = nodes[at[i]];
          const bool is_outside = own[i][std::min(node.feature, last_feature)] - node.low > node.span;
          const Word next = std::min<Word>(node.child + is_outside, last_node);
          moved |= next ^ at[i];
          at[i] = next;
        }
        if (moved == 0) break;
      }

      for (int64_t i = 0; i < count; ++i) {
        const Real* leaf = leaves + std::min(nodes[at[i]].low, last_leaf) * columns;
        Real* total = totals + row[i] * columns;
        if (forest_.op == ScalarOp::kAdd) {
          for (int64_t column = 0; column < columns; ++column) total[column] += leaf[column];
        } else {
          for (int64_t column = 0; column < columns; ++column)
            total[column] = combined(forest_.op, total[column], leaf[column]);
        }
      }
    }
  }

  op::Forest forest_;
  View keys_, nodes_, roots_, leaves_, result_;
  Cuts blocks_;
  Place<Real> totals_;
  ThreadPool::Work work_;
};

template <typename Word>
std::unique_ptr<Routine> make_forest_of(const plan::Standalone& standalone, Specializer& specializer) {
  if (specializer.tensor(standalone.result.tensor).dtype == DType::kF64)
    return std::make_unique<Forest<Word, double>>(standalone, specializer);
  return std::make_unique<Forest<Word, float>>(standalone, specializer);
}

}  // namespace

std::unique_ptr<Routine> make_forest(const plan::Standalone& standalone, Specializer& specializer) {
  return specializer.tensor(standalone.operands[0].tensor).dtype == DType::kU64
             ? make_forest_of<uint64_t>(standalone, specializer)
             : make_forest_of<uint32_t>(standalone, specializer);
}

}  // namespace pumice::cpu

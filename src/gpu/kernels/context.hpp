// What every generator works with: the kernel under construction, the step's sizes, and its tensors.
#pragma once

#include <cmath>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "gpu/lang/kernel.hpp"
#include "plan/backend.hpp"

namespace pumice::gpu {

/// The values of consecutive elements.
using Exprs = std::vector<Expr>;

/// What one binding holds: a tensor, or a part of one that is longer than the device can bind.
struct Page {
  plan::TensorId tensor = 0;
  int index = 0;
  bool operator==(const Page&) const = default;
};

struct FragmentLayout;

/// Configurations in the order of their estimated costs, without those that cost infinity.
template <typename Configuration>
std::vector<Configuration> best_first(std::vector<std::pair<double, Configuration>> costed) {
  std::multimap<double, size_t> order;
  for (size_t i = 0; i < costed.size(); ++i) order.emplace(costed[i].first, i);
  order.erase(INFINITY);
  std::vector<Configuration> ranked;
  ranked.reserve(order.size());
  for (const auto& [cost, index] : order) ranked.push_back(std::move(costed[index].second));
  return ranked;
}

struct Choice {
  int index = 0;
  int count = 1;  ///< Of the candidates that the generator offered.
};

/// A step to generate kernels for, and the sizes and device that they are for.
struct Job {
  const plan::Plan& plan;
  const plan::Step& step;
  plan::Capacity capacity;
  Target target;
  const FragmentLayout* fragment_layout = nullptr;              ///< If it is known, and the step could use it.
  std::shared_ptr<Choice> choice = std::make_shared<Choice>();  ///< Copies of the job share it.

  /// One of a generator's candidate configurations, which it gives best guess first: that one, unless tuning wants
  /// another. A step has one choice, so a second call takes the same place in its list.
  template <typename Configuration>
  Configuration pick(const std::vector<Configuration>& ranked) const {
    const int count = static_cast<int>(ranked.size());
    choice->count = std::max(choice->count, count);
    return ranked.at(choice->index < count ? choice->index : 0);
  }

  int64_t most(const Size& size) const { return size.bounds(capacity).high; }
  /// The size by which to choose a configuration: itself if it is constant, and else the top of its class. Classes are
  /// few and wide, since each may cost a compilation.
  int64_t typical(const Size& size) const;
  /// The largest power of two of threads that a workgroup may have.
  int largest_workgroup() const;
  /// Of the step's anchor.
  std::span<const plan::Access> operands() const {
    return step.anchor ? step.anchor->operands : std::span<const plan::Access>();
  }
  const plan::Access& operand(size_t index) const { return operands()[index]; }
  DType dtype(plan::TensorId tensor) const {
    return tensor == plan::kScratch ? DType::kF32 : plan.tensors[tensor].dtype;
  }

  int count_pages(plan::TensorId tensor) const;
  /// By binding, for a launch that binds these tensors.
  std::vector<Page> pages_of(std::span<const plan::TensorId> tensors) const;
  int count_bindings(std::span<const plan::TensorId> tensors) const {
    return static_cast<int>(pages_of(tensors).size());
  }
};

class Context {
 public:
  Context(const Job& job, int threads, std::vector<ArrayDeclaration> arrays = {});

  const Job& job;
  Kernel k;

  /// As a u32, which wraps where it is negative.
  Expr size(const Size& size);
  /// How far `index`, which must be in range, moves along an axis.
  Expr offset(const plan::AxisLayout& axis, Expr index);
  /// Where these indices on the layout's first two axes lie, with 0 on any others.
  Expr offset(const plan::Layout& layout, Expr first, Expr second);
  /// How much further on the lookup, if there is one, puts an operand's elements at those indices.
  Expr offset(const plan::OperandLookup* lookup, Expr first, Expr second);

  /// Runs `body` with the workgroup's index, in the first `count` workgroups. The grid is sized for the capacity.
  void for_each_workgroup(const Size& count, const std::function<void(Expr)>& body);
  /// The same for threads that work alone, with the thread's index in the grid.
  void for_each_thread(const Size& count, const std::function<void(Expr)>& body);

  // A run is a power of two of elements, at an offset that is a multiple of their number.

  /// A run's bytes as 32-bit words. A run of under four bytes fills the low end of one.
  std::vector<Expr> fetch(plan::TensorId tensor, Expr offset, int count);
  Exprs load(plan::TensorId tensor, Expr offset, int count);
  void store(plan::TensorId tensor, Expr offset, const Exprs& components);

  /// `each` elements for each thread in shared memory. All users share it, so each must end with a barrier.
  Memory exchange(Type element, int each = 1);

  /// The binding of the tensor's first page.
  int bind(plan::TensorId tensor);

  /// The launch holds a draft, which `lower` makes a program.
  plan::Launch finish(std::string name) const;

 private:
  Expr atom(const Size::Atom& atom);
  /// Calls `access` on the binding that holds element `index` of the tensor, seen as an array of `element`.
  void in_page(plan::TensorId tensor, Type element, Expr index, const std::function<void(Memory, Expr)>& access);
  Expr read(plan::TensorId tensor, Type element, Expr index);
  std::optional<Type> narrow_type(int bytes) const;

  std::vector<plan::TensorId> bindings_;
  std::vector<Expr> symbols_;
  std::map<std::pair<Type, int>, Memory> exchanges_;
  Grid workgroups_ = {1, 1, 1};
};

/// Whether `count` elements along `axis`, from any multiple of `count`, are a run that `Context` can move at once.
bool has_runs(const plan::Layout& layout, size_t axis, int count);

/// The least power of two that reaches `count`, or `limit`.
int power_of_two_above(int64_t count, int limit);

/// The longest run, of at most `limit` elements, that `extent` divides into.
int longest_run(const Size& extent, int limit);

}  // namespace pumice::gpu

// The heart of fusion: decides which step computes each value, and which values ever reach memory.
//
// Nodes arrive in order. An anchor or a reduction opens a *group*, the makings of a step. An elementwise node or view
// joins the latest group among its operands', if those of them that come from there are in registers at the right
// point of its space. As it can then depend on earlier groups only, no cycle arises. Any other such node stays *lazy*:
// whoever needs it computes it again, or, where that is dear, it gets a map step of its own. A value is stored only
// once something asks for it in memory.
//
// A *placement* ties a value to a group: it is the layout that gives, for each point of the group's space, the
// row-major position of the value's element that belongs there.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "base/target.hpp"
#include "graph/graph.hpp"
#include "plan/step_builder.hpp"

namespace pumice::plan {

class Grouping {
 public:
  Grouping(Plan& plan, const Graph& graph, const Target& target);

  /// Steps made from now on go into `segment`, and nothing joins the earlier ones.
  void start_segment(size_t segment);

  /// Has each step that wants a small lazy value compute it, however dear, so that none waits for another. That takes
  /// longer to compile, which only a loop's body repays.
  void recompute_small_values() { recomputes_small_values_ = true; }

  /// Says where a value is that no step computes: a parameter, a constant, or the result of control flow.
  void define(Ref value, Access where);
  void add_elementwise_or_view(Ref value);
  void add_reduction(Ref value);
  void add_anchor(Ref value, Anchor anchor);
  /// Adds a value that was put together in `where` by calls of `write`.
  void add_assembled(Ref value, Access where);
  /// Adds a scatter whose data is in `where`, a dense tensor that nothing else writes.
  void add_scatter(Ref value, Access where);
  /// Adds a scan or a sort.
  void add_ordering(Ref value);
  /// Adds a primitive that takes dense tensors. Of `standalone`, only the primitive is given.
  void add_standalone(Ref value, Standalone standalone);
  /// Adds a concatenation into `where`, a dense tensor, with as many parts to a step as the device can bind.
  void add_wide_concat(Ref value, const Access& where);

  /// Whether the value, or what it is a view of, is in a tensor already.
  bool is_stored(Ref value);
  /// Where the value is in memory, with a layout of its shape.
  Access in_memory(Ref value);
  /// For a value that has yet to be stored, and is a view of a clamped gather: where the gather's data and indices lie
  /// in the value's shape. Of the lookup, `operand` is not set.
  std::optional<std::pair<Access, OperandLookup>> as_lookup(Ref value);
  /// As `in_memory`, but dense and in a temporary tensor of its own.
  Access in_dense_copy(Ref value);
  /// The same, with its axes lying in `order`, outermost first.
  Access in_ordered_copy(Ref value, const Axes& order);
  /// Stores the value at `where`, which has the value's shape, or one that the value, a scalar, is repeated over.
  void write(Ref value, const Access& where);
  /// The same, where no step of this graph reads what is stored.
  void write_result(Ref value, const Access& where);

  /// Adds the steps to their segments, each after those that it reads from.
  void finish() &&;

 private:
  struct FusionGroup {
    StepBuilder builder;
    size_t segment = 0;
    std::optional<Layout> reduced_placement;  ///< Of the operand of the reduction that opened it.
    int members = 0;
    int bindings = 0;  ///< At most: the tensors it reads, and the members that something outside may yet ask for.
    std::multimap<Ref, std::pair<Layout, InstructionId>> emitted;
    int latest_group = -1;  ///< Of a finished map: the last group that it depends on.
    /// Of a map that stores a lazy value: a group that has computed it already, and whose work the map repeats.
    std::optional<size_t> repeated_group;
  };

  struct Residence {
    InstructionId instruction = 0;
    Layout placement;
  };

  struct ValueInfo {
    int latest_group = -1;               ///< The last group that the value depends on.
    std::optional<Residence> residence;  ///< If it is a member of that group.
    int outside_uses = 0;
    std::optional<Access> memory;
    // What computing a lazy value takes.
    int cost = 0;
    std::vector<Ref> leaves;
    std::optional<size_t> computed_by;
    std::optional<size_t> latest_map;  ///< The last finished map that has each of its elements in a register.
  };

  ValueInfo& info_of(Ref value) { return values_[value.node][value.result]; }
  bool is_lazy(Ref value) { return !info_of(value).residence && !info_of(value).memory; }
  bool is_immediate(Ref value) const {
    return graph_[value].as<op::Constant>() && element_count(graph_.type(value).shape) == 1;
  }
  int latest_group_of(const Node& node);
  std::vector<Ref> leaves_of(const Node& node, std::optional<size_t> outside_of = std::nullopt);

  size_t open_group(const std::string& name, const Size& rows, const Size& columns, std::optional<Anchor> anchor = {});
  bool can_take(size_t group, const Node& node);
  void admit(size_t group, Ref value, InstructionId instruction, Layout placement);
  bool try_join(size_t group, Ref value);
  std::vector<Layout> candidate_placements(size_t group, const Node& node);
  void make_lazy(Ref value);
  int cost_without_repeats(Ref value);
  void finish_map(size_t group, int latest_group);
  bool try_storing_from_map(Ref value, const Access& where, bool is_result);
  void place_standalone(Ref value, const Shape& space, Standalone standalone, Access where);

  // In grouping_bodies.cpp.
  InstructionId emit(size_t group, Ref value, const Layout& placement);
  bool is_worth_recomputing(size_t group, Ref value, const Layout& placement);
  std::optional<InstructionId> compute(size_t group, Ref value, const Layout& placement);
  std::optional<InstructionId> compute_gather(size_t group, const Node& node, const Layout& placement);
  InstructionId compute_sizes(size_t group, const op::Sizes& sizes, const Layout& placement);
  std::optional<Layout> operand_placement(const Node& node, Ref operand, const Layout& placement) const;

  Plan& plan_;
  const Graph& graph_;
  int max_bindings_;
  bool recomputes_small_values_ = false;
  std::vector<std::vector<ValueInfo>> values_;
  std::deque<FusionGroup> groups_;
  size_t segment_ = 0;
  int first_open_group_ = 0;
  std::optional<size_t> last_row_group_;
};

}  // namespace pumice::plan

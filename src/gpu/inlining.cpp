// Merges steps around mat-vecs.
#include "gpu/inlining.hpp"

#include <algorithm>
#include <ranges>

#include "gpu/kernels/matvec.hpp"
#include "gpu/kernels/matvec_rows.hpp"

namespace pumice::gpu {
namespace {

using plan::Step;
using plan::TensorId;

// Every workgroup computes the staged elements again. With more than this, that takes longer than starting a kernel.
constexpr int64_t kMaxStagedElements = 8192;
constexpr size_t kMaxInlinedLoads = 2;

// Whether the step can run inside any kernel on any GPU: it has only plain stores, cannot fault, and needs no f64.
bool is_plain(const Step& step) {
  const auto is_awkward = [](const plan::Instruction& one) {
    return one.as<plan::body::Lookup>() || one.dtype == DType::kF64;
  };
  return !step.standalone && std::ranges::none_of(step.body, is_awkward) &&
         std::ranges::none_of(step.stores, [](const plan::Store& store) { return store.index || store.once_per_row; });
}

size_t count_loads(const Step& step, TensorId tensor) {
  return std::ranges::count_if(step.body, [&](const plan::Instruction& instruction) {
    return instruction.as<plan::body::Load>() && instruction.as<plan::body::Load>()->from.tensor == tensor;
  });
}

class Inliner {
 public:
  Inliner(plan::Plan& plan, plan::Capacity capacity, const Target& target, const FragmentLayout* layout)
      : plan_(plan),
        capacity_(capacity),
        target_(target),
        layout_(layout),
        readers_(plan.tensors.size()),
        writers_(plan.tensors.size()) {
    for (plan::Segment& segment : plan.segments) {
      for (Step& step : segment) {
        for (const TensorId tensor : step.reads()) ++readers_[tensor];
        for (const TensorId tensor : step.writes()) writers_[tensor].push_back(&step);
      }
    }
  }

  bool run() && {
    for (plan::Segment& segment : plan_.segments) {
      for (Step& step : segment) {
        if (is_matvec(job_for(step), step)) try_staging(segment, step);
        for (const TensorId tensor : step.reads()) try_inlining_matvec(segment, step, tensor);
      }
    }
    for (plan::Segment& segment : plan_.segments) {
      std::erase_if(segment, [&](const Step& step) {
        return std::ranges::all_of(step.writes(),
                                   [&](TensorId tensor) { return is_temporary(tensor) && readers_[tensor] == 0; });
      });
    }
    return has_changed_;
  }

 private:
  Job job_for(const Step& step) const { return {plan_, step, capacity_, target_, layout_}; }
  bool is_temporary(TensorId tensor) const { return plan_.tensors[tensor].role == plan::Tensor::Role::kTemporary; }
  bool equals(const Size& size, int64_t number) const { return size.bounds(capacity_) == Interval{number, number}; }

  // The one step that writes the tensor, if it could as well run where `user` does.
  Step* movable_writer(const plan::Segment& segment, const Step& user, TensorId tensor) const {
    const auto lies_in = [](const Step* step, const Step* first, const Step* end) {
      return std::less_equal()(first, step) && std::less()(step, end);
    };
    if (!is_temporary(tensor) || writers_[tensor].size() != 1) return nullptr;
    Step* writer = writers_[tensor][0];
    if (!lies_in(writer, segment.data(), &user) || !is_plain(*writer)) return nullptr;
    for (const TensorId source : writer->reads()) {
      if (std::ranges::any_of(writers_[source], [&](const Step* step) { return lies_in(step, writer, &user + 1); }))
        return nullptr;
    }
    return writer;
  }

  bool try_replacing(Step& step, Step merged) {
    std::vector<TensorId> bound = merged.reads();
    std::ranges::copy(merged.writes(), std::back_inserter(bound));
    int64_t staged = 0;
    for (const Step& inlined : merged.inlined)
      staged += inlined.anchor ? 0 : job_for(step).typical(plan_.tensors[inlined.stores[0].to.tensor].elements);
    const bool needs_f64 = std::ranges::count(step.body, DType::kF64, &plan::Instruction::dtype) > 0;
    if (needs_f64 || job_for(step).count_bindings(bound) >= target_.max_bindings ||
        staged > std::min<int64_t>(kMaxStagedElements, target_.shared_memory_bytes / 6)) {
      return false;
    }
    for (const TensorId tensor : step.reads()) --readers_[tensor];
    step = std::move(merged);
    for (const TensorId tensor : step.reads()) ++readers_[tensor];
    return has_changed_ = true;
  }

  void try_staging(const plan::Segment& segment, Step& step) {
    const auto& [tensor, layout] = step.anchor->operands[0];
    const plan::Access& weights = step.anchor->operands[1];
    const Step* writer = movable_writer(segment, step, tensor);
    const bool has_wide_chunks = plan_.tensors[weights.tensor].pack || has_runs(weights.layout, 1, kStagedRun);
    if (!writer || writer->anchor || !writer->inlined.empty() || !has_runs(layout, 2, kStagedRun) || !has_wide_chunks)
      return;
    if (!step.rows.is_constant() && !equals(step.rows, 1)) return;  // or each number of rows would be compiled
    Step rest = step;
    rest.anchor->operands.erase(rest.anchor->operands.begin());
    if (std::ranges::count(rest.reads(), tensor) > 0) return;

    Step merged = step;
    Step& staged = merged.inlined.emplace_back(*writer);
    std::erase_if(staged.stores, [&](const plan::Store& store) { return store.to.tensor != tensor; });
    // Rounding the rows gains more than staging them does, where shared memory has no room for both.
    if (rounds_to_bytes(job_for(step), step) && !rounds_to_bytes(job_for(merged), merged)) return;
    if (staged.stores.size() == 1 && has_runs(staged.stores[0].to.layout, 1, kStagedRun))
      try_replacing(step, std::move(merged));
  }

  bool is_one_row_matvec(const Step& step) const { return is_matvec(job_for(step), step) && equals(step.rows, 1); }

  // Whether each column lands at its own index.
  bool is_dense_row(const plan::Layout& layout) const {
    int64_t stride = 1;
    for (const plan::Digit& digit : layout.axes[1] | std::views::reverse) {
      const int64_t extent = digit.extent.bounds(capacity_).high;
      if (extent != 1 && !(equals(digit.extent, extent) && equals(digit.stride, stride))) return false;
      stride *= extent;
    }
    return equals(layout.offset, 0);
  }

  void try_inlining_matvec(const plan::Segment& segment, Step& step, TensorId tensor) {
    const auto has_inlined_matvec = [](const Step& one) {
      return std::ranges::any_of(one.inlined, [](const Step& inlined) { return inlined.anchor.has_value(); });
    };
    const bool can_host = step.anchor ? is_one_row_matvec(step) : !step.has_reductions() && !step.standalone;
    Step* writer = can_host && !has_inlined_matvec(step) ? movable_writer(segment, step, tensor) : nullptr;
    if (!writer || !is_one_row_matvec(*writer) || has_inlined_matvec(*writer) || !writer->columns.is_constant() ||
        !equals(step.rows * step.columns, writer->columns.constant())) {
      return;
    }
    Step rest = step;
    std::erase_if(rest.body, [](const plan::Instruction& instruction) { return instruction.as<plan::body::Load>(); });
    size_t loads = 0;
    for (const plan::Store& store : writer->stores) {
      const TensorId result = store.to.tensor;
      loads += count_loads(step, result);
      const bool is_only_loaded_here =
          readers_[result] == 1 && count_loads(step, result) > 0 && std::ranges::count(rest.reads(), result) == 0;
      if (!is_only_loaded_here || movable_writer(segment, step, result) != writer || !is_dense_row(store.to.layout))
        return;
    }
    if (loads > kMaxInlinedLoads) return;

    // A tensor is staged for all of a step's uses of it, or for none.
    const bool has_one_left = step.anchor && step.anchor->operands[0].tensor == writer->anchor->operands[0].tensor;
    if (step.anchor && (has_one_left ? step.inlined.size() != writer->inlined.size()
                                     : !step.inlined.empty() || !writer->inlined.empty()))
      return;
    if (!writer->inlined.empty() && count_loads(step, writer->anchor->operands[0].tensor) > 0) return;
    Step merged = step;
    merged.inlined = writer->inlined;
    merged.inlined.emplace_back(*writer).inlined.clear();
    if (!try_replacing(step, std::move(merged))) return;
    for (const TensorId source : writer->reads()) --readers_[source];
  }

  plan::Plan& plan_;
  plan::Capacity capacity_;
  const Target& target_;
  const FragmentLayout* layout_;
  std::vector<int> readers_;                 // by tensor
  std::vector<std::vector<Step*>> writers_;  // likewise
  bool has_changed_ = false;
};

}  // namespace

std::optional<plan::Plan> inline_small_steps(const plan::Plan& plan, plan::Capacity capacity, const Target& target,
                                             const FragmentLayout* layout) {
  const auto has_matvec = [&](const plan::Segment& segment) {
    return std::ranges::any_of(
        segment, [&](const Step& step) { return is_matvec({plan, step, capacity, target, layout}, step); });
  };
  if (std::ranges::none_of(plan.segments, has_matvec)) return std::nullopt;
  plan::Plan merged = plan;
  return Inliner(merged, capacity, target, layout).run() ? std::optional(std::move(merged)) : std::nullopt;
}

}  // namespace pumice::gpu

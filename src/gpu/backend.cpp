// The GPU back end: generates a kernel for each step of a plan.
#include "gpu/backend.hpp"

#include <algorithm>
#include <mutex>
#include <ranges>

#include "base/check.hpp"
#include "base/visit.hpp"
#include "gpu/inlining.hpp"
#include "gpu/kernels/fragment_layout.hpp"
#include "gpu/kernels/gemm.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/matvec.hpp"
#include "gpu/kernels/standalone.hpp"
#include "gpu/kernels/tile_accumulator.hpp"
#include "gpu/lowering/lowering.hpp"
#include "gpu/packing.hpp"

namespace pumice::gpu {
namespace {

plan::Kernel generate_standalone(const Job& job) {
  return match(
      job.step.standalone->op,  //
      [&](const op::Scan& scan) { return generate_scan(job, scan); },
      [&](const op::Sort& sort) { return generate_sort(job, sort); },
      [&](const op::Concat&) { return generate_concat(job); },
      [&](const op::Suppress&) { return generate_suppression(job); },
      [&](const op::Forest& forest) { return generate_forest(job, forest); },
      [](const op::Recurrence&) -> plan::Kernel { internal_error("a recurrent layer was not spelled out for a GPU"); });
}

plan::Kernel generate(const Job& job) {
  const plan::Step& step = job.step;
  if (job.most(step.rows) <= 0) return {};
  if (step.has_reductions()) return generate_rows(job);
  if (job.most(step.columns) <= 0) return {};
  if (step.standalone) return generate_standalone(job);
  if (!step.inlined.empty() || is_matvec(job, step)) return generate_matvec(job);
  if (!step.anchor) return generate_map(job);
  const bool depthwise = is_depthwise(*step.anchor);
  return match(
      step.anchor->op,  //
      [&](const op::MatMul&) { return generate_matmul(job); },
      [&](const op::Convolution& conv) {
        return depthwise ? generate_depthwise(job, conv) : generate_convolution(job, conv);
      },
      [&](const op::Pool& pool) { return generate_pool(job, pool); },
      [&](const op::Attention& attention) { return generate_attention(job, attention); },
      [&](const op::AttentionMatMul& matmul) { return generate_attention_matmul(job, matmul); });
}

class GpuBackend final : public plan::Backend {
 public:
  explicit GpuBackend(hal::Device& device) : device_(device), target_(device.target()) {}

  void pack_weights(plan::Plan& plan) const override { gpu::pack_weights(plan, target_); }

  // The checked mode names the node at fault, so there each keeps its own kernel.
  std::optional<plan::Plan> refine(const plan::Plan& plan, plan::Capacity capacity) const override {
    if (!target_.fast_paths.fusion || target_.is_checked) return std::nullopt;
    const bool has_codes =
        std::ranges::any_of(plan.tensors, [](const plan::Tensor& one) { return one.block_format.has_value(); });
    const bool needs_layout = has_codes && target_.fragment && target_.fast_paths.fragment_layout;
    return inline_small_steps(plan, capacity, target_, needs_layout ? fragment_layout() : nullptr);
  }

  plan::Kernel compile(const plan::Plan& plan, const plan::Step& step, plan::Capacity capacity,
                       plan::Variant variant) const override {
    Job job{plan, step, capacity, target_};
    job.choice->index = variant.choice;
    job.target.max_workgroup_threads = std::min(target_.max_workgroup_threads, variant.max_threads);
    if (variant.plain) {
      job.target.fragment.reset();
      job.target.has_bf16_fragments = false;
      job.target.dots = {};
      job.target.subgroup_size = 1;
    }
    if (job.target.has_bf16_fragments && multiplies_bf16(job)) job.target.fragment_dtype = DType::kBF16;
    if (job.target.fragment && job.target.byte_fragment && job.operands().size() >= 2 && multiplies_bytes(job))
      job.target = with_byte_fragments(job.target);
    if (gains_from_fragment_layout(job)) job.fragment_layout = fragment_layout();
    plan::Kernel kernel = lower(job, generate(job));
    kernel.choices = job.choice->count;
    return kernel;
  }

 private:
  // Nothing else is ever rounded to bf16, which would lose too much.
  static bool multiplies_bf16(const Job& job) {
    const auto is_bf16 = [&](const plan::Access& operand) { return job.dtype(operand.tensor) == DType::kBF16; };
    return job.operands().size() >= 2 && std::ranges::all_of(job.operands() | std::views::take(3), is_bf16);
  }

  static bool gains_from_fragment_layout(const Job& job) {
    if (!job.target.fast_paths.fragment_layout || job.operands().size() < 2 || multiplies_bytes(job)) return false;
    // With quantised weights, the layout also decides how many rows are few enough for a mat-vec.
    const bool has_codes = job.plan.tensors[job.operand(1).tensor].block_format.has_value();
    return (has_codes || !is_matvec(job, job.step)) &&
           Engine::for_job(job, std::min<size_t>(job.operands().size(), 3)).cooperative();
  }

  const FragmentLayout* fragment_layout() const {
    const std::scoped_lock lock(mutex_);
    if (!is_probed_) fragment_layout_ = find_fragment_layout(device_);
    is_probed_ = true;
    return fragment_layout_ ? &*fragment_layout_ : nullptr;
  }

  hal::Device& device_;
  Target target_;
  mutable std::mutex mutex_;
  mutable bool is_probed_ = false;
  mutable std::optional<FragmentLayout> fragment_layout_;
};

}  // namespace

std::unique_ptr<plan::Backend> create_backend(hal::Device& device) { return std::make_unique<GpuBackend>(device); }

}  // namespace pumice::gpu

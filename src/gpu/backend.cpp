// The GPU back end: generates a kernel for each step of a plan.
#include "gpu/backend.hpp"

#include "base/visit.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/ordering.hpp"
#include "gpu/lowering/lowering.hpp"
#include "gpu/packing.hpp"

namespace pumice::gpu {
namespace {

plan::Kernel generate(const Job& job) {
  const plan::Step& step = job.step;
  if (job.most(step.rows) <= 0) return {};
  if (step.has_reductions()) return generate_rows(job);
  if (job.most(step.columns) <= 0) return {};
  if (step.ordering) return generate_ordering(job, *step.ordering);
  if (!step.anchor) return generate_map(job);
  const bool depthwise = is_depthwise(*step.anchor);
  return match(
      step.anchor->op,  //
      [&](const op::MatMul&) { return generate_matmul(job); },
      [&](const op::Convolution& conv) {
        return depthwise ? generate_depthwise(job, conv) : generate_convolution(job, conv);
      },
      [&](const op::Pool& pool) { return generate_pool(job, pool); },
      [&](const op::Attention& attention) { return generate_attention(job, attention); });
}

class GpuBackend final : public plan::Backend {
 public:
  explicit GpuBackend(const Target& target) : target_(target) {}

  void pack_weights(plan::Plan& plan) const override { gpu::pack_weights(plan, target_.fast_paths); }

  plan::Kernel compile(const plan::Plan& plan, const plan::Step& step, plan::Capacity capacity,
                       plan::Variant variant) const override {
    Job job{plan, step, capacity, target_};
    job.choice->index = variant.choice;
    if (variant.plain) {
      job.target.fragment.reset();
      job.target.subgroup_size = 1;
    }
    Job unbounded = job;
    unbounded.target.max_bindings = INT32_MAX;
    plan::Kernel kernel = lower_drafts(job, generate(unbounded));
    kernel.choices = job.choice->count;
    return kernel;
  }

 private:
  Target target_;
};

}  // namespace

std::unique_ptr<plan::Backend> create_backend(const Target& target) { return std::make_unique<GpuBackend>(target); }

}  // namespace pumice::gpu

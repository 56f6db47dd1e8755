// From the kernels that generators draft to programs for one device: the passes on the kernel IR, then an emitter.
#include "gpu/lowering/lowering.hpp"

#include <algorithm>

#include "gpu/emit/opencl.hpp"
#include "gpu/emit/spirv.hpp"

namespace pumice::gpu {

plan::Kernel lower(const Job& job, plan::Kernel kernel) {
  if (job.target.is_checked && !kernel.launches.empty()) check_bounds(job, kernel);
  if (job.step.predicate) {
    for (plan::Launch& launch : kernel.launches) apply_predicate(job, *job.step.predicate, launch);
  }
  bundle_operands(job, kernel);
  for (plan::Launch& launch : kernel.launches) {
    KernelIr ir = std::move(draft_of(launch));
    launch.draft.reset();
    if (job.target.emulates_fragments) ir = emulate_fragments(ir, job.target);
    if (!job.target.int64) ir = split_wide_integers(ir);
    ir = tighten_floats(ir, job.target);
    const int bindings = job.count_bindings(launch.bindings);
    if (job.target.kind == Target::Kind::kOpenCl) {
      launch.program.code = emit_opencl(ir, bindings, job.target);
    } else {
      launch.program.code = SpirvKernel{emit_spirv(ir, job.target), bindings, ir.uses_subgroups()};
    }
  }
  return kernel;
}

plan::Launch launch_over_chunks(const Job& job, std::string name, const std::vector<plan::TensorId>& tensors,
                                const Size& count,
                                const std::function<void(std::span<const Memory> arrays, Expr index)>& move) {
  Context context(job, std::min(128, job.target.max_workgroup_threads));
  std::vector<Memory> arrays;
  arrays.reserve(tensors.size());
  for (const plan::TensorId tensor : tensors) arrays.push_back(context.k.buffer(context.bind(tensor), Type::kU32x4));
  context.for_each_thread(count, [&](Expr index) { move(arrays, index); });
  return context.finish(std::move(name));
}

}  // namespace pumice::gpu

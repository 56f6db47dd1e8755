// Steps that do nothing unless a flag in device memory is set, as those of a loop's body do.
#include "gpu/lowering/lowering.hpp"
#include "gpu/lowering/rewrite.hpp"

namespace pumice::gpu {

void apply_predicate(const Job& job, plan::TensorId predicate, plan::Launch& launch) {
  const KernelIr source = std::move(draft_of(launch));
  Context context(job, source.threads, source.arrays);
  for (const plan::TensorId tensor : launch.bindings) context.bind(tensor);
  context.k.when(context.load(predicate, context.k.value(0, Type::kU32), 1)[0], [&] {
    rewrite(source, context.k, [](const Instruction&, std::span<const Expr>) { return std::nullopt; });
  });
  plan::Launch wrapped = context.finish(launch.program.name);
  launch.bindings = std::move(wrapped.bindings);
  launch.draft = std::move(wrapped.draft);
}

}  // namespace pumice::gpu

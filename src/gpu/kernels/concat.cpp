// Many parts of a concatenation in one launch. A thread finds the part of its element by bisection.
#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/standalone.hpp"

namespace pumice::gpu {

plan::Kernel generate_concat(const Job& job) {
  const std::vector<plan::Access>& parts = job.step.standalone->operands;
  const plan::Access& result = job.step.standalone->result;
  Context context(job, std::min(128, job.largest_workgroup()));
  Kernel& k = context.k;
  context.for_each_thread(job.step.rows * job.step.columns, [&](Expr index) {
    const Expr row = index / context.size(job.step.columns);
    const Expr column = index % context.size(job.step.columns);
    Exprs starts{0};
    for (const plan::Access& part : parts) starts.push_back(starts.back() + context.size(part.layout.extent(1)));

    const Var element = k.var(value_type(job.dtype(result.tensor)));
    const std::function<void(size_t, size_t)> load_from = [&](size_t first, size_t end) {
      if (end == first + 1) {
        element =
            context.load(parts[first].tensor, context.offset(parts[first].layout, row, column - starts[first]), 1)[0];
        return;
      }
      const size_t middle = (first + end) / 2;
      k.when(column < starts[middle], [&] { load_from(first, middle); });
      k.when(column >= starts[middle], [&] { load_from(middle, end); });
    };
    load_from(0, parts.size());
    context.store(result.tensor, context.offset(result.layout, row, column), {element});
  });
  return {{context.finish("concat")}};
}

}  // namespace pumice::gpu

// Chooses the kernel for a GEMM.
#include "gpu/kernels/gemm.hpp"

#include <algorithm>
#include <variant>

#include "base/visit.hpp"
#include "gpu/kernels/byte_activations.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/register_tiling.hpp"

namespace pumice::gpu {
namespace {

int count_max_splits(const Job& job, const GemmProblem& problem) {
  if (!job.target.fast_paths.split_k || multiplies_bytes(job)) return 1;
  const uint64_t bytes_each = job.most(job.step.rows * job.step.columns) * sizeof(float);
  const uint64_t spare_bytes = job.target.max_binding_bytes - job.most(problem.scratch_words) * sizeof(float);
  return static_cast<int>(std::clamp<uint64_t>(spare_bytes / bytes_each, 1, 64));
}

int epilogue_cost(const plan::Step& step) {
  int cost = 0;
  for (const plan::Instruction& instruction : step.body) {
    const auto* apply = instruction.as<plan::body::Apply>();
    cost += apply ? info(apply->op).cost : 1;
  }
  return cost;
}

bool prefers_registers(const Job& job, const GemmSizes& sizes, const Engine& engine, const Tiling& tiled,
                       const RegisterTiling& in_registers) {
  if (job.target.is_emulated) return !sizes.gathers;
  // Gathering one element at a time makes a register kernel so long that fetching its code takes tens of microseconds.
  constexpr int64_t kManyResultsPerCore = int64_t{40} << 10;
  if (sizes.gathers_singly) return sizes.batch * sizes.rows * sizes.columns > kManyResultsPerCore * job.target.cores;
  // The tiled kernel's estimate leaves out the work of gathering.
  return estimate_cycles(in_registers, sizes, job) <
         (sizes.gathers ? 1.2 : 1) * estimate_cycles(tiled, sizes, engine, job.target);
}

}  // namespace

plan::Kernel generate_gemm(const Job& job, const GemmProblem& problem, const Engine& engine) {
  const GemmSizes sizes{job.typical(problem.batch),    job.typical(problem.rows),      job.typical(problem.columns),
                        job.typical(problem.k_extent), problem.is_convolution,         problem.gathers_singly(),
                        multiplies_bytes(job),         count_max_splits(job, problem), epilogue_cost(job.step)};
  const std::vector<Tiling> tiled = rank_tilings(sizes, engine, job.target);
  const bool can_use_registers = job.fragment_layout && engine.cooperative() && problem.lies_along_k && !sizes.is_exact;
  const std::vector<RegisterTiling> in_registers =
      can_use_registers ? rank_register_tilings(job, sizes) : std::vector<RegisterTiling>();

  // The two kinds alternate in the list, so that the tuner tries both.
  std::vector<std::variant<Tiling, RegisterTiling>> ranked;
  for (size_t i = 0; i < std::max(tiled.size(), in_registers.size()); ++i) {
    if (i < tiled.size()) ranked.emplace_back(tiled[i]);
    if (i < in_registers.size()) ranked.emplace_back(in_registers[i]);
  }
  if (!in_registers.empty() && prefers_registers(job, sizes, engine, tiled[0], in_registers[0]))
    std::swap(ranked[0], ranked[1]);
  return match(
      job.pick(ranked), [&](const RegisterTiling& tiling) { return generate_register_gemm(job, problem, tiling); },
      [&](const Tiling& tiling) { return generate_tiled_gemm(job, problem, engine, tiling); });
}

plan::Kernel generate_matmul(const Job& job) {
  const Engine engine = Engine::for_gemm(job);
  if (!engine.cooperative() && may_round_activations(job, job.step)) {
    if (std::optional<plan::Kernel> kernel = generate_rounded_matmul(job)) return std::move(*kernel);
  }
  plan::Access a = job.operand(0);
  const plan::Access b{job.operand(1).tensor, job.operand(1).layout.transposed({0, 2, 1})};
  // Against one shared matrix, a batch is only more rows, however they lie.
  if (b.layout.is_uniform(0) && a.layout.stride(2) == 1) {
    a.layout = a.layout.merged(std::array<size_t, 2>{2, 3});
    a.layout.axes.emplace(a.layout.axes.begin());
  }
  const auto source = [](const plan::Access& access) {
    return [&access](Context& context, Expr batch) { return strided_source(context, access, batch); };
  };
  return generate_gemm(job,
                       {a.layout.extent(0), a.layout.extent(1), b.layout.extent(1), a.layout.extent(2), false,
                        lies_along_k(job, a) && lies_along_k(job, b), source(a), source(b)},
                       engine);
}

}  // namespace pumice::gpu

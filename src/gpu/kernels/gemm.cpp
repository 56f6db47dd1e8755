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

bool reads_result_of(const plan::Step& reader, const plan::Step& writer) {
  const std::vector<plan::TensorId> read = reader.reads();
  return std::ranges::find_first_of(read, writer.writes()) != read.end();
}

// The GEMMs that multiply the same left operand at the same time, as a layer's queries, keys and values do. No barrier
// parts them, so they are tiled as the one GEMM that they amount to. Fusion leaves them side by side in the plan.
int count_siblings(const Job& job) {
  constexpr ptrdiff_t kReach = 4;
  const auto is_sibling = [&](const plan::Step& other) {
    return other.anchor && other.anchor->operands[0] == job.operand(0) && other.columns == job.step.columns &&
           !reads_result_of(other, job.step) && !reads_result_of(job.step, other);
  };
  for (const std::span<const plan::Step> steps : job.plan.segments) {
    if (std::less()(&job.step, steps.data()) || !std::less()(&job.step, steps.data() + steps.size())) continue;
    const ptrdiff_t own = &job.step - steps.data();
    const ptrdiff_t first = std::max<ptrdiff_t>(0, own - kReach), end = std::min(std::ssize(steps), own + kReach + 1);
    return std::max(1, static_cast<int>(std::ranges::count_if(steps.subspan(first, end - first), is_sibling)));
  }
  return 1;
}

bool prefers_registers(const Job& job, const GemmSizes& sizes, const Tiling& tiled) {
  if (job.target.is_emulated) return !sizes.gathers;
  if (!sizes.gathers && job.plan.tensors[job.operand(1).tensor].block_format) return true;
  const int64_t results = sizes.batch * sizes.rows * sizes.columns;
  // Only the tiled kernel splits the K of small tiles.
  constexpr int64_t kFewResultsPerCore = 64;
  if (tiled.splits > 1 && results <= kFewResultsPerCore * job.target.cores) return false;
  // Gathering one element at a time makes a register kernel so long that fetching its code takes tens of microseconds.
  constexpr int64_t kManyResultsPerCore = int64_t{40} << 10;
  return !sizes.gathers_singly || results > kManyResultsPerCore * job.target.cores;
}

}  // namespace

plan::Kernel generate_gemm(const Job& job, const GemmProblem& problem, const Engine& engine) {
  const GemmSizes sizes{.batch = job.typical(problem.batch),
                        .rows = job.typical(problem.rows),
                        .columns = job.typical(problem.columns),
                        .k_extent = job.typical(problem.k_extent),
                        .gathers = problem.is_convolution,
                        .has_taps = problem.taps > 1,
                        .gathers_singly = problem.gathers_singly(),
                        .is_exact = multiplies_bytes(job),
                        .max_splits = count_max_splits(job, problem),
                        .epilogue_cost = epilogue_cost(job.step),
                        .siblings = count_siblings(job)};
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
  if (!in_registers.empty() && prefers_registers(job, sizes, tiled[0])) std::swap(ranked[0], ranked[1]);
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
  const plan::OperandLookup* lookup = job.step.anchor->lookup_of(1);
  if (b.layout.is_uniform(0) && lookup == nullptr && a.layout.stride(2) == 1) {
    a.layout = a.layout.merged(std::array<size_t, 2>{2, 3});
    a.layout.axes.emplace(a.layout.axes.begin());
  }
  const auto source = [](const plan::Access& access, const plan::OperandLookup* choice) {
    return [&access, choice](Context& context, Expr batch) { return strided_source(context, access, batch, choice); };
  };
  return generate_gemm(job,
                       {a.layout.extent(0), a.layout.extent(1), b.layout.extent(1), a.layout.extent(2), false,
                        lies_along_k(job, a) && lies_along_k(job, b), source(a, nullptr), source(b, lookup)},
                       engine);
}

}  // namespace pumice::gpu

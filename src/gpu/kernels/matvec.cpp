// Mat-vec (GEMV) for up to 8 rows. A lane group takes a few outputs. Its lanes take alternate chunks of their weights,
// so that loads coalesce, and add their sums across the lanes at the end.
//
//                          K, in chunks of up to 16 bytes
//                 +--------+--------+-----+--------+--------+-----+
//    output 0     | lane 0 | lane 1 | ... | lane 0 | lane 1 | ... |   lane group 0
//    output 1     | lane 0 | lane 1 | ... | lane 0 | lane 1 | ... |
//                 +--------+--------+-----+--------+--------+-----+
//    outputs 2, 3 |                                               |   lane group 1
//
// Such a kernel takes less time than the wait between two kernels, so it may also run the steps around it (see
// gpu/inlining.hpp). The first weights are already being loaded while those run.
#include "gpu/kernels/matvec.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <utility>

#include "gpu/kernels/lane_group.hpp"
#include "gpu/kernels/matvec_dots.hpp"
#include "gpu/kernels/point.hpp"

namespace pumice::gpu {
namespace {

constexpr int64_t kMaxRows = 8;

// Decoding a quantised weight takes most of the instructions that there is time for, and each further row costs a
// mat-vec as many again. The register GEMM decodes it once for all.
int64_t most_rows(const Job& job, const plan::Step& step) {
  const bool suits_registers = job.fragment_layout != nullptr && !job.target.is_emulated &&
                               job.dtype(left_of(step).tensor) == DType::kF16 &&
                               job.plan.tensors[right_of(step).tensor].block_format;
  if (suits_registers) return 1;
  return left_of(step).layout.extent(1).is_constant() ? kMaxRows : kMaxDynamicRows;
}

// A matmul that each output needs: the step's own, or an inlined one for a load of its result.
struct Matmul {
  const plan::Step* step;
  std::optional<plan::InstructionId> load;
  plan::InstructionId value = 0;  // in the inlined step
};

std::vector<Matmul> matmuls_of(const plan::Step& step) {
  std::vector<Matmul> matmuls;
  if (step.anchor) matmuls.push_back({&step});
  for (plan::InstructionId id = 0; id < step.body.size(); ++id) {
    const auto* load = step.body[id].as<plan::body::Load>();
    for (const plan::Step& inlined : step.inlined) {
      for (const plan::Store& store : inlined.stores) {
        if (load && load->from.tensor == store.to.tensor) matmuls.push_back({&inlined, id, store.value});
      }
    }
  }
  return matmuls;
}

// The outputs are a map's elements, or the columns of each matrix in a batch.
struct OutputSpace {
  explicit OutputSpace(const Job& job)
      : batch(job.step.anchor ? left_of(job.step).layout.extent(0) : 1),
        rows(job.step.anchor ? left_of(job.step).layout.extent(1) : 1),
        outputs(job.step.anchor ? job.step.columns : job.step.rows * job.step.columns),
        held_rows(count_held_rows(job)) {}

  Size batch;
  Size rows;
  Size outputs;
  int held_rows;
};

// The cost model's constants, fitted to timings on Hopper GPUs.
constexpr int64_t kLatencyCycles = 700;
constexpr int64_t kSetUpInstructions = 40;
constexpr int64_t kRoundingInstructions = 6;   // for each element
constexpr int64_t kCyclesPerInstruction = 12;  // of a thread that has the core to itself
constexpr int64_t kThreadsIssuedPerCycle = 64;
constexpr int kUsualRegisters = 64;

// In cycles: the rounds of latency, and the instructions that a core issues.
double estimate_cycles(const Job& job, const OutputSpace& space, std::span<const Matmul> matmuls,
                       const MatvecShape& shape) {
  const GpuArchitecture& architecture = job.target.architecture;
  const int64_t workgroups =
      job.typical(space.batch) * ceil_div(job.typical(space.outputs), shape.outputs_per_workgroup());
  const int64_t threads_per_core = ceil_div(workgroups, job.target.cores) * shape.threads;
  const int64_t rounds_of_workgroups = ceil_div(
      threads_per_core, std::min(architecture.threads_per_core, architecture.registers_per_core / kUsualRegisters));
  const int64_t sums = int64_t{shape.outputs} * space.held_rows;
  int64_t rounds = 0;
  int64_t instructions = kSetUpInstructions;
  for (const Matmul& matmul : matmuls) {
    const int count = chunk_of(job, *matmul.step);
    const int64_t chunks = ceil_div(job.typical(k_extent_of(*matmul.step)), count * shape.lanes);
    rounds += ceil_div(chunks, shape.in_flight) - 1;
    const int64_t per_element = shape.outputs + sums + 2 * space.held_rows;
    instructions += chunks * count * per_element / (rounds_to_bytes(job, *matmul.step) ? kBytesPerWord : 1) +
                    sums * 3 * std::bit_width(shape.lanes * 1U);
  }
  if (const plan::Step& first = *matmuls[0].step; rounds_to_bytes(job, first))
    instructions += kRoundingInstructions * ceil_div(space.held_rows * job.typical(k_extent_of(first)), shape.threads);
  for (const plan::Step& inlined : job.step.inlined) {
    if (!inlined.anchor)
      instructions += kSetUpInstructions + 8 * ceil_div(job.typical(inlined.rows * inlined.columns), shape.threads);
  }
  const int64_t cycles = kLatencyCycles * rounds_of_workgroups * (1 + rounds) +
                         instructions * (kCyclesPerInstruction + threads_per_core / kThreadsIssuedPerCycle);
  return static_cast<double>(cycles);
}

// Products of bytes take so little time that more threads hide the latency better than more loads of each would.
constexpr int kEnoughLoadsForBytes = 2;

// How many chunks of each column the registers have room for, twice over: one round is multiplied while the next loads.
int count_in_flight(const Job& job, const OutputSpace& space, std::span<const Matmul> matmuls,
                    const MatvecShape& shape) {
  constexpr int kEnoughLoads = 10;   // to hide the latency of memory
  constexpr int kWordsPerChunk = 6;  // with its scale and zero point
  constexpr int kOtherRegisters = 32;
  const int spare = most_registers(job.target, shape.threads) - kOtherRegisters -
                    shape.outputs * (kDecodedAtOnce + 2 * space.held_rows);
  const int columns = shape.outputs * static_cast<int>(matmuls.size());
  const plan::Step& first = *matmuls[0].step;
  const int rows =
      job.target.architecture.has_spare_registers() ? 0 : registers_for_rows(job, first, chunk_of(job, first));
  const int enough = rounds_to_bytes(job, first) ? kEnoughLoadsForBytes : kEnoughLoads;
  return std::min(std::max(1, enough / columns), spare / (2 * kWordsPerChunk * columns + rows));
}

std::vector<MatvecShape> rank_shapes(const Job& job, const OutputSpace& space, std::span<const Matmul> matmuls) {
  std::vector<std::pair<double, MatvecShape>> ranked;
  const plan::Step& first = *matmuls[0].step;
  const bool rounds = rounds_to_bytes(job, first);
  for (const int threads : {kFewestThreads, 2 * kFewestThreads, 4 * kFewestThreads}) {
    // The largest are only for sharing the rounding of a long row.
    const bool shares_rounding = rounds && job.target.architecture.has_spare_registers() &&
                                 count_shared_bytes(job, first, threads) <= job.target.shared_memory_bytes;
    if (threads > 2 * kFewestThreads && !shares_rounding) continue;
    for (const int lanes : {8, 16, 32}) {
      for (const int outputs : {1, 2, 4}) {
        if (rounds && space.held_rows == 1 && outputs * std::ssize(matmuls) > kEnoughLoadsForBytes && outputs > 1)
          continue;
        MatvecShape shape{threads, lanes, outputs};
        const int in_flight = count_in_flight(job, space, matmuls, shape);
        if (in_flight < 1 && outputs > 1) continue;
        shape.in_flight = job.target.is_emulated ? 1 : std::max(1, in_flight);
        if (threads <= job.target.max_workgroup_threads && outputs * space.held_rows <= 8)
          ranked.emplace_back(estimate_cycles(job, space, matmuls, shape), shape);
      }
    }
  }
  return best_first(std::move(ranked));
}

void multiply(Context& context, const OutputSpace& space, std::span<const Matmul> matmuls, const MatvecShape& shape,
              Expr workgroup) {
  Kernel& k = context.k;
  const plan::Step& step = context.job.step;
  const Expr workgroups_per_matrix = context.size(ceil_div(space.outputs, shape.outputs_per_workgroup()));
  const Expr batch = space.batch == 1 ? 0 : workgroup / workgroups_per_matrix;
  const Expr first_output = (workgroup - batch * workgroups_per_matrix) * shape.outputs_per_workgroup() +
                            k.thread() / shape.lanes * shape.outputs;
  const Expr outputs = context.size(space.outputs);
  const Expr rows = context.size(space.rows);
  const auto point_at = [&](Expr output, Expr row) {
    output = min(output, outputs - 1);
    if (step.anchor) return Point(context, batch * rows + min(row, rows - 1), output, 1);
    return Point(context, output / context.size(step.columns), output % context.size(step.columns), 1);
  };
  const auto column_at = [&](const Matmul& matmul, Expr output) {
    return matmul.load ? point_at(output, 0).offset(step.body[*matmul.load].as<plan::body::Load>()->from.layout)
                       : min(output, outputs - 1);
  };

  std::list<Dots> dots;
  for (const Matmul& matmul : matmuls) {
    Exprs columns;
    for (int i = 0; i < shape.outputs; ++i) columns.push_back(column_at(matmul, first_output + i));
    dots.emplace_back(context, *matmul.step, shape, space.held_rows, batch, columns);
  }

  // Each of a lane group's first lanes takes one of its results through the epilogue.
  const Expr lane = k.thread() % shape.lanes;
  const int results = shape.outputs * space.held_rows;
  const Expr output = first_output + lane % results / space.held_rows;
  const Expr row = lane % space.held_rows;
  Point point = point_at(output, row);
  std::vector<Point> producers;
  for (const Matmul& matmul : matmuls) {
    if (!matmul.load) continue;
    point.set(*matmul.load, {});  // a placeholder, so that prefetch() does not load it
    producers.emplace_back(context, *matmul.step, 0, column_at(matmul, output), 1).prefetch();
  }
  point.prefetch();

  // Whichever is the first to load the left operand calls this.
  Meanwhile start_weights = [&] { std::ranges::for_each(dots, &Dots::start); };
  StagedTensors staging(context);
  for (const plan::Step& inlined : step.inlined) {
    if (!inlined.anchor) staging.compute(inlined, std::exchange(start_weights, nullptr));
  }
  staging.publish();
  std::optional<RoundedRows> rounded;
  if (rounds_to_bytes(context.job, *matmuls[0].step))
    rounded.emplace(context, staging, *matmuls[0].step, space.held_rows, batch, std::exchange(start_weights, nullptr));
  if (start_weights) start_weights();

  auto producer = producers.begin();
  for (auto next_dots = dots.begin(); const Matmul& matmul : matmuls) {
    const Exprs totals = (next_dots++)->finish(staging, rounded && rounded->serves(*matmul.step) ? &*rounded : nullptr);
    Expr own = totals[0];
    for (int i = 1; i < results; ++i) own = select(lane == i, totals[i], own);
    (matmul.load ? *producer : point).set_anchor({own});
    if (matmul.load) point.set(*matmul.load, (*producer++)[matmul.value]);
  }
  point.store((lane < results) & (output < outputs) & (row < rows));
}

}  // namespace

bool is_matvec(const Job& job, const plan::Step& step) {
  if (!step.anchor || !std::holds_alternative<op::MatMul>(step.anchor->op)) return false;
  if (job.target.max_workgroup_threads < kFewestThreads) return false;
  const Size rows = left_of(step).layout.extent(1);
  return job.most(rows) <= most_rows(job, step) && is_at_most(1, k_extent_of(step)) &&
         pumice::is_float(job.dtype(left_of(step).tensor)) && right_of(step).layout.stride(1) == 1;
}

plan::Kernel generate_matvec(const Job& job) {
  const OutputSpace space(job);
  const std::vector<Matmul> matmuls = matmuls_of(job.step);
  const MatvecShape shape = job.pick(rank_shapes(job, space, matmuls));
  Context context(job, shape.threads);
  const bool rounds = rounds_to_bytes(job, *matmuls[0].step);
  context.for_each_workgroup(space.batch * ceil_div(space.outputs, shape.outputs_per_workgroup()),
                             [&](Expr workgroup) { multiply(context, space, matmuls, shape, workgroup); });
  return {
      {context.finish(fmt::format("matvec{} {}x{}x{} with {} {}x{}x{}", rounds ? " of bytes" : "", space.held_rows,
                                  job.typical(space.outputs), job.typical(k_extent_of(*matmuls[0].step)),
                                  job.step.inlined.size(), shape.threads / shape.lanes, shape.lanes, shape.outputs))}};
}

}  // namespace pumice::gpu

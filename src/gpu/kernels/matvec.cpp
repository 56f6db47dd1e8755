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
// gpu/inlining.hpp). The first weights are already being loaded while those run. Every workgroup repeats them, and the
// rounding of its rows, so where there is such work, there are only as many as the GPU runs at once. Each then takes
// several turns, and loads the weights of its next during the last round of each.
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

// Each further row costs a mat-vec as many instructions as the first, and matrix hardware none. Decoding takes most of
// the instructions that the time of a quantised weight has room for.
int64_t most_rows(const Job& job, const plan::Step& step) {
  constexpr int64_t kFewRows = 2;
  const bool has_fragments = job.target.fragment && job.dtype(left_of(step).tensor) == DType::kF16;
  return has_fragments && job.plan.tensors[right_of(step).tensor].block_format && !job.target.is_emulated ? kFewRows
                                                                                                          : kMaxRows;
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
constexpr int64_t kCyclesPerInstruction = 12;  // of a thread that has the core to itself
constexpr int64_t kThreadsIssuedPerCycle = 64;
constexpr int kUsualRegisters = 64;

// In cycles: the rounds of latency, and the instructions that a core issues.
double estimate_cycles(const Job& job, const OutputSpace& space, std::span<const Matmul> matmuls,
                       const MatvecShape& shape) {
  const GpuArchitecture& architecture = job.target.architecture;
  const int64_t workgroups =
      job.typical(space.batch) * ceil_div(job.typical(space.outputs), shape.outputs_per_turn() * shape.turns);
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
    instructions +=
        chunks * count * (shape.outputs + sums + 2 * space.held_rows) + sums * 3 * std::bit_width(shape.lanes * 1U);
  }
  for (const plan::Step& inlined : job.step.inlined) {
    if (!inlined.anchor)
      instructions += kSetUpInstructions + 8 * ceil_div(job.typical(inlined.rows * inlined.columns), shape.threads);
  }
  const int64_t cycles = kLatencyCycles * rounds_of_workgroups * (1 + rounds) +
                         instructions * (kCyclesPerInstruction + threads_per_core / kThreadsIssuedPerCycle);
  return static_cast<double>(cycles);
}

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
  return std::min(std::max(1, kEnoughLoads / columns), spare / (2 * kWordsPerChunk * columns + rows));
}

std::vector<MatvecShape> rank_shapes(const Job& job, const OutputSpace& space, std::span<const Matmul> matmuls) {
  std::vector<std::pair<double, MatvecShape>> ranked;
  for (const int threads : {kFewestThreads, 2 * kFewestThreads}) {
    for (const int lanes : {8, 16, 32}) {
      for (const int outputs : {1, 2, 4}) {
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

// One workgroup's work.
class MatvecBlock {
 public:
  MatvecBlock(Context& context, const OutputSpace& space, std::span<const Matmul> matmuls, const MatvecShape& shape,
              Expr workgroup)
      : context_(context),
        space_(space),
        matmuls_(matmuls),
        shape_(shape),
        batch_(space.batch == 1 ? 0 : workgroup / workgroups_per_matrix_),
        workgroup_(workgroup - batch_ * workgroups_per_matrix_) {
    for (const Matmul& matmul : matmuls) dots_.emplace_back(context, *matmul.step, shape, space.held_rows, batch_);
  }

  void run() {
    if (shape_.turns == 1) {
      Epilogue epilogue = prefetch_epilogue(first_output_);
      prepare();
      take_turn(first_output_, epilogue, first_output_, false);
      return;
    }
    prepare();
    // Turns are dealt out among the workgroups, so the last turn leaves no core with much more to do than another.
    const Expr stride = workgroups_per_matrix_ * shape_.outputs_per_turn();
    const auto turn = [&](Expr first) {
      Epilogue epilogue = prefetch_epilogue(first + own_output_);
      take_turn(first + own_output_, epilogue, first + own_output_ + stride, first + stride < outputs_);
    };
    k_.loop(workgroup_ * shape_.outputs_per_turn(), outputs_, stride, turn, Unrolling::kNone);
  }

 private:
  // Each of a lane group's first lanes takes one of its results through the epilogue.
  struct Epilogue {
    Point point;
    std::vector<Point> producers;  // of the inlined matmuls
    Expr is_wanted;
  };

  Point point_at(Expr output, Expr row) const {
    output = min(output, outputs_ - 1);
    if (step_.anchor) return {context_, batch_ * rows_ + min(row, rows_ - 1), output, 1};
    return {context_, output / context_.size(step_.columns), output % context_.size(step_.columns), 1};
  }

  Expr column_at(const Matmul& matmul, Expr output) const {
    return matmul.load ? point_at(output, 0).offset(step_.body[*matmul.load].as<plan::body::Load>()->from.layout)
                       : min(output, outputs_ - 1);
  }

  Exprs columns_at(const Matmul& matmul, Expr first_output) const {
    Exprs columns;
    for (int i = 0; i < shape_.outputs; ++i) columns.push_back(column_at(matmul, first_output + i));
    return columns;
  }

  // Stages and rounds the left operand, and starts the first weights as soon as its own loads are under way.
  void prepare() {
    Meanwhile start_weights = [&] {
      for (auto dots = dots_.begin(); const Matmul& matmul : matmuls_)
        (dots++)->start(columns_at(matmul, first_output_));
    };
    for (const plan::Step& inlined : step_.inlined) {
      if (!inlined.anchor) staging_.compute(inlined, std::exchange(start_weights, nullptr));
    }
    staging_.publish();
    const plan::Step& first = *matmuls_[0].step;
    if (rounds_to_bytes(context_.job, first))
      rounded_.emplace(context_, staging_, first, space_.held_rows, batch_, std::exchange(start_weights, nullptr));
    if (start_weights) start_weights();
  }

  Epilogue prefetch_epilogue(Expr first_output) const {
    const Expr output = first_output + lane_ % results_ / space_.held_rows;
    const Expr row = lane_ % space_.held_rows;
    Epilogue epilogue{point_at(output, row), {}, (lane_ < results_) & (output < outputs_) & (row < rows_)};
    for (const Matmul& matmul : matmuls_) {
      if (!matmul.load) continue;
      epilogue.point.set(*matmul.load, {});  // a placeholder, so that prefetch() does not load it
      epilogue.producers.emplace_back(context_, *matmul.step, 0, column_at(matmul, output), 1).prefetch();
    }
    epilogue.point.prefetch();
    return epilogue;
  }

  void take_turn(Expr first_output, Epilogue& epilogue, Expr next_output, Expr has_next) const {
    auto producer = epilogue.producers.begin();
    for (auto dots = dots_.begin(); const Matmul& matmul : matmuls_) {
      const RoundedRows* rounded = rounded_ && rounded_->serves(*matmul.step) ? &*rounded_ : nullptr;
      const Dots::Next next{has_next.known() == 0 ? Exprs() : columns_at(matmul, next_output), has_next};
      const Exprs totals = (dots++)->finish(columns_at(matmul, first_output), next, staging_, rounded);
      Expr own = totals[0];
      for (int i = 1; i < results_; ++i) own = select(lane_ == i, totals[i], own);
      (matmul.load ? *producer : epilogue.point).set_anchor({own});
      if (matmul.load) epilogue.point.set(*matmul.load, (*producer++)[matmul.value]);
    }
    epilogue.point.store(epilogue.is_wanted);
  }

  Context& context_;
  const OutputSpace& space_;
  std::span<const Matmul> matmuls_;
  const MatvecShape& shape_;
  Kernel& k_ = context_.k;
  const plan::Step& step_ = context_.job.step;
  const int results_ = shape_.outputs * space_.held_rows;
  const Expr outputs_ = context_.size(space_.outputs);
  const Expr rows_ = context_.size(space_.rows);
  const Expr lane_ = k_.thread() % shape_.lanes;
  const Expr workgroups_per_matrix_ = context_.size(ceil_div(space_.outputs, shape_.outputs_per_turn() * shape_.turns));
  const Expr batch_;
  const Expr workgroup_;  // among those of its matrix
  const Expr own_output_ = k_.thread() / shape_.lanes * shape_.outputs;
  const Expr first_output_ = workgroup_ * shape_.outputs_per_turn() + own_output_;
  std::list<Dots> dots_;
  StagedTensors staging_{context_};
  std::optional<RoundedRows> rounded_;
};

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
  context.for_each_workgroup(space.batch * ceil_div(space.outputs, shape.outputs_per_turn() * shape.turns),
                             [&](Expr workgroup) { MatvecBlock(context, space, matmuls, shape, workgroup).run(); });
  return {{context.finish(fmt::format("matvec{} {}x{}x{} with {} {}x{}x{} *{}", rounds ? " of bytes" : "",
                                      space.held_rows, job.typical(space.outputs),
                                      job.typical(k_extent_of(*matmuls[0].step)), job.step.inlined.size(),
                                      shape.threads / shape.lanes, shape.lanes, shape.outputs, shape.turns))}};
}

}  // namespace pumice::gpu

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

#include "gpu/kernels/chunks.hpp"
#include "gpu/kernels/lane_group.hpp"
#include "gpu/kernels/matvec_rows.hpp"
#include "gpu/kernels/point.hpp"

namespace pumice::gpu {
namespace {

constexpr int64_t kMaxRows = 8;
constexpr int kDecodedAtOnce = 8;  // elements of a column

// The registers that a chunk of `count` elements of every row takes, if a compiler starts all their loads at once.
int registers_for_rows(const Job& job, const plan::Step& step, int count) {
  return count_held_rows(job) *
         (rounds_to_bytes(job, step) ? ceil_div(count, 4) + ceil_div(count, kLongestChunk) : count);
}

int chunk_of(const Job& job, const plan::Step& step) {
  const plan::Tensor& weights = job.plan.tensors[right_of(step).tensor];
  const GpuArchitecture& architecture = job.target.architecture;
  const int shortest = rounds_to_bytes(job, step) ? kLongestChunk : kDecodedAtOnce;
  int count = ChunkReader::longest(weights);
  // A chunk holds many quantised codes, so a short row would have too few chunks for all the lanes.
  while (count > shortest && job.typical(k_extent_of(step)) < int64_t{64} * count) count /= 2;
  while (count > shortest && !architecture.has_spare_registers() &&
         2 * registers_for_rows(job, step, count) > architecture.registers_per_thread) {
    count /= 2;
  }
  while (!weights.pack && !has_runs(right_of(step).layout, 1, count)) count /= 2;
  return count;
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

struct MatvecShape {
  int threads = 1;
  int lanes = 1;
  int outputs = 1;    ///< Of each lane group.
  int in_flight = 1;  ///< The most chunks of each output that a thread waits for at once.

  int outputs_per_workgroup() const { return threads / lanes * outputs; }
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

// A lane group's dot products with some columns of one step's weights.
class Dots {
 public:
  Dots(Context& context, const plan::Step& step, const MatvecShape& shape, int rows, Expr batch, const Exprs& columns)
      : context_(context), k_(context.k), step_(step), lanes_(shape.lanes), rows_(rows), batch_(batch) {
    const int64_t each = ceil_div(context.job.typical(k_extent_of(step)), count_ * lanes_);
    rounds_ = ceil_div(std::max<int64_t>(each, 1), shape.in_flight);
    in_flight_ = static_cast<int>(ceil_div(std::max<int64_t>(each, 1), rounds_));
    const plan::Layout& layout = right_of(step).layout;
    for (const Expr column : columns)
      lines_.push_back(context.size(layout.offset) + context.offset(layout.axes[0], batch) +
                       context.offset(layout.axes[2], column));
    while (words_.size() < lines_.size() * in_flight_ * reader_.words(count_)) words_.push_back(k_.var(Type::kU32));
    while (sums_.size() < lines_.size() * rows) sums_.push_back(k_.var(0.0));
    fetch(0);
  }

  // Gives the totals, indexed by column and then by row.
  Exprs finish(const StagedTensors& staging, const RoundedRows* rounded) const {
    const int round = in_flight_ * lanes_;
    const auto multiply_round = [&](Expr first) {
      const Exprs words(words_.begin(), words_.end());
      if (rounds_ > 1) k_.when(first + round < chunks_, [&] { fetch(first + round); });
      auto next = words.begin();
      for (int i = 0; i < in_flight_; ++i) {
        const Expr wanted = first + i * lanes_ + lane_;
        const Expr k_index = min(wanted, chunks_ - 1) * count_;
        std::vector<ChunkReader::Chunk> chunks;
        for (; chunks.size() < lines_.size(); next += std::ssize(chunks.back()))
          chunks.emplace_back(next, next + static_cast<int>(reader_.words(count_)));
        const Exprs products =
            rounded ? byte_products(*rounded, chunks, k_index) : float_products(staging, chunks, k_index);
        for (size_t sum = 0; sum < sums_.size(); ++sum) {
          const Expr scaled = relaxed_mul(products[sum], reader_.scale(chunks[sum / rows_], count_));
          const Expr term = select(wanted < chunks_, scaled, 0.0);
          sums_[sum] = relaxed_add(sums_[sum], term);
        }
      }
    };
    const bool is_roomy = context_.job.target.architecture.has_spare_registers();
    k_.loop(0, rounds_ == 1 ? 1 : chunks_, round, multiply_round, is_roomy ? Unrolling::kAny : Unrolling::kNone);
    Exprs totals;
    for (const Var& sum : sums_) totals.push_back(reduce_across(context_, {lanes_}, sum, relaxed_add));
    return totals;
  }

 private:
  void fetch(Expr first_chunk) const {
    auto next = words_.begin();
    for (int i = 0; i < in_flight_; ++i) {
      const Expr k_offset =
          context_.offset(right_of(step_).layout.axes[1], min(first_chunk + i * lanes_ + lane_, chunks_ - 1) * count_);
      for (const Expr line : lines_) {
        for (const Expr word : reader_.fetch(line + k_offset, count_)) *next++ = word;
      }
    }
  }

  // These give the unscaled dot products of a chunk of each column with each row of the left operand. They go a few
  // elements at a time, so that few are in registers at once.

  Exprs float_products(const StagedTensors& staging, std::span<const ChunkReader::Chunk> chunks, Expr k_index) const {
    const int length = std::min(count_, std::max(kDecodedAtOnce, 32 / reader_.bits()));
    Exprs products(sums_.size(), 0);
    for (int first = 0; first < count_; first += length) {
      std::vector<Exprs> columns;
      for (const ChunkReader::Chunk& chunk : chunks)
        columns.push_back(reader_.unscaled(reader_.part(chunk, count_, first, length), length));
      for (int row = 0; row < rows_; ++row) {
        const Exprs values = load_left(context_, staging, step_, batch_, row, k_index + first, length, count_);
        for (size_t column = 0; column < columns.size(); ++column) {
          Expr& product = products[column * rows_ + row];
          for (int i = 0; i < length; ++i)
            product = first + i == 0 ? relaxed_mul(values[i], columns[column][i])
                                     : fma(values[i], columns[column][i], product);
        }
      }
    }
    return products;
  }

  Exprs byte_products(const RoundedRows& rounded, std::span<const ChunkReader::Chunk> chunks, Expr k_index) const {
    Exprs products(sums_.size(), 0.0);
    for (int first = 0; first < count_; first += kLongestChunk) {
      std::vector<Exprs> columns;
      for (const ChunkReader::Chunk& chunk : chunks)
        columns.push_back(reader_.signed_bytes(reader_.part(chunk, count_, first, kLongestChunk), kLongestChunk));
      for (int row = 0; row < rows_; ++row) {
        const RoundedBlock block = rounded.load(row, k_index + first);
        for (size_t column = 0; column < columns.size(); ++column) {
          Expr sum = k_.constant(Type::kI32, 0);
          for (size_t i = 0; i < block.words.size(); ++i)
            sum = dot(Dot::kSignedBytes, block.words[i], columns[column][i], sum);
          Expr& product = products[column * rows_ + row];
          product = fma(convert(sum, Type::kF32), block.scale, product);
        }
      }
    }
    return products;
  }

  Context& context_;
  Kernel& k_;
  const plan::Step& step_;
  int lanes_;
  int rows_;
  Expr batch_;
  const ChunkReader reader_{context_, right_of(step_).tensor};
  const int count_ = chunk_of(context_.job, step_);
  const Expr chunks_ = context_.size(ceil_div(k_extent_of(step_), count_));
  const Expr lane_ = k_.thread() % lanes_;
  int64_t rounds_ = 1;
  int in_flight_ = 1;
  Exprs lines_;             // where each column's weights start
  std::vector<Var> words_;  // by chunk in flight, column and word
  std::vector<Var> sums_;
};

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

  StagedTensors staging(context);
  for (const plan::Step& inlined : step.inlined) {
    if (!inlined.anchor) staging.compute(inlined);
  }
  staging.publish();

  std::optional<RoundedRows> rounded;
  if (rounds_to_bytes(context.job, *matmuls[0].step))
    rounded.emplace(context, staging, *matmuls[0].step, space.held_rows, batch);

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
  return job.most(rows) <= (rows.is_constant() ? kMaxRows : kMaxDynamicRows) && is_at_most(1, k_extent_of(step)) &&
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

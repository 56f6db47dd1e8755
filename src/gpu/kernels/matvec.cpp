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

#include "gpu/kernels/byte_activations.hpp"
#include "gpu/kernels/chunks.hpp"
#include "gpu/kernels/row_walk.hpp"

namespace pumice::gpu {
namespace {

constexpr int64_t kMaxRows = 8;
constexpr int64_t kMaxDynamicRows = 4;  // more would fall in the class of 32 (see Job::typical)
constexpr int kFewestThreads = 128;     // of a workgroup; an OpenCL device may allow fewer

const plan::Access& left_of(const plan::Step& step) { return step.anchor->operands[0]; }
const plan::Access& right_of(const plan::Step& step) { return step.anchor->operands[1]; }
Size k_extent_of(const plan::Step& step) { return left_of(step).layout.extent(2); }

int chunk_of(const Job& job, const plan::Step& step) {
  const plan::Tensor& weights = job.plan.tensors[right_of(step).tensor];
  int count = ChunkReader::longest(weights);
  // A chunk holds many quantised codes, so a short row would have too few chunks for all the lanes.
  while (count > 8 && job.typical(k_extent_of(step)) < int64_t{64} * count) count /= 2;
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
        held_rows(static_cast<int>(rows.is_constant() || job.most(rows) == 1 ? job.most(rows) : kMaxDynamicRows)) {}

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

// In cycles: the rounds of latency, and the instructions that a core issues.
double estimate_cycles(const Job& job, const OutputSpace& space, std::span<const Matmul> matmuls,
                       const MatvecShape& shape) {
  const int64_t workgroups =
      job.typical(space.batch) * ceil_div(job.typical(space.outputs), shape.outputs_per_workgroup());
  const int64_t threads_per_core = ceil_div(workgroups, job.target.cores) * shape.threads;
  const int64_t rounds_of_workgroups = ceil_div(threads_per_core, 1024);
  const int64_t sums = int64_t{shape.outputs} * space.held_rows;
  int64_t rounds = 0;
  int64_t instructions = 40;
  for (const Matmul& matmul : matmuls) {
    const int count = chunk_of(job, *matmul.step);
    const int64_t chunks = ceil_div(job.typical(k_extent_of(*matmul.step)), count * shape.lanes);
    rounds += ceil_div(chunks, shape.in_flight) - 1;
    instructions +=
        chunks * count * (shape.outputs + sums + 2 * space.held_rows) + sums * 3 * std::bit_width(shape.lanes * 1U);
  }
  for (const plan::Step& inlined : job.step.inlined) {
    if (!inlined.anchor) instructions += 40 + 8 * ceil_div(job.typical(inlined.rows * inlined.columns), shape.threads);
  }
  const int64_t cycles = 700 * rounds_of_workgroups * (1 + rounds) + instructions * (12 + threads_per_core / 64);
  return static_cast<double>(cycles);
}

std::vector<MatvecShape> rank_shapes(const Job& job, const OutputSpace& space, std::span<const Matmul> matmuls) {
  std::vector<std::pair<double, MatvecShape>> ranked;
  for (const int threads : {kFewestThreads, 2 * kFewestThreads}) {
    for (const int lanes : {8, 16, 32}) {
      for (const int outputs : {1, 2, 4}) {
        const int lines = outputs * static_cast<int>(matmuls.size());
        const MatvecShape shape{threads, lanes, outputs, job.target.is_emulated ? 1 : std::max(1, 10 / lines)};
        if (threads <= job.target.max_workgroup_threads && outputs * space.held_rows <= 8)
          ranked.emplace_back(estimate_cycles(job, space, matmuls, shape), shape);
      }
    }
  }
  return best_first(std::move(ranked));
}

// Tensors that the workgroup has computed for itself, as f32.
class StagedTensors {
 public:
  explicit StagedTensors(Context& context) : context_(context) {}

  void compute(const plan::Step& step) {
    Kernel& k = context_.k;
    const plan::Store& store = step.stores[0];
    const int64_t length = context_.job.typical(context_.job.plan.tensors[store.to.tensor].elements);
    const Memory memory = k.shared(Type::kU32x4, static_cast<int>(*index_of(length).known()) + 1);
    memories_.emplace(store.to.tensor, memory);

    RowShape shape{.width = kStagedRun,
                   .rows_per_workgroup = power_of_two_above(context_.job.most(step.rows), k.threads())};
    shape.lane_group = {k.threads() / shape.rows_per_workgroup};
    k.loop(0, context_.size(step.rows), shape.rows_per_workgroup, [&](Expr first) {
      const Expr wanted_row = first + k.thread() / shape.lane_group.size;
      const Expr row = min(wanted_row, context_.size(step.rows) - 1);
      RowWalk(context_, step, shape, row, k.thread() % shape.lane_group.size)
          .for_each_run([&](Point& point, Expr is_inside) {
            Exprs words = point[store.value];
            for (Expr& word : words) word = bitcast(word, Type::kU32);
            words.resize(kStagedRun, Expr(words[0]));
            k.when(is_inside & (wanted_row == row), [&] {
              memory.store(index_of(point.offset(store.to.layout)), k.add(Op::kCompose, Type::kU32x4, words));
            });
          });
    });
  }

  void publish() const {
    if (!memories_.empty()) context_.k.barrier();
  }

  // Loads a run from shared memory if the tensor is staged, and else from its buffer.
  Exprs load(plan::TensorId tensor, Expr offset, int count) const {
    const auto staged = memories_.find(tensor);
    if (staged == memories_.end()) return context_.load(tensor, offset, count);
    Exprs components;
    for (int first = 0; first < count; first += kStagedRun) {
      const Expr chunk = staged->second[index_of(offset + first)];
      for (int i = 0; i < kStagedRun; ++i) components.push_back(bitcast(extract(chunk, i), Type::kF32));
    }
    return components;
  }

 private:
  // Neighbours read runs that lie a power of two apart, so the index is skewed over the banks.
  static Expr index_of(Expr offset) { return offset / kStagedRun + offset / (8 * kStagedRun); }

  Context& context_;
  std::map<plan::TensorId, Memory> memories_;
};

// Some elements of one row of a step's left operand, with zeros past K.
Exprs load_left(Context& context, const StagedTensors& staging, const plan::Step& step, Expr batch, Expr row,
                Expr first, int count) {
  const auto& [tensor, layout] = left_of(step);
  const int run = longest_run(layout, 2, count);
  const Expr start = context.offset(layout, batch, row.known() == 0 ? 0 : min(row, context.size(layout.extent(1)) - 1));
  Exprs values;
  for (int i = 0; i < count; i += run) {
    const Expr exists =
        i == 0 || k_extent_of(step).is_multiple_of(count) ? Expr(true) : first + i < context.size(k_extent_of(step));
    const Expr offset = start + context.offset(layout.axes[2], select(exists, first + i, 0));
    for (const Expr value : staging.load(tensor, offset, run)) values.push_back(select(exists, value, 0.0));
  }
  return values;
}

// A step's left operand in shared memory, rounded to bytes. Each chunk has a scale, so that a thread works alone.
class RoundedRows {
 public:
  static constexpr int kBytesPerChunk = 16 + sizeof(float);

  // Nothing if the step may not round its activations, or they do not fit.
  static std::optional<RoundedRows> make(Context& context, const StagedTensors& staging, const plan::Step& step,
                                         int rows, Expr batch) {
    const Job& job = context.job;
    const Size k_extent = k_extent_of(step);
    if (!may_round_activations(job, step) || !k_extent.is_constant() || !k_extent.is_multiple_of(kScaledBlock))
      return std::nullopt;
    int64_t bytes = rows * k_extent.constant() / kLongestChunk * kBytesPerChunk;
    for (const ArrayDeclaration& array : context.k.ir().arrays)
      bytes += int64_t{array.length} * bytes_of(array.element);
    if (bytes > job.target.shared_memory_bytes || chunk_of(job, step) < kLongestChunk) return std::nullopt;
    return RoundedRows(context, staging, step, rows, batch);
  }

  bool serves(const plan::Step& step) const {
    return may_round_activations(context_->job, step) && left_of(step) == left_of(*step_) &&
           chunk_of(context_->job, step) >= kLongestChunk && weight_bits(step) == weight_bits(*step_);
  }

  std::vector<RoundedBlock> load(int row, Expr first, int count) const {
    std::vector<RoundedBlock> blocks;
    for (int i = 0; i < count; i += kLongestChunk) {
      const Expr index = row * chunks_ + (first + i) / kLongestChunk;
      const Expr chunk = codes_[index];
      blocks.push_back({{extract(chunk, 0), extract(chunk, 1), extract(chunk, 2), extract(chunk, 3)}, scales_[index]});
    }
    return blocks;
  }

 private:
  RoundedRows(Context& context, const StagedTensors& staging, const plan::Step& step, int rows, Expr batch)
      : context_(&context),
        step_(&step),
        chunks_(static_cast<int>(k_extent_of(step).constant() / kLongestChunk)),
        codes_(context.k.shared(Type::kU32x4, rows * chunks_)),
        scales_(context.k.shared(Type::kF32, rows * chunks_)) {
    Kernel& k = context.k;
    k.loop(k.thread(), rows * chunks_, k.threads(), [&](Expr index) {
      const Expr row = rows == 1 ? 0 : index / chunks_;
      const Exprs values =
          load_left(context, staging, step, batch, row, (index - row * chunks_) * kLongestChunk, kLongestChunk);
      const RoundedBlock block = round_block(values, weight_bits(step));
      codes_.store(index, k.add(Op::kCompose, Type::kU32x4, block.words));
      scales_.store(index, block.scale);
    });
    k.barrier();
  }

  int weight_bits(const plan::Step& step) const { return ChunkReader(*context_, right_of(step).tensor).bits(); }

  Context* context_;
  const plan::Step* step_;
  int chunks_;  // of a row
  Memory codes_;
  Memory scales_;
};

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
    k_.loop(0, rounds_ == 1 ? 1 : chunks_, round, [&](Expr first) {
      const Exprs words(words_.begin(), words_.end());
      if (rounds_ > 1) k_.when(first + round < chunks_, [&] { fetch(first + round); });
      auto next = words.begin();
      for (int i = 0; i < in_flight_; ++i) {
        const Expr wanted = first + i * lanes_ + lane_;
        const Expr k_index = min(wanted, chunks_ - 1) * count_;
        const Products multiply = rounded ? byte_products(*rounded, k_index) : float_products(staging, k_index);
        for (auto sum = sums_.begin(); sum != sums_.end();) {
          const ChunkReader::Chunk chunk(next, next + static_cast<int>(reader_.words(count_)));
          next += std::ssize(chunk);
          for (const Expr product : multiply(chunk))
            *sum++ += select(wanted < chunks_, product * reader_.scale(chunk, count_), 0.0);
        }
      }
    });
    Exprs totals;
    for (const Var& sum : sums_) totals.push_back(reduce_across(context_, {lanes_}, sum, std::plus()));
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

  // Gives the unscaled dot products of a chunk of weights with each row of the left operand, which it has loaded.
  using Products = std::function<Exprs(const ChunkReader::Chunk&)>;

  Products float_products(const StagedTensors& staging, Expr k_index) const {
    std::vector<Exprs> rows;
    rows.reserve(rows_);
    for (int row = 0; row < rows_; ++row)
      rows.push_back(load_left(context_, staging, step_, batch_, row, k_index, count_));
    return [this, rows](const ChunkReader::Chunk& chunk) {
      const Exprs weights = reader_.unscaled(chunk, count_);
      Exprs products;
      for (const Exprs& row : rows) {
        Expr& product = products.emplace_back(row[0] * weights[0]);
        for (int j = 1; j < count_; ++j) product = fma(row[j], weights[j], product);
      }
      return products;
    };
  }

  Products byte_products(const RoundedRows& rounded, Expr k_index) const {
    std::vector<std::vector<RoundedBlock>> rows;
    rows.reserve(rows_);
    for (int row = 0; row < rows_; ++row) rows.push_back(rounded.load(row, k_index, count_));
    return [this, rows](const ChunkReader::Chunk& chunk) {
      const std::vector<Expr> weights = reader_.signed_bytes(chunk, count_);
      Exprs products;
      for (const std::vector<RoundedBlock>& row : rows) {
        Expr& product = products.emplace_back(0.0);
        for (auto weight = weights.begin(); const RoundedBlock& block : row) {
          Expr sum = k_.constant(Type::kI32, 0);
          for (const Expr word : block.words) sum = dot(Dot::kSignedBytes, word, *weight++, sum);
          product = fma(convert(sum, Type::kF32), block.scale, product);
        }
      }
      return products;
    };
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

// Says whether it rounded activations to bytes.
bool multiply(Context& context, const OutputSpace& space, std::span<const Matmul> matmuls, const MatvecShape& shape,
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

  const std::optional<RoundedRows> rounded =
      RoundedRows::make(context, staging, *matmuls[0].step, space.held_rows, batch);

  auto producer = producers.begin();
  for (auto next_dots = dots.begin(); const Matmul& matmul : matmuls) {
    const Exprs totals = (next_dots++)->finish(staging, rounded && rounded->serves(*matmul.step) ? &*rounded : nullptr);
    Expr own = totals[0];
    for (int i = 1; i < results; ++i) own = select(lane == i, totals[i], own);
    (matmul.load ? *producer : point).set_anchor({own});
    if (matmul.load) point.set(*matmul.load, (*producer++)[matmul.value]);
  }
  point.store((lane < results) & (output < outputs) & (row < rows));
  return rounded.has_value();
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
  bool rounds = false;
  context.for_each_workgroup(space.batch * ceil_div(space.outputs, shape.outputs_per_workgroup()),
                             [&](Expr workgroup) { rounds = multiply(context, space, matmuls, shape, workgroup); });
  return {
      {context.finish(fmt::format("matvec{} {}x{}x{} with {} {}x{}x{}", rounds ? " of bytes" : "", space.held_rows,
                                  job.typical(space.outputs), job.typical(k_extent_of(*matmuls[0].step)),
                                  job.step.inlined.size(), shape.threads / shape.lanes, shape.lanes, shape.outputs))}};
}

}  // namespace pumice::gpu

// Matrix-vector products. A team of threads takes a few outputs, and its members take turns along their weights.
//
// A step this small is mostly the wait between kernels, so it may bring inlined steps along (see gpu/inlining.hpp). The
// first weights are on their way before any of those runs.
#include "gpu/kernels/matvec.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <list>

#include "gpu/kernels/chunks.hpp"
#include "gpu/kernels/row_walk.hpp"

namespace pumice::gpu {
namespace {

constexpr int64_t kMaxRows = 8;
constexpr int64_t kMaxDynamicRows = 4;  // larger sizes share a class with 32
constexpr int kFewestThreads = 128;     // of a group, which OpenCL does not promise

const plan::Access& left_of(const plan::Step& step) { return step.anchor->operands[0]; }
const plan::Access& right_of(const plan::Step& step) { return step.anchor->operands[1]; }
Size depth_of(const plan::Step& step) { return left_of(step).layout.extent(2); }

int chunk_of(const Job& job, const plan::Step& step) {
  const plan::Tensor& weights = job.plan.tensors[right_of(step).tensor];
  int count = ChunkReader::longest(weights);
  // Codes come many to a chunk, which along a short line would leave most of a team idle.
  while (count > 8 && job.typical(depth_of(step)) < int64_t{64} * count) count /= 2;
  while (!weights.pack && !has_runs(right_of(step).layout, 1, count)) count /= 2;
  return count;
}

// A product that each output needs: the step's own, or an inlined one for a load of its result.
struct Source {
  const plan::Step* step;
  std::optional<plan::InstructionId> load;
  plan::InstructionId value = 0;  // in the inlined step
};

std::vector<Source> sources_of(const plan::Step& step) {
  std::vector<Source> sources;
  if (step.anchor) sources.push_back({&step});
  for (plan::InstructionId id = 0; id < step.body.size(); ++id) {
    const auto* load = step.body[id].as<plan::body::Load>();
    for (const plan::Step& inlined : step.inlined) {
      for (const plan::Store& store : inlined.stores) {
        if (load && load->from.tensor == store.to.tensor) sources.push_back({&inlined, id, store.value});
      }
    }
  }
  return sources;
}

// The outputs are a map's elements, or the columns of each matrix in a batch.
struct Space {
  explicit Space(const Job& job)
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
  int team = 1;
  int outputs = 1;    ///< Of each team.
  int in_flight = 1;  ///< The most chunks of each output that a thread waits for at once.

  int outputs_per_group() const { return threads / team * outputs; }
};

// In cycles: the rounds of latency, and the instructions that a core issues.
double estimate_cycles(const Job& job, const Space& space, std::span<const Source> sources, const MatvecShape& shape) {
  const int64_t groups = job.typical(space.batch) * ceil_div(job.typical(space.outputs), shape.outputs_per_group());
  const int64_t threads_per_core = ceil_div(groups, job.target.cores) * shape.threads;
  const int64_t rounds_of_groups = ceil_div(threads_per_core, 1024);
  const int64_t sums = int64_t{shape.outputs} * space.held_rows;
  int64_t rounds = 0;
  int64_t instructions = 40;
  for (const Source& source : sources) {
    const int count = chunk_of(job, *source.step);
    const int64_t chunks = ceil_div(job.typical(depth_of(*source.step)), count * shape.team);
    rounds += ceil_div(chunks, shape.in_flight) - 1;
    instructions +=
        chunks * count * (shape.outputs + sums + 2 * space.held_rows) + sums * 3 * std::bit_width(shape.team * 1U);
  }
  for (const plan::Step& inlined : job.step.inlined) {
    if (!inlined.anchor) instructions += 40 + 8 * ceil_div(job.typical(inlined.rows * inlined.columns), shape.threads);
  }
  const int64_t cycles = 700 * rounds_of_groups * (1 + rounds) + instructions * (12 + threads_per_core / 64);
  return static_cast<double>(cycles);
}

std::vector<MatvecShape> rank_shapes(const Job& job, const Space& space, std::span<const Source> sources) {
  std::vector<std::pair<double, MatvecShape>> ranked;
  for (const int threads : {kFewestThreads, 2 * kFewestThreads}) {
    for (const int team : {8, 16, 32}) {
      for (const int outputs : {1, 2, 4}) {
        const int lines = outputs * static_cast<int>(sources.size());
        const MatvecShape shape{threads, team, outputs, job.target.is_emulated ? 1 : std::max(1, 10 / lines)};
        if (threads <= job.target.max_workgroup_threads && outputs * space.held_rows <= 8)
          ranked.emplace_back(estimate_cycles(job, space, sources, shape), shape);
      }
    }
  }
  return best_first(std::move(ranked));
}

// Tensors that the group has computed for itself, as f32.
class Stage {
 public:
  explicit Stage(Context& context) : context_(context) {}

  void compute(const plan::Step& step) {
    Kernel& k = context_.k;
    const plan::Store& store = step.stores[0];
    const int64_t length = context_.job.typical(context_.job.plan.tensors[store.to.tensor].elements);
    const Memory memory = k.shared(Type::kU32x4, static_cast<int>(*index_of(length).known()) + 1);
    memories_.emplace(store.to.tensor, memory);

    RowShape shape{.width = kStagedRun,
                   .rows_per_group = power_of_two_above(context_.job.most(step.rows), k.threads())};
    shape.team = {k.threads() / shape.rows_per_group};
    k.loop(0, context_.size(step.rows), shape.rows_per_group, [&](Expr first) {
      const Expr wanted_row = first + k.thread() / shape.team.size;
      const Expr row = min(wanted_row, context_.size(step.rows) - 1);
      RowWalk(context_, step, shape, row, k.thread() % shape.team.size).for_each_run([&](Point& point, Expr is_inside) {
        Lanes words = point[store.value];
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

  // A run, from here if it is here.
  Lanes load(plan::TensorId tensor, Expr offset, int count) const {
    const auto staged = memories_.find(tensor);
    if (staged == memories_.end()) return context_.load(tensor, offset, count);
    Lanes lanes;
    for (int first = 0; first < count; first += kStagedRun) {
      const Expr chunk = staged->second[index_of(offset + first)];
      for (int i = 0; i < kStagedRun; ++i) lanes.push_back(bitcast(extract(chunk, i), Type::kF32));
    }
    return lanes;
  }

 private:
  // Neighbours read runs that lie a power of two apart, so the index is skewed over the banks.
  static Expr index_of(Expr offset) { return offset / kStagedRun + offset / (8 * kStagedRun); }

  Context& context_;
  std::map<plan::TensorId, Memory> memories_;
};

// A team's dot products with some columns of one step's weights.
class Dots {
 public:
  Dots(Context& context, const plan::Step& step, const MatvecShape& shape, int rows, Expr batch, const Lanes& columns)
      : context_(context), k_(context.k), step_(step), team_(shape.team), rows_(rows), batch_(batch) {
    const int64_t each = ceil_div(context.job.typical(depth_of(step)), count_ * team_);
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

  // By column and row.
  Lanes finish(const Stage& stage) const {
    const int round = in_flight_ * team_;
    k_.loop(0, rounds_ == 1 ? 1 : chunks_, round, [&](Expr first) {
      const Lanes words(words_.begin(), words_.end());
      if (rounds_ > 1) k_.when(first + round < chunks_, [&] { fetch(first + round); });
      auto next = words.begin();
      for (int i = 0; i < in_flight_; ++i) {
        const Expr wanted = first + i * team_ + member_;
        const std::vector<Lanes> rows = load_rows(stage, min(wanted, chunks_ - 1) * count_);
        for (auto sum = sums_.begin(); sum != sums_.end();) {
          const ChunkReader::Chunk chunk(next, next + static_cast<int>(reader_.words(count_)));
          next += std::ssize(chunk);
          const Lanes weights = reader_.unscaled(chunk, count_);
          for (const Lanes& row : rows) {
            Expr product = row[0] * weights[0];
            for (int j = 1; j < count_; ++j) product = fma(row[j], weights[j], product);
            *sum++ += select(wanted < chunks_, product * reader_.scale(chunk, count_), 0.0);
          }
        }
      }
    });
    Lanes totals;
    for (const Var& sum : sums_) totals.push_back(reduce_across(context_, {team_}, sum, std::plus()));
    return totals;
  }

 private:
  void fetch(Expr first_chunk) const {
    auto next = words_.begin();
    for (int i = 0; i < in_flight_; ++i) {
      const Expr depth =
          context_.offset(right_of(step_).layout.axes[1], min(first_chunk + i * team_ + member_, chunks_ - 1) * count_);
      for (const Expr line : lines_) {
        for (const Expr word : reader_.fetch(line + depth, count_)) *next++ = word;
      }
    }
  }

  // A chunk of each row of the left operand, with zeros past the depth.
  std::vector<Lanes> load_rows(const Stage& stage, Expr first) const {
    const auto& [tensor, layout] = left_of(step_);
    int run = count_;
    while (!has_runs(layout, 2, run)) run /= 2;
    std::vector<Lanes> rows(rows_);
    for (int row = 0; row < rows_; ++row) {
      const Expr start = context_.offset(layout, batch_, row == 0 ? 0 : min(row, context_.size(layout.extent(1)) - 1));
      for (int i = 0; i < count_; i += run) {
        const Expr exists =
            i == 0 || depth_of(step_).is_multiple_of(count_) ? Expr(true) : first + i < context_.size(depth_of(step_));
        for (const Expr value :
             stage.load(tensor, start + context_.offset(layout.axes[2], select(exists, first + i, 0)), run))
          rows[row].push_back(select(exists, value, 0.0));
      }
    }
    return rows;
  }

  Context& context_;
  Kernel& k_;
  const plan::Step& step_;
  int team_;
  int rows_;
  Expr batch_;
  const ChunkReader reader_{context_, right_of(step_).tensor};
  const int count_ = chunk_of(context_.job, step_);
  const Expr chunks_ = context_.size(ceil_div(depth_of(step_), count_));
  const Expr member_ = k_.thread() % team_;
  int64_t rounds_ = 1;
  int in_flight_ = 1;
  Lanes lines_;             // where each column's weights start
  std::vector<Var> words_;  // by chunk in flight, column and word
  std::vector<Var> sums_;
};

void multiply(Context& context, const Space& space, std::span<const Source> sources, const MatvecShape& shape,
              Expr group) {
  Kernel& k = context.k;
  const plan::Step& step = context.job.step;
  const Expr groups_per_matrix = context.size(ceil_div(space.outputs, shape.outputs_per_group()));
  const Expr batch = space.batch == 1 ? 0 : group / groups_per_matrix;
  const Expr first_output =
      (group - batch * groups_per_matrix) * shape.outputs_per_group() + k.thread() / shape.team * shape.outputs;
  const Expr outputs = context.size(space.outputs);
  const Expr rows = context.size(space.rows);
  const auto point_at = [&](Expr output, Expr row) {
    output = min(output, outputs - 1);
    if (step.anchor) return Point(context, batch * rows + min(row, rows - 1), output, 1);
    return Point(context, output / context.size(step.columns), output % context.size(step.columns), 1);
  };
  const auto column_at = [&](const Source& source, Expr output) {
    return source.load ? point_at(output, 0).offset(step.body[*source.load].as<plan::body::Load>()->from.layout)
                       : min(output, outputs - 1);
  };

  std::list<Dots> dots;
  for (const Source& source : sources) {
    Lanes columns;
    for (int i = 0; i < shape.outputs; ++i) columns.push_back(column_at(source, first_output + i));
    dots.emplace_back(context, *source.step, shape, space.held_rows, batch, columns);
  }

  // Each of a team's first members takes one of its results through the epilogue.
  const Expr member = k.thread() % shape.team;
  const int results = shape.outputs * space.held_rows;
  const Expr output = first_output + member % results / space.held_rows;
  const Expr row = member % space.held_rows;
  Point point = point_at(output, row);
  std::vector<Point> producers;
  for (const Source& source : sources) {
    if (!source.load) continue;
    point.set(*source.load, {});  // which keeps it from being fetched
    producers.emplace_back(context, *source.step, 0, column_at(source, output), 1).prefetch();
  }
  point.prefetch();

  Stage stage(context);
  for (const plan::Step& inlined : step.inlined) {
    if (!inlined.anchor) stage.compute(inlined);
  }
  stage.publish();

  auto producer = producers.begin();
  for (auto product = dots.begin(); const Source& source : sources) {
    const Lanes totals = (product++)->finish(stage);
    Expr own = totals[0];
    for (int i = 1; i < results; ++i) own = select(member == i, totals[i], own);
    (source.load ? *producer : point).set_anchor({own});
    if (source.load) point.set(*source.load, (*producer++)[source.value]);
  }
  point.store((member < results) & (output < outputs) & (row < rows));
}

}  // namespace

bool is_matvec(const Job& job, const plan::Step& step) {
  if (!step.anchor || !std::holds_alternative<op::MatMul>(step.anchor->op)) return false;
  if (job.target.max_workgroup_threads < kFewestThreads) return false;
  const Size rows = left_of(step).layout.extent(1);
  return job.most(rows) <= (rows.is_constant() ? kMaxRows : kMaxDynamicRows) && is_at_most(1, depth_of(step)) &&
         pumice::is_float(job.dtype(left_of(step).tensor)) && right_of(step).layout.stride(1) == 1;
}

plan::Kernel generate_matvec(const Job& job) {
  const Space space(job);
  const std::vector<Source> sources = sources_of(job.step);
  const MatvecShape shape = job.pick(rank_shapes(job, space, sources));
  Context context(job, shape.threads);
  context.for_each_group(space.batch * ceil_div(space.outputs, shape.outputs_per_group()),
                         [&](Expr group) { multiply(context, space, sources, shape, group); });
  return {{context.finish(fmt::format("matvec {}x{}x{} with {} {}x{}x{}", space.held_rows, job.typical(space.outputs),
                                      job.typical(depth_of(*sources[0].step)), job.step.inlined.size(),
                                      shape.threads / shape.team, shape.team, shape.outputs))}};
}

}  // namespace pumice::gpu

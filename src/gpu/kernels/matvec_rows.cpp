// The left operand of a mat-vec: its few rows, read from a buffer or from shared memory, as floats or as bytes.
#include "gpu/kernels/matvec_rows.hpp"

#include "gpu/kernels/matvec.hpp"
#include "gpu/kernels/row_walk.hpp"

namespace pumice::gpu {
namespace {

// Neighbours read runs that lie a power of two apart, so the index is skewed over the banks.
Expr staged_index(Expr offset) { return offset / kStagedRun + offset / (8 * kStagedRun); }

int64_t bytes_of_rounded_rows(const Job& job, const plan::Step& step) {
  constexpr int64_t kBytesPerChunk = kLongestChunk + 2 * sizeof(float);
  return count_held_rows(job) * job.typical(k_extent_of(step)) / kLongestChunk * kBytesPerChunk;
}

int64_t bytes_beside_rounded_rows(const Job& job, int threads) {
  constexpr int64_t kExchanges = 3;                              // for reductions of different types
  constexpr int64_t kBytesPerStagedElement = sizeof(float) + 1;  // with the skew
  const bool reduces = job.target.subgroup_size < 32 || !job.step.inlined.empty();
  int64_t bytes = reduces ? kExchanges * threads * int64_t{sizeof(float)} : 0;
  for (const plan::Step& inlined : job.step.inlined) {
    if (!inlined.anchor)
      bytes += kBytesPerStagedElement * job.typical(job.plan.tensors[inlined.stores[0].to.tensor].elements);
  }
  return bytes;
}

}  // namespace

int count_held_rows(const Job& job) {
  const Size rows = job.step.anchor ? left_of(job.step).layout.extent(1) : 1;
  return static_cast<int>(rows.is_constant() || job.most(rows) == 1 ? job.most(rows) : kMaxDynamicRows);
}

bool rounds_to_bytes(const Job& job, const plan::Step& step) {
  const Size k_extent = k_extent_of(step);
  return may_round_activations(job, step) && k_extent.is_constant() && k_extent.is_multiple_of(2 * kLongestChunk) &&
         bytes_of_rounded_rows(job, step) + bytes_beside_rounded_rows(job, 2 * kFewestThreads) <=
             job.target.shared_memory_bytes;
}

int64_t count_shared_bytes(const Job& job, const plan::Step& step, int threads) {
  return (rounds_to_bytes(job, step) ? bytes_of_rounded_rows(job, step) : 0) + bytes_beside_rounded_rows(job, threads);
}

void StagedTensors::compute(const plan::Step& step, const Meanwhile& meanwhile) {
  Kernel& k = context_.k;
  const plan::Store& store = step.stores[0];
  const int64_t length = context_.job.typical(context_.job.plan.tensors[store.to.tensor].elements);
  const Memory memory = k.shared(Type::kU32x4, static_cast<int>(*staged_index(length).known()) + 1);
  memories_.emplace(store.to.tensor, memory);

  RowShape shape{.width = kStagedRun,
                 .rows_per_workgroup = power_of_two_above(context_.job.most(step.rows), k.threads())};
  shape.lane_group = {k.threads() / shape.rows_per_workgroup};
  k.loop(0, context_.size(step.rows), shape.rows_per_workgroup, [&](Expr first) {
    const Expr wanted_row = first + k.thread() / shape.lane_group.size;
    const Expr row = min(wanted_row, context_.size(step.rows) - 1);
    RowWalk(context_, step, shape, row, k.thread() % shape.lane_group.size, meanwhile)
        .for_each_run([&](Point& point, Expr is_inside) {
          Exprs words = point[store.value];
          for (Expr& word : words) word = bitcast(word, Type::kU32);
          words.resize(kStagedRun, Expr(words[0]));
          k.when(is_inside & (wanted_row == row), [&] {
            memory.store(staged_index(point.offset(store.to.layout)), k.add(Op::kCompose, Type::kU32x4, words));
          });
        });
  });
}

void StagedTensors::publish() const {
  if (!memories_.empty()) context_.k.barrier();
}

Exprs StagedTensors::load(plan::TensorId tensor, Expr offset, int count) const {
  const auto staged = memories_.find(tensor);
  if (staged == memories_.end()) return context_.load(tensor, offset, count);
  Exprs components;
  for (int first = 0; first < count; first += kStagedRun) {
    const Expr chunk = staged->second[staged_index(offset + first)];
    for (int i = 0; i < kStagedRun; ++i) components.push_back(bitcast(extract(chunk, i), Type::kF32));
  }
  return components;
}

Exprs load_left(Context& context, const StagedTensors& staging, const plan::Step& step, Expr batch, Expr row,
                Expr first, int count, int chunk) {
  const auto& [tensor, layout] = left_of(step);
  const int run = longest_run(layout, 2, count);
  const Expr start = context.offset(layout, batch, row.known() == 0 ? 0 : min(row, context.size(layout.extent(1)) - 1));
  Exprs values;
  for (int i = 0; i < count; i += run) {
    const Expr exists =
        k_extent_of(step).is_multiple_of(chunk) ? Expr(true) : first + i < context.size(k_extent_of(step));
    const Expr offset = start + context.offset(layout.axes[2], select(exists, first + i, 0));
    for (const Expr value : staging.load(tensor, offset, run)) values.push_back(select(exists, value, 0.0));
  }
  return values;
}

RoundedRows::RoundedRows(Context& context, const StagedTensors& staging, const plan::Step& step, int rows, Expr batch,
                         const Meanwhile& meanwhile)
    : context_(&context),
      step_(&step),
      chunks_(static_cast<int>(k_extent_of(step).constant() / kLongestChunk)),
      codes_(context.k.shared(Type::kU32x4, rows * chunks_)),
      parameters_(context.k.shared(Type::kU32x2, rows * chunks_)) {
  Kernel& k = context.k;
  const int total = rows * chunks_;
  const auto load_chunk = [&](Expr index) {
    const Expr row = rows == 1 ? 0 : index / chunks_;
    const Expr first = (index - row * chunks_) * kLongestChunk;
    return load_left(context, staging, step, batch, row, first, kLongestChunk, kLongestChunk);
  };
  const auto round_chunk = [&](Expr index, const Exprs& values) {
    const RoundedBlock block = round_block(values, weight_bits(step));
    codes_.store(code_index(index), k.add(Op::kCompose, Type::kU32x4, block.words));
    parameters_.store(code_index(index), k.add(Op::kCompose, Type::kU32x2,
                                               {bitcast(block.scale, Type::kU32), bitcast(block.sum, Type::kU32)}));
  };
  // A thread's first chunks are all loaded before it waits for one.
  const int most_ahead = context.job.target.architecture.has_spare_registers() ? 2 : 1;
  const int ahead = meanwhile ? std::min(ceil_div(total, k.threads()), most_ahead) : 0;
  std::vector<Exprs> loaded;
  for (int i = 0; i < ahead; ++i) loaded.push_back(load_chunk(min(i * k.threads() + k.thread(), total - 1)));
  if (meanwhile) meanwhile();
  for (int i = 0; i < ahead; ++i) {
    const Expr index = i * k.threads() + k.thread();
    k.when(index < total, [&] { round_chunk(index, loaded[i]); });
  }
  if (ahead * k.threads() < total)
    k.loop(ahead * k.threads() + k.thread(), total, k.threads(),
           [&](Expr index) { round_chunk(index, load_chunk(index)); });
  k.barrier();
}

// Neighbouring lanes read every second chunk, so the even and the odd ones lie apart, and fill all the banks.
Expr RoundedRows::code_index(Expr chunk) const {
  return chunk / 2 + chunk % 2 * (count_held_rows(context_->job) * chunks_ / 2);
}

bool RoundedRows::serves(const plan::Step& step) const {
  return rounds_to_bytes(context_->job, step) && left_of(step) == left_of(*step_) &&
         weight_bits(step) == weight_bits(*step_);
}

RoundedBlock RoundedRows::load(int row, Expr k_index) const {
  const Expr index = code_index(row * chunks_ + k_index / kLongestChunk);
  const Expr chunk = codes_[index];
  const Expr parameters = parameters_[index];
  return {{extract(chunk, 0), extract(chunk, 1), extract(chunk, 2), extract(chunk, 3)},
          bitcast(extract(parameters, 0), Type::kF32),
          bitcast(extract(parameters, 1), Type::kI32)};
}

}  // namespace pumice::gpu

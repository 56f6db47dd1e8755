// Donation: results that take the memory of the inputs that their caller gives up.
#include "plan/donation.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "base/check.hpp"
#include "base/dtype.hpp"
#include "plan/in_place.hpp"

namespace pumice::plan {
namespace {

bool lists(std::span<const TensorId> tensors, TensorId tensor) { return std::ranges::count(tensors, tensor) > 0; }

class Aliasing {
 public:
  Aliasing(Plan& plan, std::span<const size_t> donated) : plan_(plan) {
    for (const size_t input : donated) free_inputs_.push_back(plan.inputs[input]);
    for (size_t segment = 0; segment < plan.segments.size(); ++segment) {
      for (Step& step : std::exchange(plan.segments[segment], {})) steps_.emplace_back(segment, std::move(step));
    }
    for (const Stage& stage : plan.stages) {
      if (const auto* run = std::get_if<Stage::Run>(&stage.kind)) runs_once_.insert(run->segment);
    }
  }

  void run() && {
    for (Plan::Port& output : plan_.outputs) {
      if (!first_free_input(output)) continue;
      drop_final_copy(output.tensor);
      for (const TensorId input : free_inputs_behind(output)) {
        if (try_to_alias(input, output)) break;
      }
    }
    for (Plan::Port& output : plan_.outputs) {
      if (plan_.tensors[output.tensor].role != Tensor::Role::kOutput) continue;
      if (const std::optional<TensorId> input = first_free_input(output)) try_to_alias(*input, output);
    }
    for (Entry& entry : steps_) plan_.segments[entry.segment].push_back(std::move(entry.step));
  }

 private:
  struct Entry {
    Entry(size_t segment, Step given) : segment(segment), step(std::move(given)) { refresh(); }
    void refresh() {
      reads = step.reads();
      writes = step.writes();
    }

    size_t segment;
    Step step;
    std::vector<TensorId> reads;
    std::vector<TensorId> writes;
  };
  using Position = std::vector<Entry>::iterator;

  std::optional<TensorId> first_free_input(const Plan::Port& output) const {
    const auto input = std::ranges::find(free_inputs_, output.type, &Plan::Port::type);
    return input == free_inputs_.end() ? std::nullopt : std::optional(input->tensor);
  }

  Position first_writer(TensorId tensor) {
    return std::ranges::find_if(steps_, [&](const Entry& entry) { return lists(entry.writes, tensor); });
  }

  std::vector<TensorId> free_inputs_behind(const Plan::Port& output) {
    std::vector<TensorId> inputs;
    const auto writer = first_writer(output.tensor);
    if (writer == steps_.end()) return inputs;
    for (const Store& store : writer->step.stores) {
      if (store.to.tensor != output.tensor) continue;
      for (const Access* load : loads_behind(writer->step, store.value)) {
        const auto input = std::ranges::find(free_inputs_, load->tensor, &Plan::Port::tensor);
        if (input != free_inputs_.end() && input->type == output.type) inputs.push_back(input->tensor);
      }
    }
    return inputs;
  }

  void replace(TensorId from, TensorId to) {
    for (Entry& entry : steps_) {
      if (!lists(entry.reads, from) && !lists(entry.writes, from)) continue;
      replace_tensor(entry.step, from, to);
      entry.refresh();
      ensure(!lists(entry.reads, from) && !lists(entry.writes, from), "a step names a tensor in an unknown way");
    }
    std::erase_if(steps_,
                  [&](const Entry& entry) { return lists(entry.writes, to) && copied_tensor(entry.step) == to; });
  }

  // A scatter, a concatenation or a loop works in a temporary, which is then copied. It can work in the output instead.
  void drop_final_copy(TensorId output) {
    const auto writer = first_writer(output);
    const std::optional<TensorId> source = writer == steps_.end() ? std::nullopt : copied_tensor(writer->step);
    if (!source) return;
    const Tensor& from = plan_.tensors[*source];
    const Tensor& to = plan_.tensors[output];
    if (from.role == Tensor::Role::kTemporary && from.dtype == to.dtype && from.elements == to.elements &&
        writer->step.rows * writer->step.columns == to.elements)
      replace(*source, output);
  }

  // A temporary that holds a value of the step, with nothing rounded off.
  Access add_temporary(const Step& step, InstructionId value, const Size& columns) {
    return plan_.add_dense({arithmetic_type(step.body[value].dtype), {step.rows, columns}});
  }

  // Leaves the step its anchor alone, and gives the epilogue as a map. Kernels may evaluate an epilogue more than once.
  Step split_off_epilogue(Step& step) {
    Step map{step.name, step.rows, step.columns, std::nullopt, std::move(step.body), std::move(step.stores)};
    const auto anchored =
        std::ranges::find_if(map.body, [](const auto& one) { return one.template as<body::Anchored>(); });
    ensure(anchored != map.body.end(), "an epilogue does not use its anchor");
    const Access temporary = add_temporary(map, anchored - map.body.begin(), map.columns);
    step.body = {*anchored};
    step.stores = {{0, temporary}};
    anchored->kind = body::Load{temporary};
    return map;
  }

  // Points the store at temporaries, and gives a map that makes the real store from those.
  Step defer_store(Step& step, size_t position) {
    Store real = step.stores[position];
    step.stores.erase(step.stores.begin() + static_cast<ptrdiff_t>(position));
    Step map{step.name, step.rows, real.once_per_row ? 1 : step.columns};
    const auto pass_on = [&](InstructionId& value) {
      const Access temporary = add_temporary(step, value, map.columns);
      Access to = temporary;
      if (real.once_per_row) to.layout.axes[1] = real.to.layout.axes[1];
      step.stores.push_back({value, to, real.once_per_row});
      map.body.push_back({body::Load{temporary}, step.body[value].dtype});
      value = static_cast<InstructionId>(map.body.size() - 1);
    };
    pass_on(real.value);
    if (real.index) pass_on(real.index->value);
    if (std::exchange(real.once_per_row, false)) real.to.layout.axes[1].clear();
    map.stores = {std::move(real)};
    return map;
  }

  // Adds the maps that were split off the step at `position`, just after it.
  void insert_after(size_t position, std::vector<Step> maps) {
    steps_[position].refresh();
    const size_t segment = steps_[position].segment;
    for (Step& map : maps) steps_.emplace(steps_.begin() + static_cast<ptrdiff_t>(++position), segment, std::move(map));
  }

  void defer_stores(size_t position, TensorId output) {
    Step& step = steps_[position].step;
    std::vector<Step> maps;
    for (size_t store = 0; store < step.stores.size();) {
      if (step.stores[store].to.tensor == output) {
        maps.push_back(defer_store(step, store));
      } else {
        ++store;
      }
    }
    insert_after(position, std::move(maps));
  }

  // Splits the steps that could not safely both read `input` and write `output`, were they one tensor.
  void separate(TensorId input, TensorId output) {
    for (size_t position = 0; position < steps_.size(); ++position) {
      Entry& entry = steps_[position];
      if (!lists(entry.reads, input) || !lists(entry.writes, output)) continue;
      if (!replaces_elements(entry.step, input, output)) {
        defer_stores(position, output);
      } else if (entry.step.anchor) {
        insert_after(position, {split_off_epilogue(entry.step)});
      }
    }
  }

  // For each step from `writer` to the last that reads `input`, whether it must follow a step that makes these reads
  // and writes in the writer's place. Nothing, if a later reader of `input` must.
  std::optional<std::vector<bool>> find_followers(Position writer, TensorId input, std::span<const TensorId> reads,
                                                  std::span<const TensorId> writes) {
    auto end = steps_.end();
    while (end - 1 != writer && !lists(end[-1].reads, input)) --end;
    if (end[-1].segment != writer->segment) return std::nullopt;

    std::set<TensorId> read(reads.begin(), reads.end());
    std::set<TensorId> written(writes.begin(), writes.end());
    const auto has_any = [](const std::set<TensorId>& set, std::span<const TensorId> tensors) {
      return std::ranges::any_of(tensors, [&](TensorId tensor) { return set.contains(tensor); });
    };
    std::vector<bool> follows{true};
    for (auto next = writer + 1; next != end; ++next) {
      follows.push_back(has_any(written, next->reads) || has_any(written, next->writes) || has_any(read, next->writes));
      if (!follows.back()) continue;
      if (lists(next->reads, input)) return std::nullopt;
      read.insert(next->reads.begin(), next->reads.end());
      written.insert(next->writes.begin(), next->writes.end());
    }
    return follows;
  }

  // Moves the first writer of `output`, and all that must follow it, past the other steps that read `input`.
  bool sink_below_readers(TensorId input, TensorId output) {
    const auto writer = first_writer(output);
    const std::optional<std::vector<bool>> follows = find_followers(writer, input, writer->reads, writer->writes);
    if (!follows) return false;
    std::vector<Entry> sunk;
    auto kept_end = writer;
    for (auto next = writer; const bool sinks : *follows) {
      if (sinks) {
        sunk.push_back(std::move(*next++));
      } else {
        *kept_end++ = std::move(*next++);
      }
    }
    std::ranges::move(sunk, kept_end);
    return true;
  }

  bool try_to_alias(TensorId input, Plan::Port& output) {
    auto writer = first_writer(output.tensor);
    if (writer == steps_.end() || !runs_once_.contains(writer->segment)) return false;
    const auto is_in_the_way = [&](const Entry& entry) {
      return lists(entry.reads, input) &&
             (entry.segment > writer->segment || (entry.step.standalone && lists(entry.writes, output.tensor)));
    };
    if (std::ranges::any_of(steps_, is_in_the_way)) return false;
    separate(input, output.tensor);
    if (!sink_below_readers(input, output.tensor)) {
      // Something else that the writer does may be what holds it up, and then its store alone can wait.
      writer = first_writer(output.tensor);
      if (writer->step.standalone || !find_followers(writer, input, {}, {&output.tensor, 1})) return false;
      defer_stores(writer - steps_.begin(), output.tensor);
      if (!sink_below_readers(input, output.tensor)) return false;
    }

    replace(std::exchange(output.tensor, input), input);
    plan_.tensors[input].role = Tensor::Role::kState;
    std::erase_if(free_inputs_, [&](const Plan::Port& port) { return port.tensor == input; });
    return true;
  }

  Plan& plan_;
  std::vector<Plan::Port> free_inputs_;
  std::vector<Entry> steps_;    // in the order that they run
  std::set<size_t> runs_once_;  // the segments outside all branches and loops
};

}  // namespace

void alias_donated_inputs(Plan& plan, std::span<const size_t> donated) { Aliasing(plan, donated).run(); }

}  // namespace pumice::plan

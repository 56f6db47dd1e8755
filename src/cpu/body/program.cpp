// Lowers a step's body to operations on blocks, and finds memory for their values.
#include "cpu/body/program.hpp"

#include <limits>

#include "base/visit.hpp"
#include "cpu/body/loops.hpp"

namespace pumice::cpu {
namespace {

namespace body = plan::body;
using plan::InstructionId;
using Kind = Operation::Kind;

// Half of the smallest first-level cache. The rest is for the tensors that pass through.
constexpr int64_t kCacheBytes = 16 << 10;

Variation variation_of(const View& view) { return {!view.axes[0].is_uniform(), !view.axes[1].is_uniform()}; }

Scalar largest_finite(DType dtype) {
  if (dtype == DType::kF16) return Scalar::of_real(DType::kF32, kLargestF16);
  return Scalar::of_real(DType::kF32, dtype == DType::kBF16 ? 0x1.fep127 : std::numeric_limits<float>::max());
}

}  // namespace

class Program::Builder {
 public:
  Builder(Program& program, const plan::Step& step, const Space& space, const Options& options,
          Specializer& specializer)
      : program_(program),
        step_(step),
        space_(space),
        options_(options),
        specializer_(specializer),
        values_(step.body.size()) {}

  void build() {
    program_.phases_.emplace_back();
    if (!options_.rows_fit_block) {
      row_uniform_ = step_.row_uniform();
      for (const std::vector<InstructionId>& reductions : reductions_by_pass()) reduce_in_passes(reductions);
    }
    lower_needed(stored_values(/*once_per_row=*/true));
    store_all(/*once_per_row=*/true);

    const std::vector<InstructionId> stored = stored_values(/*once_per_row=*/false);
    if (stored.empty() || !has_columns()) return;
    if (!options_.rows_fit_block) begin_pass(stored);
    lower_needed(stored);
    store_all(/*once_per_row=*/false);
  }

 private:
  bool is_along() const { return space_.direction == Direction::kAlongLines; }
  bool has_columns() const { return (is_along() ? space_.width : space_.lines) > 0; }
  Variation everywhere() const { return {space_.lines > 1, space_.width > 1}; }
  Variation by_row() const { return {is_along() && space_.lines > 1, !is_along() && space_.width > 1}; }
  DType dtype_of(ValueId value) const { return program_.values_[value].dtype; }

  std::vector<InstructionId> stored_values(bool once_per_row) const {
    std::vector<InstructionId> stored;
    for (const plan::Store& store : step_.stores) {
      if (store.once_per_row != once_per_row) continue;
      stored.push_back(store.value);
      if (store.index) stored.push_back(store.index->value);
    }
    return stored;
  }

  void store_all(bool once_per_row) {
    for (size_t index = 0; index < step_.stores.size(); ++index) {
      if (step_.stores[index].once_per_row == once_per_row) store(index);
    }
  }

  /// Begins a pass that computes `roots`, after all that they need and that is the same along a row.
  void begin_pass(const std::vector<InstructionId>& roots) {
    lower_needed(roots, /*only_uniform=*/true);
    program_.phases_.push_back({.is_pass = true});
  }

  void end_pass() {
    program_.phases_.emplace_back();
    // What changes along a row is gone with its block.
    for (size_t id = 0; id < values_.size(); ++id) {
      if (!row_uniform_[id]) values_[id].reset();
    }
  }

  /// Each reduction is in the first pass that has all that it depends on.
  std::vector<std::vector<InstructionId>> reductions_by_pass() const {
    std::vector<std::vector<InstructionId>> passes;
    std::vector<size_t> passes_before(step_.body.size());
    for (InstructionId id = 0; id < step_.body.size(); ++id) {
      size_t& before = passes_before[id];
      for (const InstructionId operand : step_.body[id].operands()) before = std::max(before, passes_before[operand]);
      if (step_.body[id].as<body::Reduce>() == nullptr) continue;
      passes.resize(std::max(passes.size(), before + 1));
      passes[before++].push_back(id);
    }
    return passes;
  }

  void reduce_in_passes(const std::vector<InstructionId>& reductions) {
    const auto reduction = [&](size_t index) -> const body::Reduce& {
      return *step_.body[reductions[index]].as<body::Reduce>();
    };
    const auto dtype = [&](size_t index) { return arithmetic_type(step_.body[reductions[index]].dtype); };
    std::vector<InstructionId> operands;
    std::vector<ValueId> totals;
    for (size_t index = 0; index < reductions.size(); ++index) {
      operands.push_back(reduction(index).operand);
      // Blocks' sums are added in f64, so that the error does not grow with the row.
      const bool widens = reduction(index).op == ScalarOp::kAdd && is_float(dtype(index));
      totals.push_back(
          broadcast(constant(identity_of(reduction(index).op, widens ? DType::kF64 : dtype(index))), by_row()));
    }
    begin_pass(operands);
    lower_needed(operands);
    for (size_t index = 0; index < reductions.size(); ++index) {
      const ValueId total = totals[index];
      const ValueId part = convert(reduce(reduction(index)), dtype_of(total));
      const Loop combine = find_loop(program_.simd_, reduction(index).op, dtype_of(total));
      operations().push_back({.result = total, .operands = {total, part}, .loop = combine});
    }
    end_pass();
    for (size_t index = 0; index < reductions.size(); ++index)
      values_[reductions[index]] = convert(totals[index], dtype(index));
  }

  /// Lowers those of `roots`, and of what they depend on, that have no value yet.
  void lower_needed(const std::vector<InstructionId>& roots, bool only_uniform = false) {
    std::vector<bool> needed(step_.body.size());
    for (const InstructionId root : roots) needed[root] = true;
    for (auto id = static_cast<InstructionId>(needed.size()); id-- > 0;) {
      const bool is_empty_reduction = !has_columns() && step_.body[id].as<body::Reduce>() != nullptr;
      if (!needed[id] || values_[id] || id == options_.anchored || is_empty_reduction) continue;
      for (const InstructionId operand : step_.body[id].operands()) needed[operand] = true;
    }
    for (InstructionId id = 0; id < needed.size(); ++id) {
      if (needed[id] && !values_[id] && (!only_uniform || row_uniform_[id])) values_[id] = lower(id);
    }
  }

  ValueId lower(InstructionId id) {
    const plan::Instruction& instruction = step_.body[id];
    const DType dtype = arithmetic_type(instruction.dtype);
    const std::optional<View>& view = space_.reads[id];
    const auto anchored = [&] { return emit({.kind = Kind::kAnchored}, dtype, everywhere()); };
    if (id == options_.anchored) return anchored();
    const ValueId value = match(
        instruction.kind, [&](const body::Anchored&) { return anchored(); },
        [&](const body::Immediate& immediate) { return constant(immediate.value); },
        [&](const body::Position&) {
          return emit({.kind = Kind::kPosition, .view = view}, dtype == DType::kI32 ? dtype : DType::kI64);
        },
        [&](const body::Load& load) { return read(load, *view); },
        [&](const body::Lookup& lookup) { return look_up(lookup, *view); },
        [&](const body::Reduce& reduction) {
          return has_columns() ? reduce(reduction) : constant(identity_of(reduction.op, dtype));
        },
        [&](const body::Apply& application) {
          std::vector<ValueId> operands;
          for (const InstructionId operand : application.operands) operands.push_back(*values_[operand]);
          if (application.op == ScalarOp::kCast) return convert(operands[0], instruction.dtype);
          if (application.op == ScalarOp::kBitcast) {
            const ValueId bits = convert(operands[0], step_.body[application.operands[0]].dtype);
            const DType raw = instruction.dtype == DType::kBool ? DType::kU8 : instruction.dtype;  // a bool is 0 or 1
            return convert(emit({.kind = Kind::kBroadcast, .operands = {bits}}, raw), instruction.dtype);
          }
          return apply(application.op, std::move(operands));
        });
    return convert(value, dtype);
  }

  std::vector<Operation>& operations() { return program_.phases_.back().operations; }

  /// The result changes wherever the operands or the view do, unless `variation` says otherwise.
  ValueId emit(Operation operation, DType dtype, std::optional<Variation> variation = std::nullopt) {
    Variation inherited = operation.view ? variation_of(*operation.view) : Variation{};
    for (const ValueId operand : operation.operands) inherited = inherited | program_.values_[operand].variation;
    operation.result = program_.values_.size();
    program_.values_.push_back({dtype, variation.value_or(inherited), static_cast<int64_t>(size_of(dtype))});
    if (program_.values_.back().variation == everywhere() || operation.kind == Kind::kReduce) program_.cost_ += 2;
    return operations().emplace_back(std::move(operation)).result;
  }

  ValueId constant(Scalar scalar) {
    if (is_half(scalar.dtype())) scalar = Scalar::of_real(DType::kF32, scalar.real());
    return emit({.kind = Kind::kConstant, .constant = scalar.bits()}, scalar.dtype());
  }

  ValueId broadcast(ValueId value, Variation variation) {
    return emit({.kind = Kind::kBroadcast, .operands = {value}}, dtype_of(value), variation);
  }

  ValueId apply(ScalarOp op, std::vector<ValueId> operands) {
    const DType dtype = dtype_of(operands.back());
    const Loop loop = find_loop(program_.simd_, op, dtype);
    const ValueId result =
        emit({.operands = std::move(operands), .loop = loop}, info(op).gives_bool ? DType::kBool : dtype);
    const bool is_vector = loop == program_.simd_.find_loop(op, dtype);
    if (program_.values_[result].variation == everywhere())
      program_.cost_ += info(op).cost * (is_vector ? 1 : program_.simd_.lanes);
    return result;
  }

  ValueId convert(ValueId value, DType to) {
    if (dtype_of(value) == to) return value;
    const Loop loop = find_conversion(program_.simd_, dtype_of(value), to);
    return loop != nullptr ? emit({.operands = {value}, .loop = loop}, to) : convert(convert(value, DType::kF32), to);
  }

  /// A load mostly leaves its elements where they lie. Those that the step replaces are copied, to outlast the store.
  ValueId read(const body::Load& load, const View& view) {
    const ValueId value = emit({.kind = Kind::kLoad, .view = view}, view.dtype);
    const auto replaces = [&](const plan::Store& store) { return store.to.tensor == load.from.tensor; };
    if (std::ranges::none_of(step_.stores, replaces)) return value;
    return emit({.kind = Kind::kBroadcast, .operands = {value}}, view.dtype);
  }

  ValueId look_up(const body::Lookup& lookup, const View& view) {
    Operation::Table table = {.extent = specializer_.value(lookup.extent), .stride = specializer_.value(lookup.stride)};
    if (lookup.fault) table.fault_binding = specializer_.binding(*lookup.fault);
    const ValueId index = convert(*values_[lookup.index], DType::kI64);
    const ValueId offset = emit({.kind = Kind::kResolve, .operands = {index}, .table = table}, DType::kI64);
    if (table.extent == 0) return constant(Scalar::of_integer(view.dtype, 0));
    program_.cost_ += program_.values_[offset].variation.by_column ? 2 * program_.simd_.lanes : 0;
    return emit({.kind = Kind::kLookup, .operands = {offset}, .view = view}, view.dtype);
  }

  ValueId reduce(const body::Reduce& reduction) {
    ValueId operand = *values_[reduction.operand];
    const Variation variation = program_.values_[operand].variation;
    if (!variation.by_column) operand = broadcast(operand, {variation.by_line, true});
    const Loop loop = find_reduction(program_.simd_, reduction.op, dtype_of(operand), space_.direction);
    return emit({.kind = Kind::kReduce, .operands = {operand}, .loop = loop}, dtype_of(operand), by_row());
  }

  /// Brings finite values into the range of `narrower`.
  ValueId saturate(ValueId value, DType narrower) {
    const auto real = [&](double number) { return constant(Scalar::of_real(dtype_of(value), number)); };
    const double limit = largest_finite(narrower).real();
    const ValueId clamped = apply(ScalarOp::kMin, {apply(ScalarOp::kMax, {value, real(-limit)}), real(limit)});
    const ValueId is_infinite =
        apply(ScalarOp::kEqual, {apply(ScalarOp::kAbs, {value}), real(std::numeric_limits<double>::infinity())});
    return apply(ScalarOp::kSelect, {is_infinite, value, clamped});
  }

  void store(size_t index) {
    const plan::Store& store = step_.stores[index];
    const View& view = space_.writes[index];
    ValueId value = *values_[store.value];
    if (specializer_.tensor(store.to.tensor).saturates && size_of(view.dtype) < size_of(dtype_of(value))) {
      value = saturate(value, view.dtype);
    }
    value = convert(value, view.dtype);
    if (const std::optional<plan::Store::Index>& moved = store.index) {
      const Operation::Table table = {specializer_.value(moved->extent), specializer_.value(moved->stride),
                                      specializer_.binding(moved->fault)};
      const ValueId by = *values_[moved->value];
      operations().push_back(
          {.kind = Kind::kScatter, .result = value, .operands = {value, by}, .view = view, .table = table});
      program_.cost_ += program_.values_[by].variation.by_column ? 2 * program_.simd_.lanes : 2;
      return;
    }
    const auto maker = std::ranges::find(operations(), value, &Operation::result);
    if (maker != operations().end() && maker->kind == Kind::kApply &&
        program_.values_[value].variation == variation_of(view)) {
      maker->view = view;
    }
    operations().push_back({.kind = Kind::kStore, .result = value, .operands = {value}, .view = view});
    program_.cost_ += 2;
  }

  Program& program_;
  const plan::Step& step_;
  const Space& space_;
  const Options& options_;
  Specializer& specializer_;
  std::vector<std::optional<ValueId>> values_;  // of each instruction, where the current phase can use it
  std::vector<bool> row_uniform_;
};

Program::Program(const plan::Step& step, const Space& space, const Options& options, Specializer& specializer)
    : simd_(specializer.simd()) {
  Builder(*this, step, space, options, specializer).build();
  assign_buffers();
}

void Program::assign_buffers() {
  // A value that crosses from one phase to another keeps its buffer to the end.
  std::vector<const Phase*> home(values_.size());
  std::vector<const Operation*> last_user(values_.size());
  for (const Phase& phase : phases_) {
    for (const Operation& operation : phase.operations) {
      if (home[operation.result] == nullptr) home[operation.result] = &phase;
      for (const ValueId operand : operation.operands)
        last_user[operand] = home[operand] == &phase ? &operation : nullptr;
    }
  }

  std::vector<size_t> vacant;
  std::vector<bool> is_placed(values_.size());
  const auto vacate = [&](const Operation& operation) {
    for (const ValueId operand : operation.operands) {
      if (last_user[operand] != &operation) continue;
      last_user[operand] = nullptr;
      vacant.push_back(values_[operand].buffer);
    }
  };
  const auto place = [&](Value& value) {
    const auto found = std::find_if(vacant.rbegin(), vacant.rend(), [&](size_t buffer) {
      return buffers_[buffer].variation == value.variation && buffers_[buffer].element_bytes == value.element_bytes;
    });
    if (found == vacant.rend()) {
      value.buffer = buffers_.size();
      buffers_.push_back({value.variation, value.element_bytes});
    } else {
      value.buffer = *found;
      vacant.erase(std::next(found).base());
    }
  };
  for (const Phase& phase : phases_) {
    for (const Operation& operation : phase.operations) {
      if (operation.kind == Kind::kApply) vacate(operation);  // it may write over its operands
      if (!is_placed[operation.result]) place(values_[operation.result]);
      is_placed[operation.result] = true;
      vacate(operation);
    }
  }
}

int64_t Program::block_elements() const {
  int64_t bytes = 0;
  for (const BlockBuffer& buffer : buffers_) bytes += buffer.variation.by_column ? buffer.element_bytes : 0;
  return std::clamp<int64_t>(kCacheBytes / std::max<int64_t>(bytes, 1), 1024, 2048);
}

void Program::reserve(int64_t lines, int64_t width, WorkspaceLayout& workspace) {
  whereabouts_ = workspace.reserve<Operand>(std::ssize(values_));
  for (BlockBuffer& buffer : buffers_) {
    const int64_t elements = (buffer.variation.by_line ? lines : 1) * (buffer.variation.by_column ? width : 1);
    buffer.place = workspace.reserve<std::byte>(elements * buffer.element_bytes);
  }
}

}  // namespace pumice::cpu

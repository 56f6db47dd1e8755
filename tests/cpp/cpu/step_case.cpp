// Writes a step by hand, and checks the back end against the reference on every instruction set of the machine.
#include "step_case.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/instruction_sets.hpp"
#include "base/thread_pool.hpp"
#include "cpu/backend.hpp"

namespace pumice::cpu::testing {
namespace {

// Every tensor is followed by this many bytes, which catch an out-of-bounds write. As floats they are NaNs.
constexpr size_t kGuardBytes = 256;
constexpr std::byte kUnwritten{0xFF};

bool is_close(Scalar found, Scalar expected, double relative, double absolute) {
  if (!is_float(expected.dtype())) return found == expected;
  const double x = found.real(), y = expected.real();
  if (std::isnan(y)) return std::isnan(x);
  if (std::isinf(y) || (relative == 0 && absolute == 0)) return found == expected;
  const double smallest_normal = expected.dtype() == DType::kF64 ? 0x1p-1022 : 0x1p-126;
  return std::abs(x - y) <= relative * std::max(std::abs(y), smallest_normal) + absolute;
}

void expect_same(DType dtype, const std::vector<std::byte>& found, const std::vector<std::byte>& expected,
                 Tolerance tolerance) {
  if (std::memcmp(found.data(), expected.data(), expected.size()) == 0) return;
  const size_t bytes = size_of(dtype), end = expected.size() - kGuardBytes;
  ASSERT_EQ(std::memcmp(&found[end], &expected[end], kGuardBytes), 0) << "a write past the end";
  double largest = 0;
  for (size_t at = 0; at < end && tolerance.of_largest > 0; at += bytes) {
    const double value = Scalar::load(dtype, &expected[at]).real();
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  for (size_t at = 0; at < end; at += bytes) {
    const Scalar x = Scalar::load(dtype, &found[at]), y = Scalar::load(dtype, &expected[at]);
    if (is_close(x, y, tolerance.relative, tolerance.of_largest * largest)) continue;
    FAIL() << "element " << at / bytes << " is " << x.real() << ", but should be " << y.real() << "; they differ by "
           << x.real() - y.real();
  }
}

}  // namespace

Layout stored_as(const Shape& shape, const Axes& order) {
  return Layout::dense(permuted(shape, order)).transposed(inverse(order));
}

// NOLINTNEXTLINE(bugprone-random-generator-seed): every run has the same numbers
StepCase::StepCase(Size rows, Size columns, std::vector<int64_t> symbols)
    : step{.name = "case", .rows = std::move(rows), .columns = std::move(columns)}, symbols_(std::move(symbols)) {
  allocate(DType::kI64, Layout::dense({std::ssize(symbols_)}));
}

TensorId StepCase::allocate(DType dtype, const Layout& layout) {
  int64_t elements = layout.offset.evaluate(symbols_) + 1;
  for (const plan::AxisLayout& axis : layout.axes) {
    for (const plan::Digit& digit : axis)
      elements += std::max<int64_t>(0, ((digit.extent - 1) * digit.stride).evaluate(symbols_));
  }
  if (element_count(layout.shape()).evaluate(symbols_) == 0) elements = 0;
  memory_.emplace_back(elements * size_of(dtype) + kGuardBytes, kUnwritten);
  return plan.add({.dtype = dtype, .elements = elements});
}

TensorId StepCase::tensor(DType dtype, const std::vector<Scalar>& values) {
  const TensorId id = allocate(dtype, Layout::dense({std::ssize(values)}));
  for (size_t index = 0; index < values.size(); ++index) values[index].store(&memory_[id][index * size_of(dtype)]);
  return id;
}

plan::Access StepCase::random(const Layout& layout, DType dtype) {
  const TensorId id = allocate(dtype, layout);
  const int64_t elements = plan.tensors[id].elements.constant();
  for (int64_t index = 0; index < elements; ++index) {
    const double uniform = static_cast<double>(generator_()) / 0x1p30 - 1;
    set(id, index, is_float(dtype) ? uniform : std::trunc(uniform * (dtype == DType::kBool ? 2 : 10)));
  }
  return {id, layout};
}

void StepCase::freeze(TensorId id) {
  plan::Tensor& frozen = plan.tensors[id];
  frozen.role = plan::Tensor::Role::kWeight;
  frozen.literal = Literal(frozen.dtype, {frozen.elements.constant()},
                           std::vector(memory_[id].begin(), memory_[id].end() - kGuardBytes));
}

void StepCase::set(TensorId tensor, int64_t index, double value) {
  const DType dtype = plan.tensors[tensor].dtype;
  Scalar::of_real(dtype, value).store(&memory_[tensor][index * size_of(dtype)]);
}

InstructionId StepCase::add(plan::Instruction instruction) {
  step.body.push_back(std::move(instruction));
  return step.body.size() - 1;
}

InstructionId StepCase::number(double value, DType dtype) {
  return add({plan::body::Immediate{Scalar::of_real(dtype, value)}, dtype});
}

InstructionId StepCase::load(const plan::Access& from) {
  return add({plan::body::Load{from}, plan.tensors[from.tensor].dtype});
}

InstructionId StepCase::apply(ScalarOp op, std::vector<InstructionId> operands) {
  const DType dtype = info(op).gives_bool ? DType::kBool : step.body[operands.back()].dtype;
  return add({plan::body::Apply{op, std::move(operands)}, dtype});
}

InstructionId StepCase::cast(InstructionId value, DType dtype) {
  return add({plan::body::Apply{ScalarOp::kCast, {value}}, dtype});
}

InstructionId StepCase::reduce(ScalarOp op, InstructionId value) {
  return add({plan::body::Reduce{op, value}, step.body[value].dtype});
}

InstructionId StepCase::anchor(plan::Anchor anchor) {
  step.anchor = std::move(anchor);
  return add({plan::body::Anchored{}, DType::kF32});
}

TensorId StepCase::store(InstructionId value, const Layout& layout, bool once_per_row) {
  const TensorId id = allocate(step.body[value].dtype, once_per_row ? Layout{layout.offset, {layout.axes[0]}} : layout);
  step.stores.push_back({value, {id, layout}, once_per_row});
  return id;
}

std::vector<Memory> StepCase::run(const Target& target, const std::vector<std::vector<int64_t>>& symbol_values) const {
  plan::Plan packed = plan;
  packed.segments = {{step}};
  const auto backend = create_backend(target);
  backend->pack_weights(packed);
  std::vector<Interval> capacity;
  for (const int64_t symbol : symbols_) capacity.push_back({1, symbol});
  const plan::Kernel kernel = backend->compile(packed, packed.segments[0][0], capacity, {});

  ThreadPool threads(target.cores);
  std::vector<Memory> results;
  for (const std::vector<int64_t>& symbols : symbol_values) {
    Memory& memory = results.emplace_back(memory_);
    std::ranges::copy(std::as_bytes(std::span(symbols)), memory[plan::Plan::kSymbols].begin());
    for (const plan::Tensor& weight : std::span(packed.tensors).subspan(memory.size())) {
      weight.pack(memory.emplace_back(weight.elements.constant() * size_of(weight.dtype)));
    }
    for (const plan::Launch& launch : kernel.launches) {
      std::vector<std::byte*> bindings;
      for (const TensorId id : launch.bindings) bindings.push_back(memory[id].data());
      std::get<HostKernel>(launch.program.code)(bindings, threads);
    }
  }
  return results;
}

void StepCase::check(Tolerance tolerance, std::vector<std::vector<int64_t>> symbol_values) const {
  if (symbol_values.empty()) symbol_values = {symbols_};
  std::vector<Memory> expected;
  for (const std::vector<int64_t>& symbols : symbol_values)
    run_reference(plan, step, symbols, expected.emplace_back(memory_));

  static const std::vector<InstructionSet> kSets = find_instruction_sets();
  for (const InstructionSet set : kSets) {
    for (const int threads : {1, 3}) {
      const std::vector<Memory> found =
          run({.cores = threads, .instruction_set = set, .dots = {.signed_bytes = true}}, symbol_values);
      for (size_t turn = 0; turn < found.size(); ++turn) {
        for (TensorId id = plan::Plan::kSymbols + 1; id < memory_.size(); ++id) {
          SCOPED_TRACE(::testing::Message() << "instruction set " << static_cast<int>(set) << ", " << threads
                                            << " threads, run " << turn << ", tensor " << id);
          ASSERT_NO_FATAL_FAILURE(expect_same(plan.tensors[id].dtype, found[turn][id], expected[turn][id], tolerance));
        }
      }
    }
  }
}

}  // namespace pumice::cpu::testing

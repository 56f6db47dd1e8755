// Writes a step by hand, and checks the back end against the reference on every instruction set of the machine.
#pragma once

#include <gtest/gtest.h>

#include <random>

#include "base/target.hpp"
#include "reference.hpp"

namespace pumice::cpu::testing {

using plan::InstructionId;
using plan::Layout;
using plan::TensorId;

/// `shape` as a view of memory in which its axes lie in `order`, the outermost first.
Layout stored_as(const Shape& shape, const Axes& order);

/// A float may be off by `relative` times its own size, plus `of_largest` times the largest in its tensor.
struct Tolerance {
  double relative = 0;
  double of_largest = 0;
};

class StepCase {
 public:
  /// The symbols' values are the largest that they will take.
  StepCase(Size rows, Size columns, std::vector<int64_t> symbols = {});

  TensorId tensor(DType dtype, const std::vector<Scalar>& values);
  /// A tensor that holds all of `layout`. Floats lie between -1 and 1, and integers between -9 and 9.
  plan::Access random(const Layout& layout, DType dtype = DType::kF32);
  /// Makes it a constant, which the back end may pack.
  void freeze(TensorId tensor);
  void set(TensorId tensor, int64_t index, double value);

  InstructionId add(plan::Instruction instruction);
  InstructionId number(double value, DType dtype = DType::kF32);
  InstructionId load(const plan::Access& from);
  InstructionId load(const Layout& layout, DType dtype = DType::kF32) { return load(random(layout, dtype)); }
  InstructionId apply(ScalarOp op, std::vector<InstructionId> operands);
  InstructionId cast(InstructionId value, DType dtype);
  InstructionId reduce(ScalarOp op, InstructionId value);
  InstructionId anchor(plan::Anchor anchor);
  TensorId store(InstructionId value, const Layout& layout, bool once_per_row = false);
  TensorId store(InstructionId value) { return store(value, dense()); }
  TensorId store_per_row(InstructionId value) { return store(value, per_row(), true); }

  Layout dense() const { return Layout::dense({step.rows, step.columns}); }
  Layout per_row() const { return Layout::strided({step.rows, step.columns}, {1, 0}); }
  Layout per_column() const { return Layout::strided({step.rows, step.columns}, {0, 1}); }

  /// Runs the same kernels with each list of symbols in turn. Bytes that the step does not write must stay as they are.
  void check(Tolerance tolerance, std::vector<std::vector<int64_t>> symbol_values = {}) const;

  plan::Plan plan;
  plan::Step step;

 private:
  TensorId allocate(DType dtype, const Layout& layout);
  std::vector<Memory> run(const Target& target, const std::vector<std::vector<int64_t>>& symbol_values) const;

  std::vector<int64_t> symbols_;
  Memory memory_;
  std::minstd_rand generator_;  // NOLINT(bugprone-random-generator-seed): the same data in every run
};

}  // namespace pumice::cpu::testing

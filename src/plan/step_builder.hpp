// Collects the instructions of one step while fusion decides what belongs in it.
#pragma once

#include <optional>
#include <string>

#include "plan/plan.hpp"

namespace pumice::plan {

class StepBuilder {
 public:
  StepBuilder(std::string name, Size rows, Size columns, std::optional<Anchor> anchor = std::nullopt)
      : step_{std::move(name), std::move(rows), std::move(columns), std::move(anchor), {}, {}} {}

  const Step& step() const { return step_; }

  /// Adds an instruction, or finds the one like it.
  InstructionId add(Instruction instruction);
  void store(InstructionId value, Access to, std::optional<Store::Index> index = {}) {
    step_.stores.push_back({.value = value, .to = std::move(to), .index = std::move(index)});
  }
  void set_standalone(Standalone standalone) { step_.standalone = std::move(standalone); }

  /// Drops what no store needs. A map, built as one long row, is cut into rows along which every layout is strided.
  Step finish() &&;

 private:
  Step step_;
};

}  // namespace pumice::plan

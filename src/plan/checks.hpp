// What all back ends share of the checked mode: poison for fresh tensors, and a bounds-violation flag for each step.
#pragma once

#include <cstdint>
#include <string_view>

#include "plan/plan.hpp"

namespace pumice::plan {

/// The bits of a bounds-violation flag. Bit 0 is left out, since a signal of 1 reports a bad index in the input.
enum class BoundsViolation : uint8_t { kSharedRead = 2, kRead = 4, kSharedWrite = 8, kWrite = 16 };

/// What a kernel did, by the gravest bit in its bounds-violation flag.
std::string_view describe_violation(uint8_t flag);

/// Gives each step a bounds-violation flag, and fills each temporary and output with poison before its first step
/// writes it. So a part that no step writes shows in the results, whatever the memory held before.
void add_checks(Plan& plan);

/// The signal that a step of the plan sets when it makes an out-of-bounds access. The plan must have checks.
TensorId violation_flag_of(const Plan& plan, const Step& step);

}  // namespace pumice::plan

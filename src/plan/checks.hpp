// The checked mode, as far as all back ends share it: poison for fresh tensors, and an alarm for each step.
#pragma once

#include <cstdint>
#include <string_view>

#include "plan/plan.hpp"

namespace pumice::plan {

/// The bits of an alarm. The lowest is left out, since a signal of 1 blames the call's data.
enum class Stray : uint8_t { kSharedRead = 2, kRead = 4, kSharedWrite = 8, kWrite = 16 };

/// What a kernel did, by the gravest bit in its alarm.
std::string_view describe_strays(uint8_t alarm);

/// Gives each step an alarm, and fills each temporary and output with poison before its first step writes it. So a
/// part that no step writes shows in the results, whatever the memory held before.
void add_checks(Plan& plan);

/// The signal that a step of the plan raises when it goes astray. The plan must have checks.
TensorId alarm_of(const Plan& plan, const Step& step);

}  // namespace pumice::plan

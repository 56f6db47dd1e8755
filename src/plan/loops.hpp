// The end of a loop's body, where the values that it has computed become the next ones.
#pragma once

#include "plan/plan.hpp"

namespace pumice::plan {

/// A value that a loop carries. The body reads `current`, and has been lowered to write `next`.
struct Carried {
  TensorId current = 0;
  TensorId next = 0;
};

/// Makes the body's last segment leave each next value in place of the current one. The step that computes a value
/// writes it there if nothing needs the old one afterwards, and else it is copied. The first value, the condition,
/// is written by the very last step.
void carry_over(const Plan& plan, Segment& last, const std::string& name, std::span<const Carried> values,
                bool may_update_in_place);

/// In place of `carry_over`, makes a body of one segment do two iterations, of which the second reads `next` and writes
/// `current` (double buffering). No step then waits to overwrite a value, and the second iteration's first steps run
/// beside the first's last. Gives a single iteration, for the end of an odd count.
Segment unroll_twice(Plan& plan, Segment& body, const std::string& name, std::span<const Carried> values);

/// Makes every step of a body of one segment do nothing once `condition` is false, and has its last step tell the host
/// through `signal`.
void predicate_body(Segment& body, TensorId condition, TensorId signal);

}  // namespace pumice::plan

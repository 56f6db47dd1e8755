// Loops: how often one runs, and the end of its body, where the values that it has computed become the next ones.
#pragma once

#include "graph/graph.hpp"
#include "plan/plan.hpp"

namespace pumice::plan {

/// How often an op::While runs, if its condition is that a counter, which rises by one, is below a size.
std::optional<Size> count_iterations(const Graph& graph, const Node& loop);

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

/// Makes every step of a body of one segment do nothing once `condition` is false, and has its last step tell the host
/// through `signal`.
void predicate_body(Segment& body, TensorId condition, TensorId signal);

}  // namespace pumice::plan

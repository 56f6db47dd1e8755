// What it takes to let a result share a tensor with the value that it follows, for donated inputs and in loops.
#pragma once

#include <map>

#include "plan/plan.hpp"

namespace pumice::plan {

/// All at once, so two tensors may swap.
void replace_tensors(Step& step, const std::map<TensorId, TensorId>& replacements);
inline void replace_tensor(Step& step, TensorId from, TensorId to) { replace_tensors(step, {{from, to}}); }

bool is_map(const Step& step);

/// The tensor that the step copies, if all it does is store each element at the offset that it was loaded from.
std::optional<TensorId> copied_tensor(const Step& step);

/// The loads that a value is computed from, the nearest first.
std::vector<const Access*> loads_behind(const Step& step, InstructionId value);

/// Whether the body touches the two tensors only to compute each element of `output` from that of `input` at the same
/// offset. One thread then loads an element before it stores it, and no other thread wants it.
bool replaces_elements(const Step& step, TensorId input, TensorId output);

/// The last resort: a step that copies a whole tensor.
Step copy_step(const Plan& plan, const std::string& name, TensorId from, TensorId to);

}  // namespace pumice::plan

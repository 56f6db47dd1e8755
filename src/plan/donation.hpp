// Donation: results that take the memory of the inputs that their caller gives up.
#pragma once

#include <span>

#include "plan/plan.hpp"

namespace pumice::plan {

/// Gives outputs the tensors of donated inputs of their type, which then have the role kState. `donated` has positions
/// among the plan's inputs.
///
/// An output prefers the input that it is computed from. Every step that reads the input is ordered before the first
/// that writes the output. A step that does both stays as it is if it is a map that replaces each element by itself,
/// and is otherwise split in two. An input that is still needed after the output is written keeps its own tensor.
void alias_donated_inputs(Plan& plan, std::span<const size_t> donated);

}  // namespace pumice::plan

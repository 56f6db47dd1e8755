// Precision: chooses the float type that each tensor is stored in.
#pragma once

#include "base/target.hpp"
#include "plan/plan.hpp"
#include "pumice/model.hpp"

namespace pumice::plan {

/// Arithmetic is f32 whatever is stored, so converting a model needs no casts: it only retypes the temporaries and
/// weights that are left after fusion. Narrowing takes those that matrix kernels read, and large lookup tables. The
/// rest (masks, statistics, positions, a residual stream that only norms read) keep their range and their digits.
void choose_storage(Plan& plan, Precision precision, const Target& target);

}  // namespace pumice::plan

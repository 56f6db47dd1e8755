// Scans and sorts.
#pragma once

#include "cpu/routine.hpp"

namespace pumice::cpu {

std::unique_ptr<Routine> make_ordering(const plan::Ordering& ordering, Specializer& specializer);

}  // namespace pumice::cpu

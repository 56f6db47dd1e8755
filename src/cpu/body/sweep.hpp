// Maps and row steps: a body, swept over its space block by block.
#pragma once

#include "cpu/routine.hpp"

namespace pumice::cpu {

std::unique_ptr<Routine> make_sweep(const plan::Step& step, Specializer& specializer);

}  // namespace pumice::cpu

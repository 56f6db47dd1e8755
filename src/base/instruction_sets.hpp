// Which vector instructions this processor runs.
#pragma once

#include <vector>

#include "base/target.hpp"

namespace pumice {

/// Those that the processor and the operating system both support, from the baseline to the best.
std::vector<InstructionSet> find_instruction_sets();

}  // namespace pumice

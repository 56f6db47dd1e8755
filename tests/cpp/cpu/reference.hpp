// What a step means, one element at a time and in double precision. It shares no code with the back end.
#pragma once

#include <span>
#include <vector>

#include "plan/plan.hpp"

namespace pumice::cpu::testing {

/// The bytes of each tensor.
using Memory = std::vector<std::vector<std::byte>>;

void run_reference(const plan::Plan& plan, const plan::Step& step, std::span<const int64_t> symbols, Memory& memory);

}  // namespace pumice::cpu::testing

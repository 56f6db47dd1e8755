// Which weights to draw into the cache ahead of their steps.
//
// A model whose weights outgrow the cache finds each of them cold, and a short kernel then mostly waits for memory. So
// each wave that reads weights also fetches those of the next such wave, which costs it little.
#pragma once

#include <vector>

#include "plan/schedule.hpp"

namespace pumice::plan {

/// By wave. All are empty where it would not pay.
std::vector<std::vector<TensorId>> choose_prefetches(const Plan& plan, const Segment& segment,
                                                     const std::vector<Wave>& waves, const Target& target);

}  // namespace pumice::plan

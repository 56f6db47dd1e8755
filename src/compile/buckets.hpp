// Which sizes share their kernels and recordings.
#pragma once

#include <vector>

#include "graph/graph.hpp"
#include "plan/backend.hpp"

namespace pumice::compile {

/// What is known beforehand about the sizes that a function is called with.
struct SizeOutlook {
  std::vector<Guard> guards;
  std::vector<int64_t> limits;  ///< By symbol: the size up to which all is prepared at load, or 0.
};

/// The bucket around the symbols' values, or just those values where the bucket's tensors would be too large.
/// Throws InputError if they are too large even so.
std::vector<Interval> choose_capacity(const plan::Plan& plan, const SizeOutlook& outlook,
                                      std::span<const int64_t> symbols, const Target& target);

/// Values of the symbols, one in each bucket within the limits, the largest first. Other symbols are 1.
std::vector<std::vector<int64_t>> sizes_to_prepare(const plan::Plan& plan, const SizeOutlook& outlook);

}  // namespace pumice::compile

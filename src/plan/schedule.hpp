// Ordering steps into waves, and then placing temporaries in arenas. In that order, so that steps which could run
// side by side share a barrier and no bytes.
#pragma once

#include <vector>

#include "base/target.hpp"
#include "plan/backend.hpp"

namespace pumice::plan {

/// Steps of one segment, by index, none of which touches what another writes. Barriers go between waves.
using Wave = std::vector<size_t>;

struct ArenaRange {
  uint32_t arena = 0;
  uint64_t offset = 0;
  uint64_t size = 0;
};

struct Schedule {
  std::vector<std::vector<Wave>> waves;  ///< By segment.
  std::vector<uint64_t> arenas;          ///< Their sizes. There are several where one buffer cannot be that large.
  std::vector<ArenaRange> temporaries;   ///< By tensor, and empty for one of another role.
  std::vector<std::vector<ArenaRange>> scratch;  ///< By segment and step.
};

/// `scratch_bytes` are what the kernels need, by segment and step.
Schedule schedule(const Plan& plan, const std::vector<std::vector<uint64_t>>& scratch_bytes, Capacity capacity,
                  const Target& target);

}  // namespace pumice::plan

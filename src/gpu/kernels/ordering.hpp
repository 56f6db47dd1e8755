// Scans and sorts.
#pragma once

#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

plan::Kernel generate_ordering(const Job& job, const plan::Ordering& ordering);

}  // namespace pumice::gpu

// A kernel that only draws a buffer into the device's last-level cache.
#pragma once

#include "plan/backend.hpp"

namespace pumice::gpu {

plan::Prefetcher make_prefetcher(const Target& target);

}  // namespace pumice::gpu

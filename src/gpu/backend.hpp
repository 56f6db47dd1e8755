// The GPU back end: generates a kernel for each step of a plan.
#pragma once

#include <memory>

#include "hal/hal.hpp"
#include "plan/backend.hpp"

namespace pumice::gpu {

/// The device must outlive it.
std::unique_ptr<plan::Backend> create_backend(hal::Device& device);

}  // namespace pumice::gpu

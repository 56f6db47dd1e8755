// The GPU back end: generates a kernel for each step of a plan.
#pragma once

#include <memory>

#include "plan/backend.hpp"

namespace pumice::gpu {

std::unique_ptr<plan::Backend> create_backend(const Target& target);

}  // namespace pumice::gpu

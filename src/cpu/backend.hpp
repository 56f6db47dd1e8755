// The CPU back end: it gives each step a host kernel.
#pragma once

#include <memory>

#include "base/target.hpp"
#include "plan/backend.hpp"

namespace pumice::cpu {

std::unique_ptr<plan::Backend> create_backend(const Target& target);

}  // namespace pumice::cpu

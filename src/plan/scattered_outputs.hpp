// Which results kernels should not write straight into the host's memory, where that lies across a bus.
#pragma once

#include <vector>

#include "plan/backend.hpp"

namespace pumice::plan {

/// The outputs that steps write in short runs or read back. Each such access is a transaction on the bus, so they are
/// quicker to make on the device and copy. Left out are those so small that the copy would cost more.
std::vector<TensorId> scattered_outputs(const Plan& plan, Capacity capacity);

}  // namespace pumice::plan

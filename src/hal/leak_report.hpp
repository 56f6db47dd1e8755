// The report of the buffers that are still alive when the process ends, and of what made them.
#pragma once

#include <memory>

#include "hal/hal.hpp"

namespace pumice::hal {

/// Whether PUMICE_LEAK_REPORT=1 asks for the report.
bool is_reporting_leaks();

/// `device` itself, or if the report is asked for, one that keeps track of its buffers.
std::shared_ptr<Device> with_leak_report(std::shared_ptr<Device> device);

}  // namespace pumice::hal

// Saving generated GPU code for inspection.
#pragma once

#include <string_view>

namespace pumice::hal {

/// Writes `code` into the folder that PUMICE_DUMP_SHADERS names, if it names one. Drivers call it before they build, so
/// that code that crashes one can be looked at.
void dump_shader_if_asked(std::string_view code, std::string_view extension);

}  // namespace pumice::hal

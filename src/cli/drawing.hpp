// The fused graph as a picture.
#pragma once

#include <string>

#include "diagnostics/dumps.hpp"

namespace pumice::cli {

/// For Graphviz to lay out.
std::string to_dot(const diagnostics::Diagram& diagram);
/// Laid out here, so that it needs nothing installed.
std::string to_svg(const diagnostics::Diagram& diagram);

}  // namespace pumice::cli

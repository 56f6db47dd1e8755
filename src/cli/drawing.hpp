// The fused graph as a picture.
#pragma once

#include <string>

#include "runtime/stages.hpp"

namespace pumice::cli {

/// For Graphviz to lay out.
std::string to_dot(const runtime::Diagram& diagram);
/// Laid out here, so that it needs nothing installed.
std::string to_svg(const runtime::Diagram& diagram);

}  // namespace pumice::cli

// The intermediate representation as text, for people and tests.
#pragma once

#include <string>

#include "graph/graph.hpp"

namespace pumice {

std::string to_string(const Primitive& primitive);
std::string to_string(const Graph& graph);
std::string to_string(const Function& function);

}  // namespace pumice

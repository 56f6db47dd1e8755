// A graph as a module file stores it: JSON, with its constants in sections of their own.
#pragma once

#include <span>

#include "formats/module/entries.hpp"
#include "graph/source.hpp"

namespace pumice::module_file {

/// Bounds the stack that reading takes.
inline constexpr int kMaxRegionDepth = 256;

/// In the order of Guard::Kind.
inline constexpr std::array<std::string_view, 3> kGuardNames = {"equal", "at_most", "broadcasts"};

/// The function's guards and body. Throws UnsupportedError if its regions nest too deep.
Json write_graph(const Function& function, ContainerWriter& container);

/// Builds a stored graph on these inputs, with each of its symbols replaced by one of `symbols`. Throws ModelError
/// if it is not valid, or if the sizes break one of its guards.
std::vector<Value> read_graph(std::string_view document, const Container& file, Builder& builder,
                              std::span<const Value> inputs, std::vector<Size> symbols);

}  // namespace pumice::module_file

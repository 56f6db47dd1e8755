// A graph as a module file stores it: JSON, with its constants in sections of their own.
#pragma once

#include <span>

#include "formats/module/entries.hpp"
#include "graph/source.hpp"

namespace pumice::module_file {

/// The function's guards and body. Throws UnsupportedError for one that is past the limits below.
Json write_graph(const Function& function, ContainerWriter& container);

/// Builds a stored graph on these inputs, with each of its symbols replaced by one of `symbols`. Throws ModelError
/// if it is not valid, or if the sizes break one of its guards.
std::vector<Value> read_graph(std::string_view document, const SharedBytes& data, Builder& builder,
                              std::span<const Value> inputs, std::span<const Size> symbols);

// These bound the stack and the time that reading takes.

inline constexpr int kMaxRegionDepth = 256;
/// Throws UnsupportedError for a size of over 4096 factors in all.
void require_small(const Size& size);

}  // namespace pumice::module_file

// The rules that say which graphs are legal.
#pragma once

#include <span>
#include <vector>

#include "graph/graph.hpp"

namespace pumice {

/// The result types of a primitive. Throws ModelError if the operands, attributes or regions do not suit it.
std::vector<TensorType> infer_types(const Primitive& primitive, std::span<const TensorType* const> operands,
                                    std::span<const Graph> regions);

/// Checks structure and types. What fails here got past the builder, so it is reported as an internal error.
void verify(const Graph& graph);
void verify(const Function& function);

}  // namespace pumice

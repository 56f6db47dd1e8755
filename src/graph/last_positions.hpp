// Cutting outputs down to their last position, as for a decoder's logits.
#pragma once

#include <memory>
#include <set>

#include "graph/source.hpp"

namespace pumice {

/// The source with `x[:, -1]` in place of each of these outputs. Passes then drop the work for the other positions.
/// Throws InputError for one that is declared with fewer than two axes.
std::shared_ptr<const Source> with_last_positions(std::shared_ptr<const Source> source, std::set<size_t> outputs);

}  // namespace pumice

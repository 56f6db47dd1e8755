// Turning inputs into weights.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "graph/source.hpp"

namespace pumice {

/// The source without those of its inputs that `values` names, whose uses see constants instead. The values must fit.
std::shared_ptr<const Source> with_fixed_inputs(std::shared_ptr<const Source> source,
                                                const std::map<std::string, Literal>& values);

/// The reverse: the source that this one was made from, or else itself. The values are added to `values`.
const Source& without_fixed_inputs(const Source& source, std::map<std::string, Literal>& values);

}  // namespace pumice

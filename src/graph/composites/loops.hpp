// Loops inside a graph. A body is built in a region, where it sees only the values that it is handed.
#pragma once

#include <functional>
#include <vector>

#include "graph/operators.hpp"

namespace pumice {

using Values = std::vector<Value>;

/// The results of a copy of the graph in `builder`.
Values inlined(Builder& builder, const Graph& graph, const Values& arguments);

/// Replaces `carried` by what the body gives, for as long as the first of them, a bool scalar, is true. Throws
/// NeedsHost if the body changes a shape.
Values repeat_while(const Values& carried, const Values& fixed,
                    const std::function<Values(const Values& carried, const Values& fixed)>& body);

/// Runs the body for each step, an i32 scalar, below `steps`. What it gives beyond the carried values is collected:
/// the result has it after them, with the steps as a first axis.
Values repeat(Builder& builder, const Size& steps, const Values& carried, const Values& fixed,
              const std::function<Values(Value step, const Values& carried, const Values& fixed)>& body);

}  // namespace pumice

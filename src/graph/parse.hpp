// Reads the intermediate representation back from the text that print.hpp makes, so that tests can be written in it.
//
//     function "main"("x") -> ("y")
//       symbols 1
//       assume s0 <= 512
//       %0 = parameter() : f32[s0,16]  # "x"
//       %1 = constant{...}() : f32[16,16]
//       %2 = matmul(%0, %1) : f32[s0,16]
//       %3 = reduce{function=max, axes=[1]}(%2) : f32[s0,1]
//       return %3
//
// A node's attributes have the names of attributes.hpp. One is left out if it has its default value, or if the result's
// type shows it. Regions follow their node, each in braces, and `%4.1` is a node's second result. Text that is written
// by hand may give a node any label, such as `%mask`, and may have comments from `//` to the end of a line.
//
// The elements of a large constant are printed as `...`, which reads as 1, 2, 3, 4, 5, 6, 7, 1, 2 and so on, or for
// bools as true, false, true and so on.
#pragma once

#include <string_view>

#include "graph/graph.hpp"

namespace pumice {

// Each takes the nodes just as they are written, and folds nothing. They throw ModelError, with the number of the line,
// for bad syntax and for a node that breaks the type rules.

Function parse_function(std::string_view text);
Graph parse_graph(std::string_view text);

/// Whether the text leaves out a node's attribute of this name, as its position or its type shows it.
inline bool is_shown_by_type(std::string_view key) {
  return key == "index" || key == "type" || key == "dtype" || key == "shape" || key == "count";
}

}  // namespace pumice

// Cuts a function into subgraphs where data decides a size.
//
// Memory and kernels are chosen for a range of sizes before a plan runs, so such a size cannot arise inside one. Each
// subgraph therefore ends with the values that the host must read before the next can start:
//
//     subgraph 0               host              subgraph 1
//     mask  = x > 0
//     where = positions(mask)  --- (device) -->  y = where[0 : n1]
//     count = sum(mask)        --> n1 = count
#pragma once

#include <vector>

#include "graph/graph.hpp"

namespace pumice::passes {

/// The tensors of a run are numbered: first the whole function's parameters, and then the results of each subgraph
/// other than its sizes.
struct Subgraph {
  /// It has all of the whole function's symbols, and the guards that can first be checked when it starts.
  Function function;
  std::vector<size_t> inputs;  ///< The tensor for each parameter.
  std::vector<bool> uses_symbol;
  /// Unless this is the last subgraph, its last result is an i64 vector. This has the symbol that each element is for,
  /// or kUnused. The last subgraph's results are those of the whole function.
  std::vector<int> reads;

  static constexpr int kUnused = -1;
};

/// A function that reads nothing gives one subgraph. A subgraph takes only the parameters that it uses, except that a
/// sole one takes them all if it `keeps_parameters`.
std::vector<Subgraph> cut_at_reads(Function function, const Evaluator& evaluator, bool keeps_parameters = false);

}  // namespace pumice::passes

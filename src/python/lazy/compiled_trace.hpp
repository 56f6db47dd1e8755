// A model that runs the traces of one structure.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "pumice/model.hpp"
#include "python/lazy/trace.hpp"

namespace pumice::execute {
class Completion;
}

namespace pumice::python::lazy {

/// The model takes a trace's leaves, then vectors of its numbers, and then its sizes, if it has any.
struct CompiledTrace {
  /// Whether the trace's numbers are equal where the model shares them, and are those that it has compiled in.
  bool suits(const Trace& trace) const;
  /// Starts the model, and gives each root its array. If this `waits`, a failure leaves the roots as they were. Leaves
  /// are donated only if it `may_donate`. Gives the end of the call, which is null if that has been reached.
  std::shared_ptr<execute::Completion> run(const Trace& trace, bool waits, bool may_donate,
                                           Profile* profile = nullptr) const;

  Model model;
  std::vector<size_t> leaders;                       ///< For each number, the first that shares its value.
  std::vector<std::pair<size_t, Number>> constants;  ///< By place among the numbers.
  std::vector<std::vector<size_t>> vectors;          ///< The places of the numbers in each.
};

}  // namespace pumice::python::lazy

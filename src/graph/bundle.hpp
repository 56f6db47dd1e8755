// A whole model as a front end gives it: functions, and the variables that they share.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "graph/source.hpp"

namespace pumice {

struct Bundle {
  struct Function {
    std::string name;
    /// An input that has a variable's name reads that variable. An output of the same name is then its next value.
    std::shared_ptr<const Source> source;
    /// How Python nests the arguments and results, or empty. The library only keeps it.
    std::string nesting = {};
  };

  std::vector<Function> functions;  ///< A call of the model itself goes to the first.
  std::vector<Variable> variables = {};

  static Bundle of(std::shared_ptr<const Source> source) { return {.functions = {{"main", std::move(source)}}}; }
};

}  // namespace pumice

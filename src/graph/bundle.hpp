// A whole model as a front end gives it: functions, and the variables that they share.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/source.hpp"
#include "graph/source_files.hpp"

namespace pumice {

/// A tensor that keeps its value from call to call, and that a model's functions share.
struct Variable {
  std::string name;
  Literal initial_value;
};

/// What tuning has found on one kind of device. The tuner gives the words their meaning.
struct TuningHints {
  std::string device;
  std::vector<std::array<uint64_t, 5>> winners;
};

struct Bundle {
  struct Function {
    std::string name;
    /// An input that has a variable's name reads that variable. An output of the same name is then its next value.
    std::shared_ptr<const Source> source;
    /// How Python nests the arguments and results, or empty. The library only keeps it.
    std::string nesting = {};
  };

  /// What a model that was saved brings along.
  struct Saved {
    // The options of `load` that change what the model is.
    std::map<std::string, int64_t> dims;
    std::optional<std::vector<std::string>> outputs;
    std::map<std::string, std::string> state;
    Precision precision = Precision::kModel;  ///< For a load that asks for none. A language model's file decides it.

    std::vector<Variable> snapshot;  ///< States that start at another value than a reset gives them.
    std::vector<TuningHints> tuning;
  };

  std::vector<Function> functions;  ///< A call of the model itself goes to the first.
  std::vector<Variable> variables = {};
  Saved saved = {};
  SourceFiles files = {};

  static Bundle of(std::shared_ptr<const Source> source) { return {.functions = {{"main", std::move(source)}}}; }
};

}  // namespace pumice

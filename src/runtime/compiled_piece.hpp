// A piece of a script, and the compilations of it that runs have needed.
//
// Nothing is declared about a piece's inputs, so it learns from them. It is first compiled for exactly what it is
// given. A size, or a value that serves as one, becomes a symbol once it has changed; equal ones share their symbol.
#pragma once

#include <list>
#include <unordered_map>

#include "graph/script.hpp"
#include "runtime/executable.hpp"

namespace pumice::runtime {

/// The elements of a tensor, once the device has them.
Literal elements_of(const Held& tensor);
const std::vector<int64_t>& sizes_of(const Held& tensor);

/// What the pieces of a script share.
struct PieceSetting {
  Compiler& compiler;
  Precision precision = Precision::kModel;
  /// The call that is under way, whose serial goes on to count the runs of pieces.
  Call call = {};

  /// The literal, with elements that a run may read. Those that lie in a model's file are copied the first time.
  const Literal& readable(const Literal& literal) const;
  HostView view_of(const Literal& literal) const;

  struct Hash {
    size_t operator()(const Literal& literal) const { return literal.hash(); }
  };
  mutable std::unordered_map<Literal, Literal, Hash> copies = {};
};

/// For one thread at a time. The setting must outlive it.
class CompiledPiece final : public Piece {
 public:
  CompiledPiece(PieceSetting& setting, Recipe recipe) : setting_(setting), recipe_(std::move(recipe)) {}

  std::vector<Held> run(std::span<const Held> inputs) override;

  /// Adds this piece's compilations and recordings.
  void count(ModelStats& stats) const;
  /// The graph and the executable that ran last, or else nothing and null.
  std::pair<std::string, const Executable*> latest() const;

 private:
  /// What has been seen of one input.
  struct History {
    std::vector<int64_t> shape;
    std::vector<bool> open_axes;
    std::optional<Literal> value;  ///< The first one that was known.
    std::vector<bool> open_elements;
    bool is_constant = true;  ///< It has always been that literal.
    bool is_read = false;     ///< The recipe needs its value.
  };
  /// What a compilation takes an input to be: a constant, sizes, or else a parameter.
  struct Form {
    TensorType type;
    std::optional<Literal> value;
    std::optional<Shape> sizes;
    bool operator==(const Form&) const = default;
  };
  struct Signature {
    std::vector<Form> forms;
    std::vector<int64_t> symbols;
  };
  struct Compilation {
    std::vector<Form> forms;
    std::string text = {};
    std::vector<Guard> guards = {};
    std::vector<std::optional<Literal>> results = {};  ///< Those that are constant.
    std::unique_ptr<Executable> executable = {};       ///< For the others, if there are any.
    bool needs_exact_sizes = false;
  };

  static void observe(History& history, const Held& input);
  Signature signature_of(std::span<const Held> inputs, bool exact) const;
  /// Null if the recipe needs the values of more inputs, which are then read.
  const Compilation* compile(const Signature& signature);
  /// The same, but it neither guards the source's files nor keeps the result.
  std::optional<Compilation> build(const Signature& signature);
  std::vector<Held> launch(const Compilation& compiled, std::span<const Held> inputs, std::span<const int64_t> symbols);

  PieceSetting& setting_;
  Recipe recipe_;
  std::vector<History> histories_;
  std::list<Compilation> compilations_;  // the most recently used first
  uint64_t compilations_made_ = 0;
};

}  // namespace pumice::runtime

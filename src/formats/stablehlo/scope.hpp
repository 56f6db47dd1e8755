// Lowering regions: which graph values each MLIR value stands for.
#pragma once

#include <unordered_map>

#include "formats/stablehlo/syntax.hpp"
#include "graph/composites/folding.hpp"
#include "graph/composites/loops.hpp"

namespace pumice::stablehlo {

// A graph has only real tensors. So a value is lowered to its parts: two for a complex tensor, and for a tuple those of
// its items. Lists of values are passed as all their parts in a row.

/// What all the scopes of one import share.
struct Progress {
  const ModuleDef& module;
  std::string node_name = {};
  int64_t operations = 0;
  int depth = 0;
  int trials = 0;          ///< How many loops around the current operation are being unrolled.
  uint32_t streams = 0;    ///< How many streams of random numbers have been drawn from.
  bool is_placed = false;  ///< The error that is being thrown already has a line and a column.
  /// Each `?` of an input is a symbol of its own, and the model asserts how they are related. For each symbol that it
  /// has equated to another size, this holds the symbol less that size.
  std::map<int, Size> symbol_offsets = {};
};

/// The symbol's index, if the term is just a symbol.
std::optional<int> bare_symbol(const Size::Term& term);
/// Whether the shapes can be equal. Where only a call can tell, they are assumed to be, under guards.
bool assume_same_shape(Builder& builder, const Shape& a, const Shape& b);
inline bool assume_shape(Value x, const Shape& shape) { return assume_same_shape(x.builder(), x.shape(), shape); }
/// `x` with exactly this shape, if it can be assumed to have it, and otherwise `x` as it is.
inline Value conformed(Value x, const Shape& shape) { return assume_shape(x, shape) ? reshape(x, shape) : x; }

class Scope {
 public:
  /// Lowers a function, and gives its results.
  static Values call(Progress& progress, Builder& builder, const FunctionDef& function, const Values& arguments,
                     bool is_mapped = false);

  /// Lowers a region of one of this scope's operations. If `is_mapped`, the region is written for scalars, but is
  /// applied to each element of arguments that broadcast together.
  Values run(const Region& region, const Values& arguments, bool is_mapped = false) const;

  Progress& progress() const { return progress_; }
  Builder& builder() const { return builder_; }
  bool is_mapped() const { return is_mapped_; }
  const Type& type_of(ValueNumber number) const { return function_.types[number]; }
  const Values& parts_of(ValueNumber number) const;
  Values parts_of(std::span<const ValueNumber> numbers) const;

 private:
  friend class Enclosure;

  Scope(Progress& progress, Builder& builder, const FunctionDef& function, const Scope* outer, bool is_mapped)
      : progress_(progress), builder_(builder), function_(function), outer_(outer), is_mapped_(is_mapped) {}

  /// Gives the numbered values their parts. Throws ModelError unless those can have the declared types.
  void define(std::span<const ValueNumber> numbers, Values parts, std::string_view role);
  void lower(const Operation& operation);

  Progress& progress_;
  Builder& builder_;
  const FunctionDef& function_;
  const Scope* outer_;
  bool is_mapped_;
  std::unordered_map<ValueNumber, Values> values_;
};

/// A graph region in which MLIR regions can be lowered. Those see the values around them, and a graph region does not,
/// so it takes what they capture as further parameters. Constants and sizes are copied in instead, so that they still
/// fold.
class Enclosure {
 public:
  /// The first parameters have the types of `own`. `fixed` are values to capture besides the regions' own.
  Enclosure(const Scope& outer, std::span<const Region> regions, const Values& own, const Values& fixed = {});

  const Scope& scope() const { return scope_; }
  const Values& own() const { return own_; }
  const Values& fixed() const { return fixed_; }
  /// The outer values for all the parameters.
  const Values& operands() const { return operands_; }
  Graph finish(const Values& results) && { return std::move(builder_).finish(results); }

 private:
  Builder builder_;
  Scope scope_;
  Values own_;
  Values fixed_;
  Values operands_;
};

}  // namespace pumice::stablehlo

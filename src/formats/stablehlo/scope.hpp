// Lowering regions: which graph values each MLIR value stands for.
#pragma once

#include <unordered_map>

#include "formats/stablehlo/syntax.hpp"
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
  uint32_t streams = 0;    ///< Of random numbers.
  bool is_placed = false;  ///< The error that is on its way already says where it happened.
};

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
  const Type& type_of(Slot slot) const { return function_.types[slot]; }
  const Values& parts_of(Slot slot) const;
  Values parts_of(std::span<const Slot> slots) const;

 private:
  friend class Enclosure;

  Scope(Progress& progress, Builder& builder, const FunctionDef& function, const Scope* outer, bool is_mapped)
      : progress_(progress), builder_(builder), function_(function), outer_(outer), is_mapped_(is_mapped) {}

  /// Throws ModelError unless the parts have the slots' types.
  void define(std::span<const Slot> slots, const Values& parts, std::string_view role);
  void lower(const Operation& operation);

  Progress& progress_;
  Builder& builder_;
  const FunctionDef& function_;
  const Scope* outer_;
  bool is_mapped_;
  std::unordered_map<Slot, Values> values_;
};

/// A graph region in which MLIR regions can be lowered. Those see the values around them, and a graph region does not,
/// so it takes what they capture as further parameters. Constants are copied in instead, so that they still fold.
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

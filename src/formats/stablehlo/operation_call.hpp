// One operation as its lowering sees it: operands, attributes and regions, each checked as it is asked for.
#pragma once

#include "formats/stablehlo/scope.hpp"
#include "graph/composites/complex.hpp"

namespace pumice::stablehlo {

/// Whatever is missing, or of the wrong kind, count or range, throws ModelError.
class OperationCall {
 public:
  OperationCall(const Scope& scope, const Operation& operation);
  /// The same, but each complex operand appears as its real (0) or imaginary (1) part.
  OperationCall on_part(size_t part) const;

  const Scope& scope() const { return *scope_; }
  const Operation& operation() const { return *operation_; }
  Builder& builder() const { return scope_->builder(); }

  /// Without the operands that only give a custom call the shapes of its results.
  size_t operand_count() const { return operand_count_; }
  const Type& operand_type(size_t index) const;
  Value operator[](size_t index) const;
  /// The operands from `first` up to `end`, or to the last.
  Values operands(size_t first = 0, size_t end = SIZE_MAX) const;
  /// The parts of the operands, whatever their types.
  Values parts(size_t first = 0, size_t end = SIZE_MAX) const;
  /// A real operand has zero as its imaginary part.
  Complex complex(size_t index) const;
  /// The elements of an operand that gives offsets or amounts, which may be symbolic and negative.
  Shape known_sizes(size_t index) const;
  /// The same, where none may be negative.
  Shape known_shape(size_t index) const;
  /// The same, where each must be a constant. If one is not, the model is compiled for each set of sizes.
  Integers known_integers(size_t index) const;

  const Type& result_type(size_t index = 0) const;
  /// As an operand of a custom call gives it, or else as declared, which must then be with fixed sizes.
  Shape result_shape(size_t index = 0) const;

  const Attribute* find(std::string_view name) const { return operation_->attributes.find(name); }
  const Attribute& attribute(std::string_view name) const;
  int64_t integer(std::string_view name, std::optional<int64_t> otherwise = {}) const;
  /// An integer that a custom call has in a dictionary of its own, or else an attribute.
  int64_t setting(std::string_view name) const;
  double real(std::string_view name) const;
  std::string_view word(std::string_view name, std::optional<std::string_view> otherwise = {}) const;
  /// Nested lists are flattened. Empty if the attribute is absent.
  Integers integers(std::string_view name) const;
  Integers integers(std::string_view name, size_t count, std::optional<int64_t> otherwise = {}) const;
  int axis(std::string_view name, int rank) const;
  /// No two are the same.
  Axes axes(std::string_view name, int rank) const;

  const Region& region(size_t index = 0) const;
  const FunctionDef& function(std::string_view name) const;
  /// Applies a region that is written for scalars to each element of the arguments, which broadcast together.
  Values map(size_t region, const Values& arguments) const;

 private:
  const Scope* scope_;
  const Operation* operation_;
  size_t operand_count_;
  std::optional<size_t> part_;
};

// Lowerings share these.

/// The axes below `rank` that are not among `axes`.
Axes other_axes(int rank, const Axes& axes);
Axes chained(Axes first, const Axes& second);
/// As `transpose`, but where only axes of size 1 move it is a reshape, which patterns see through.
Value arrange(Value x, const Axes& permutation);
/// The only part, which must be a scalar of this type.
Value sole_scalar(const Values& parts, DType dtype);

}  // namespace pumice::stablehlo

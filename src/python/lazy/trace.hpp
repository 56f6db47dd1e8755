// The calls that some values wait for, split into a structure and what may change under it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "python/lazy/values.hpp"

namespace pumice::python::lazy {

/// Results are numbered from 0 in the order of the calls, and leaves from -1 downwards.
struct Structure {
  std::vector<nb::object> forms;  ///< Of each call.
  /// Lists, each after its length: every call's inputs, then the roots, and then every leaf's shape, with 2 for all
  /// that is larger.
  Key lists;
  std::vector<const ElementType*> leaf_types;
  size_t hash = 0;

  bool operator==(const Structure& other) const;
  /// (leaves, calls, roots), as Python's Structure has them.
  nb::tuple unpack() const;
};

/// No other thread may run or spoil values while it lives.
struct Trace {
  /// Values that have been computed are left out.
  explicit Trace(std::vector<ValuePtr> wanted);

  /// The places of the leaves that were overwritten, and that nothing will hold once the roots have been computed.
  std::vector<size_t> find_spent_leaves() const;

  std::shared_ptr<Structure> structure;
  std::vector<ValuePtr> roots;
  std::vector<ValuePtr> leaves;
  std::vector<int64_t> sizes;
  std::vector<Number> numbers;
};

/// Passes each failure on to those of the values that depend on it, which then are never computed.
void spoil(std::span<const ValuePtr> values);

/// Whether at most `max_calls` calls lie behind the value, and all that they read and make are integers or bools, of at
/// most `max_bytes` each.
bool is_small_integer_work(const ValuePtr& value, size_t max_calls, int64_t max_bytes);

}  // namespace pumice::python::lazy

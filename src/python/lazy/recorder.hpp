// The kernel that PyTorch calls for an operator: it finds the call's signature, and records the call.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "python/lazy/tape.hpp"

namespace pumice::python::lazy {

/// Its slow paths are methods of the Python class that derives from it, whose instance is `self` here.
class Recorder {
 public:
  struct Parameter {
    nb::object name;
    nb::object default_value;
    bool takes_number = false;  ///< A number there may travel with each call, so that another compiles nothing.
  };
  struct Traits {
    bool gives_list = false;
    bool is_random = false;
    bool checks_indices = false;
    bool prefers_constants = false;
    bool is_anchor = false;
  };
  struct Recorded {
    SignaturePtr signature;
    std::vector<ValuePtr> results;
  };

  Recorder(Tape& tape, std::vector<Parameter> parameters, Traits traits, nb::object get_default_dtype);

  /// Gives nothing if this use of the operator cannot be lowered. `kwargs` may be null.
  std::optional<Recorded> record(nb::handle self, nb::handle args, nb::handle kwargs);
  /// Gives the result's tensors.
  nb::object call(nb::handle self, nb::handle args, nb::handle kwargs);
  /// One call for each place in the lists among `columns`, whose other items are the same in all. Gives the results, or
  /// writes them to the first column. A call that is not that simple goes to `otherwise`.
  nb::list for_each(nb::handle self, const nb::tuple& columns, bool writes, nb::handle otherwise);

 private:
  struct Description;

  std::optional<Recorded> record_bound(nb::handle self, std::span<const nb::handle> arguments);
  void describe(nb::handle argument, bool is_in_list, Description& description);
  bool passes(size_t place, nb::handle argument, std::vector<Number>& numbers) const;
  SignaturePtr infer(nb::handle self, std::span<const nb::handle> arguments, bool prefers_constants) const;

  Tape& tape_;
  std::vector<Parameter> parameters_;
  Traits traits_;
  nb::object get_default_dtype_;
  std::unordered_map<Key, SignaturePtr, KeyHash> signatures_;  // null where the operator cannot be lowered
  nb::dict objects_;                                           // a number for each argument of any other type
  int64_t objects_seen_ = 0;
};

}  // namespace pumice::python::lazy

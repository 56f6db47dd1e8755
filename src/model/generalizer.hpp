// Decides how general the compilation for a call should be: which of its numbers become symbols.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "graph/source.hpp"

namespace pumice::model {

/// What the host knows of one input of a call.
struct CallInput {
  DType dtype = DType::kF32;
  const std::vector<int64_t>* shape = nullptr;
  /// Set if the importer needs it, or if a script has it on the host anyway.
  std::optional<Literal> value = {};
};

/// With a symbol for each open size: one for each name if `trust_names`, and else one for each axis.
std::vector<Argument> declared_arguments(std::span<const TensorInfo> inputs, const SizePolicy& policy,
                                         bool trust_names);

/// Learns from the calls that were compiled, and from what the importer has asked for. For one thread at a time.
class Generalizer {
 public:
  /// `declared` may be empty if the policy starts exact. It must outlive the generalizer.
  Generalizer(std::span<const TensorInfo> declared, SizePolicy policy);

  const SizePolicy& policy() const { return policy_; }
  /// The inputs whose values a call must bring.
  const std::vector<int>& values_needed() const { return needs_.values_of; }
  const NeedsSpecialization& needs() const { return needs_; }

  /// As general as all that it has learnt allows, or with `exact`, for just this call's sizes.
  std::vector<Argument> arguments_for(std::span<const CallInput> inputs, bool exact) const;

  void remember(std::span<const CallInput> inputs);
  /// Takes note of what an import with these arguments asked for. False if no arguments could tell it more.
  [[nodiscard]] bool learn(const NeedsSpecialization& needs, std::span<const Argument> arguments);
  void forget_needs();

 private:
  struct PastInput {
    std::vector<int64_t> shape;
    std::optional<Literal> value;
  };
  using PastCall = std::vector<PastInput>;

  bool is_size_input(size_t index) const;
  bool is_constant(size_t index, const CallInput& input) const;
  void generalize_by_history(std::span<const size_t> indices, std::vector<Argument>& arguments) const;

  std::span<const TensorInfo> declared_;
  SizePolicy policy_;
  NeedsSpecialization needs_;
  bool needs_exact_values_ = false;
  std::deque<PastCall> history_;
};

}  // namespace pumice::model

// A function that a framework lowers to StableHLO once for each set of sizes.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "graph/source.hpp"

namespace pumice::model {

/// Safe to use from several threads. The bindings use it, but it is not public.
class Variants final : public Source {
 public:
  PUMICE_API static std::shared_ptr<Variants> create(std::vector<TensorInfo> inputs, std::vector<TensorInfo> outputs);

  /// Adds a module whose `main` takes all the inputs, and gives the outputs at the positions `results`. Each other
  /// output is then the input of its name, unchanged. Calls with the module's sizes can follow.
  PUMICE_API void add(std::span<const std::byte> text, std::vector<size_t> results);

  const std::vector<TensorInfo>& inputs() const override { return inputs_; }
  const std::vector<TensorInfo>& outputs() const override { return outputs_; }
  std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const override;

 private:
  struct Variant {
    std::shared_ptr<const Source> source;
    std::vector<size_t> results;
  };

  Variant find(std::span<const Value> arguments) const;

  std::vector<TensorInfo> inputs_;
  std::vector<TensorInfo> outputs_;
  mutable std::mutex mutex_;
  std::vector<Variant> variants_;
};

}  // namespace pumice::model

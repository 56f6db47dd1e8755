// Small graphs that between them reach every family of kernel and every element type, for checking a device.
#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "base/target.hpp"
#include "graph/builder.hpp"

namespace pumice::diagnostics {

/// Gives a case its operands. Their elements are the same each time that the case is built.
class Operands {
 public:
  using Extents = std::vector<int64_t>;

  /// `parameters` stand for the inputs, in the order that they are asked for. With none, inputs are constants.
  explicit Operands(Builder& builder, std::vector<Value> parameters = {})
      : builder(builder), parameters_(std::move(parameters)) {}

  Builder& builder;

  Value input(Literal elements);
  Value input(DType dtype, Extents shape) { return input(random(dtype, std::move(shape))); }
  Value weight(DType dtype, Extents shape) { return builder.constant(random(dtype, std::move(shape))); }

  /// Floats between -1 and 1, or integers from the whole of their range.
  Literal random(DType dtype, Extents shape);
  /// Elements that `map` makes from their position and a number between -1 and 1.
  Literal random(DType dtype, Extents shape, const std::function<double(int64_t index, double number)>& map);

  const std::vector<Literal>& inputs() const { return inputs_; }

 private:
  std::vector<Value> parameters_;
  std::vector<Literal> inputs_;
  std::mt19937_64 bits_{1};  // NOLINT(bugprone-random-generator-seed): a report must be repeatable
};

struct DeviceCase {
  std::string family;
  std::string name;
  std::function<std::vector<Value>(Operands&)> build;
  /// Takes something from the device, so that the case gets other kernels. False if the device lacks it anyway.
  bool (*narrow)(Target&) = nullptr;
  bool has_open_rows = false;  ///< The first axis of its first input is a symbol.
};

/// Those of a family stand together.
std::vector<DeviceCase> list_device_cases();

}  // namespace pumice::diagnostics

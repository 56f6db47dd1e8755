// What the operators on quantised tensors share.
#pragma once

#include "formats/onnx/call.hpp"

namespace pumice::onnx {

/// steps + zero_point in an integer or a small type. Integers always saturate.
Value quantize(Value steps, std::optional<Value> zero_point, DType dtype, bool saturates = true);

struct DynamicallyQuantized {
  Value bytes;
  Value scale;
  Value zero_point;
};

/// To u8, with a range that just holds all elements, and 0.
DynamicallyQuantized quantize_dynamically(Value x);

/// A scale or zero point that is one number, or one for each slice of `x` along `axis`.
Value per_slice(Value parameter, Value x, int64_t axis);

}  // namespace pumice::onnx

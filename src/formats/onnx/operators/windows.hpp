// The attributes that convolutions and pools share.
#pragma once

#include "formats/onnx/call.hpp"

namespace pumice::onnx {

/// The window of a convolution of `x` by `filter`, from the call's strides, dilations and padding.
Window convolution_window(const Call& call, Value x, Value filter);

}  // namespace pumice::onnx

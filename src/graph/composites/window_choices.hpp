// Which element each window of a pool chooses, and sending a gradient back to that element.
//
// Both are spelled out term by term, which makes one kernel of each and suits small windows. The window moves along
// `axes`, which ascend. A choice is an i32 offset in the row-major order of those axes.
#pragma once

#include <functional>

#include "graph/operators.hpp"

namespace pumice {

/// Goes through the elements of each window in order, and keeps the first until another one `replaces` it. A window
/// that holds only padding gives -1.
Value choose_in_windows(Value x, const Axes& axes, const Window& window,
                        const std::function<Value(Value kept, Value candidate)>& replaces);

/// A tensor of `shape`. Each element starts as the scalar `initial`, and takes in the `source` of each window that
/// chose it.
Value scatter_to_choices(Value source, Value choices, const Shape& shape, const Axes& axes, const Window& window,
                         Value initial, const std::function<Value(Value total, Value term)>& combine);

}  // namespace pumice

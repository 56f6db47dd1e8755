// Finds where PyTorch's exporters have spelled out the phase of a spectrum.
//
// ONNX has no atan2, so they write Atan(y / x), and add or subtract pi as y > 0 or not. That is -pi where y is 0 and x
// is negative, and NaN where both are 0, while PyTorch gives +pi and 0. Most tensors never meet those cases. The
// spectrum of a real signal does in every frame, since its first and last bins are real, and a vocoder that reads their
// phases then goes wrong. So the phase of a spectrum is taken by atan2. Any other graph keeps its literal meaning.
#pragma once

#include "formats/onnx/definitions.hpp"

namespace pumice::onnx {

/// Gives the last node of each such spelling the role kPhase. The graph must be in order, and stays so.
void recognize_phases(GraphDef& graph);

}  // namespace pumice::onnx

// What each operator allows in any of its versions: the kinds of its inputs, and the names of its attributes.
#pragma once

#include "formats/onnx/call.hpp"
#include "formats/onnx/definitions.hpp"

namespace pumice::onnx {

/// Throws ModelError for an attribute that the operator lacks, or that is given twice.
void check_attributes(const NodeDef& node);

/// Throws ModelError for an input of the wrong kind.
void check_input_kinds(std::string_view operator_name, const Items& inputs);

}  // namespace pumice::onnx

// Inputs and outputs that are sequences, optionals or maps. The library takes and gives only tensors, so each of these
// travels as one, and Python converts.
//
// A sequence or an optional is *packed* into a vector of bytes: the number of its tensors, and then for each its rank,
// its sizes and its elements. The numbers are i64. An empty optional has no bytes at all.
//
// A map is a row that has a value for each key that the model looks up, and 0 where the map lacks that key.
#pragma once

#include "formats/onnx/definitions.hpp"
#include "formats/onnx/script.hpp"

namespace pumice::onnx {

/// Gives the model's containers their types as tensors, and adds the nodes that convert them.
void pass_containers_as_tensors(ModelDef& model);

/// Runs a node whose role is to pack or to unpack.
Data convert_container(const HostCall& call);

}  // namespace pumice::onnx

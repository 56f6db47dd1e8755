// The safetensors files of a Hugging Face folder: one, or the shards that an index lists.
#pragma once

#include "formats/language/tensor_table.hpp"

namespace pumice::language {

/// They lie beside the storage's own file.
TensorTable read_safetensors(formats::Storage& storage);

}  // namespace pumice::language

// Reading MLIR's types and attributes.
#pragma once

#include "formats/stablehlo/scanner.hpp"

namespace pumice::stablehlo {

Type read_type(Scanner& scanner);
/// One type, or any number of them in parentheses.
std::vector<Type> read_types(Scanner& scanner);

/// With no `: type` after a number or a string, for where a colon would start the operation's own types.
Attribute read_bare_attribute(Scanner& scanner);
Attribute read_attribute(Scanner& scanner);
/// Appends `key = value, ...` up to and including `close`.
void read_entries(Scanner& scanner, std::string_view close, Attribute& dictionary);

/// `[b, 0, f]x[0, i, o]->[b, 0, f]`, as the lists `input_axes`, `kernel_axes` and `output_axes`. Each has the places of
/// the axes in the order of this example.
Attribute read_convolution_axes(Scanner& scanner);

}  // namespace pumice::stablehlo

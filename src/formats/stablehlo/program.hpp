// A program as JAX runs it: one function, whose values may be complex or tokens, and which may call back to the host.
#pragma once

#include <memory>

#include "formats/stablehlo/syntax.hpp"
#include "graph/source.hpp"

namespace pumice::stablehlo {

struct Program {
  std::vector<Type> arguments;
  std::vector<bool> is_donated;
  std::vector<Type> results;
  /// It takes and gives the packed form of each of those that is no token. If the program has side effects, it gives
  /// one more output, which means nothing.
  std::shared_ptr<const Source> source;
};

/// The module's function `main`. Nothing refers to the text afterwards.
PUMICE_API Program open_program(std::span<const std::byte> text, CallHost call_host);

inline bool is_token(const Type& type) { return type.kind == Type::Kind::kTuple && type.items.empty(); }

// A value is packed to cross to the host. That makes one real tensor of it, with the two parts of complex numbers along
// a last axis, as NumPy lays them out. Tokens are left out.

/// Throws UnsupportedError for a tuple or an open size.
std::vector<TensorType> packed_types(std::span<const Type> types);
std::vector<Value> pack(std::span<const Type> types, std::span<const Value> parts);
std::vector<Value> unpack(std::span<const Type> types, std::span<const Value> tensors);

}  // namespace pumice::stablehlo

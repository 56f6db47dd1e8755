// What the readers of checkpoints share.
#pragma once

#include <optional>
#include <string_view>

#include "base/check.hpp"
#include "pumice/dtype.hpp"

namespace pumice::language {

/// Puts `context` before the message of any error. A ByteReader's InputError is the model's fault too.
auto with_context(std::string_view context, const auto& read) {
  try {
    return read();
  } catch (const UnsupportedError& error) {
    fail<UnsupportedError>("{}: {}", context, error.what());
  } catch (const ModelError& error) {
    fail<ModelError>("{}: {}", context, error.what());
  } catch (const InputError& error) {
    fail<ModelError>("{}: {}", context, error.what());
  }
}

/// GGUF and safetensors give these the same names.
inline std::optional<DType> float_type_named(std::string_view name) {
  if (name == "F32") return DType::kF32;
  if (name == "F16") return DType::kF16;
  return name == "BF16" ? std::optional(DType::kBF16) : std::nullopt;
}

}  // namespace pumice::language

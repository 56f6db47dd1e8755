// Copying constants from one layout and type to another on the host, which is how weights are packed.
#pragma once

#include <cstddef>
#include <span>

#include "graph/literal.hpp"
#include "plan/layout.hpp"

namespace pumice::plan {

/// About how much of a mapped file is read before its pages are released, so that no weight is in memory twice.
inline constexpr int64_t kResidentBytes = int64_t{32} << 20;

/// Copies each element of `source` that `from` names to where `to` puts it. The layouts are static, strided, and of
/// one shape. `dtype` is the source's own, f32 for a 16-bit float, or f16 for f32, which saturates finite values.
void relayout(const Literal& source, const Layout& from, std::span<std::byte> destination, DType dtype,
              const Layout& to);

}  // namespace pumice::plan

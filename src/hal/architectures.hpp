// The GPU architectures that Pumice has a description of.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "base/target.hpp"

namespace pumice::hal {

/// An architecture, with the instructions that its drivers report.
struct KnownArchitecture {
  GpuArchitecture description;
  DotProducts dots = {};
  std::optional<FragmentShape> fragment = {};
  std::optional<FragmentShape> byte_fragment = {};
};

std::span<const KnownArchitecture> known_architectures();

/// Throws InputError for a name that is not in the table.
const KnownArchitecture& architecture_named(std::string_view name);

/// Makes a device run the kernels that it would get if it were of another architecture, so that their results can be
/// checked without that GPU.
void impersonate(const KnownArchitecture& architecture, Target& target);

}  // namespace pumice::hal

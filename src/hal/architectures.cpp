// The GPU architectures that Pumice has a description of.
#include "hal/architectures.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/check.hpp"

namespace pumice::hal {
namespace {

constexpr int kKiB = 1024;
constexpr DotProducts kByteDots{.signed_bytes = true, .mixed_bytes = true};
constexpr DotProducts kAllDots{.halves = true, .signed_bytes = true, .mixed_bytes = true};
constexpr FragmentShape kSquareFragment{16, 16, 16};

constexpr auto kArchitectures = std::to_array<KnownArchitecture>({
    {.description = {}},
    {.description = {.name = "nvidia",
                     .registers_per_thread = 255,
                     .threads_per_core = 2048,
                     .shared_bytes_per_core = 180'000,
                     .multiply_adds_per_cycle = 128,
                     .fragment_multiply_adds_per_cycle = 1536},
     .dots = kByteDots,
     .fragment = kSquareFragment,
     .byte_fragment = FragmentShape{16, 16, 32}},
    {.description = {.name = "nvidia-rtx",
                     .registers_per_thread = 255,
                     .threads_per_core = 1536,
                     .shared_bytes_per_core = 100 * kKiB,
                     .multiply_adds_per_cycle = 128,
                     .fragment_multiply_adds_per_cycle = 256},
     .dots = kByteDots,
     .fragment = kSquareFragment,
     .byte_fragment = FragmentShape{16, 16, 32}},
    // 16 vector engines of 7 or 8 hardware threads, each with 128 registers of 8 words.
    {.description = {.name = "intel-xe",
                     .subgroup_size = 16,
                     .registers_per_subgroup = 128 * 8,
                     .registers_per_core = 16 * 7 * 128 * 8,
                     .threads_per_core = 16 * 7 * 16,
                     .simd_units_per_core = 16,
                     .shared_bytes_per_core = 128 * kKiB,
                     .multiply_adds_per_cycle = 128,
                     .byte_multiply_adds_per_cycle = 512,
                     .reads_halves = true},
     .dots = kByteDots},
    // 8 vector engines of 8 hardware threads, each with 128 registers of 16 words.
    {.description = {.name = "intel-xe2",
                     .subgroup_size = 16,
                     .registers_per_core = 8 * 8 * 128 * 16,
                     .simd_units_per_core = 8,
                     .shared_bytes_per_core = 128 * kKiB,
                     .multiply_adds_per_cycle = 128,
                     .fragment_multiply_adds_per_cycle = 2048,
                     .reads_halves = true},
     .dots = kByteDots,
     .fragment = FragmentShape{8, 16, 16},
     .byte_fragment = FragmentShape{8, 16, 32}},
    {.description = {.name = "amd-gcn", .subgroup_size = 64, .threads_per_core = 2560, .reads_halves = true}},
    {.description = {.name = "amd-rdna2", .registers_per_thread = 256, .simd_units_per_core = 2, .reads_halves = true},
     .dots = {.halves = true, .signed_bytes = true}},
    {.description = {.name = "amd-rdna3",
                     .registers_per_thread = 256,
                     .simd_units_per_core = 2,
                     .fragment_multiply_adds_per_cycle = 256,
                     .fragment_operand_copies = 2,
                     .reads_halves = true},
     .dots = kAllDots,
     .fragment = kSquareFragment,
     .byte_fragment = kSquareFragment},
    {.description = {.name = "amd-rdna4",
                     .registers_per_thread = 256,
                     .simd_units_per_core = 2,
                     .fragment_multiply_adds_per_cycle = 512,
                     .reads_halves = true},
     .dots = kAllDots,
     .fragment = kSquareFragment,
     .byte_fragment = kSquareFragment},
    {.description =
         {.name = "apple", .registers_per_core = 52 * kKiB, .multiply_adds_per_cycle = 128, .reads_halves = true}},
    {.description = {.name = "adreno",
                     .subgroup_size = 64,
                     .registers_per_core = 48 * kKiB,
                     .simd_units_per_core = 2,
                     .shared_bytes_per_core = 32 * kKiB,
                     .multiply_adds_per_cycle = 256,
                     .reads_halves = true},
     .dots = {.mixed_bytes = true}},
});

}  // namespace

std::span<const KnownArchitecture> known_architectures() { return kArchitectures; }

const KnownArchitecture& architecture_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const KnownArchitecture& known : kArchitectures) {
    if (known.description.name == name) return known;
    names.push_back(known.description.name);
  }
  fail<InputError>("there is no GPU architecture {:?}; there are {}", name, fmt::join(names, ", "));
}

void impersonate(const KnownArchitecture& architecture, Target& target) {
  target.architecture = architecture.description;
  target.is_emulated = false;
  target.dots = {target.dots.halves && architecture.dots.halves,
                 target.dots.signed_bytes && architecture.dots.signed_bytes,
                 target.dots.mixed_bytes && architecture.dots.mixed_bytes};
  if (!target.fragment) return;
  target.emulates_fragments = architecture.fragment && architecture.fragment != target.fragment;
  target.fragment = architecture.fragment;
  if (target.emulates_fragments || !target.fragment) target.has_bf16_fragments = false;
  const bool has_same_bytes = target.emulates_fragments || target.byte_fragment == architecture.byte_fragment;
  target.byte_fragment = has_same_bytes ? architecture.byte_fragment : std::nullopt;
  // Only NVIDIA's fragments have a layout that the register kernels can use.
  if (target.emulates_fragments || !architecture.description.name.starts_with("nvidia"))
    target.fast_paths.fragment_layout = false;
}

}  // namespace pumice::hal

// Compiles the vector code once for each instruction set. Highway includes this file again for each.
#include "cpu/simd/simd.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <type_traits>
#include <utility>

#include "base/integers.hpp"

// Only the baseline, and on x86 AVX2 and AVX-512: each further target would cost as much to build, and gain little.
#ifndef HWY_DISABLED_TARGETS
// Highway 1.3 asks clang 18 and later for the feature evex512. Clang 22 no longer has it, and ignores the whole target.
#include <hwy/detect_compiler_arch.h>
#if HWY_COMPILER_CLANG >= 2200
#undef HWY_COMPILER_CLANG
#define HWY_COMPILER_CLANG 1700
#endif
#define HWY_DISABLE_PCLMUL_AES
#ifdef __x86_64__
#define HWY_DISABLED_TARGETS (~(HWY_SSE2 | HWY_AVX2 | HWY_AVX3))
#else
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS (HWY_ALL_SVE)
#endif
#define HWY_TARGET_INCLUDE "cpu/simd/simd.cpp"
#endif
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();

// Each of these builds on those before it.
// clang-format off
#include "cpu/simd/vectors-inl.hpp"
#include "cpu/simd/math-inl.hpp"
#include "cpu/simd/loops-inl.hpp"
#include "cpu/simd/reductions-inl.hpp"
#include "cpu/simd/conversions-inl.hpp"
#include "cpu/simd/copy-inl.hpp"
#include "cpu/simd/multiply-inl.hpp"
#include "cpu/simd/words-inl.hpp"
#include "cpu/simd/narrow-inl.hpp"
#include "cpu/simd/codes-inl.hpp"
#include "cpu/simd/rounded-inl.hpp"
#include "cpu/simd/dot-inl.hpp"
#include "cpu/simd/recurrent-inl.hpp"
#include "cpu/simd/search-inl.hpp"
#include "cpu/simd/window-inl.hpp"
#include "cpu/simd/winograd-inl.hpp"
#include "cpu/simd/softmax-inl.hpp"
// clang-format on

namespace pumice::cpu::HWY_NAMESPACE {

constexpr Simd kSimd = {
    .lanes = kLanes,
    .panel_width = kPanelWidth,
    .find_loop = find_loop,
    .find_reduction = find_reduction,
    .find_conversion = find_conversion,
    .copy = copy,
    .transpose = transpose,
    .finish = finish_rows,
    .multiply = multiply,
    .multiply_bytes = multiply_words<AnyBytes>,
    .multiply_small_bytes = multiply_words<SmallBytes>,
    .find_half_kernels = find_half_kernels,
    .find_code_kernels = find_code_kernels,
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
    .find_rounded_kernels = find_rounded_kernels<ShortSums, MovedSigns>,
#else
    .find_rounded_kernels = find_no_rounded_kernels,
#endif
    .dot_products = dot_products,
    .multiply_vector = multiply_vector,
    .advance_cell = advance_cell,
    .find_above = find_above,
    .find_at_most = find_at_most,
    .slide_window = slide_window,
    .softmax_step = softmax_step,
    .winograd_filter = winograd_filter,
    .winograd_energies = winograd_energies,
    .winograd_input = winograd_input,
    .winograd_output = winograd_output,
};

/// The table for a processor that has a dot product of bytes.
template <typename Dots>
constexpr Simd with_byte_kernel(Multiply kernel) {
  Simd simd = kSimd;
  simd.multiply_bytes = simd.multiply_small_bytes = kernel;
  simd.find_rounded_kernels = find_rounded_kernels<Dots, Dots>;
  return simd;
}

#if HWY_ARCH_ARM_A64
constexpr Simd kWithDot = with_byte_kernel<SignedDots>(multiply_centred_bytes);
constexpr Simd kWithI8mm = with_byte_kernel<SignedDots>(multiply_words<I8mmBytes>);
#elif HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
constexpr Simd kWithVnni = with_byte_kernel<VnniDots>(multiply_words<VnniBytes>);
#endif

#if HWY_TARGET == HWY_AVX3
constexpr Simd kWithBf16 = [] {
  Simd simd = kWithVnni;
  simd.multiply_bf16 = multiply_words<Bf16Pairs>;
  simd.round_to_bf16_pairs = round_to_bf16_pairs;
  return simd;
}();
#endif

}  // namespace pumice::cpu::HWY_NAMESPACE

HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pumice::cpu {

const Simd& simd_for([[maybe_unused]] InstructionSet instruction_set) {
#if HWY_TARGETS & HWY_AVX3
  if (instruction_set == InstructionSet::kAvx512) return N_AVX3::kSimd;
  if (instruction_set == InstructionSet::kAvx512Vnni) return N_AVX3::kWithVnni;
  if (instruction_set == InstructionSet::kAvx512Bf16) return N_AVX3::kWithBf16;
#endif
#if HWY_TARGETS & HWY_AVX2
  if (instruction_set == InstructionSet::kAvx2) return N_AVX2::kSimd;
  if (instruction_set == InstructionSet::kAvx2Vnni) return N_AVX2::kWithVnni;
#endif
#if HWY_ARCH_ARM_A64
  if (instruction_set == InstructionSet::kNeonDot) return HWY_STATIC_DISPATCH(kWithDot);
  if (instruction_set == InstructionSet::kNeonI8mm) return HWY_STATIC_DISPATCH(kWithI8mm);
#endif
  return HWY_STATIC_DISPATCH(kSimd);
}

}  // namespace pumice::cpu
#endif

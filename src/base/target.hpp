// What a device can do, as a plain value that planning and kernel generation read.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "pumice/dtype.hpp"

namespace pumice {

/// A cooperative matrix multiply: a subgroup adds [m,k] x [k,n], of 16-bit floats to f32[m,n], or of i8 to i32.
struct FragmentShape {
  int m = 0;
  int n = 0;
  int k = 0;
  bool operator==(const FragmentShape&) const = default;
};

/// The instructions that multiply two words element by element, and add the products to a sum of 32 bits.
struct DotProducts {
  bool halves = false;        ///< Two f16 by two f16.
  bool signed_bytes = false;  ///< Four i8 by four i8.
  bool mixed_bytes = false;   ///< Four u8 by four i8.
};

/// What shapes a GPU's kernels, and no driver reports. The defaults are cautious, for a GPU that is not known.
/// Registers have 32 bits. A core is a multiprocessor, a compute unit or a subslice.
struct GpuArchitecture {
  std::string_view name = "generic";
  int subgroup_size = 32;          ///< The best, where the driver lets a kernel choose.
  int registers_per_thread = 128;  ///< With more, a kernel spills, or leaves a SIMD unit only one subgroup to run.
  /// Where this is the lower limit, a kernel that uses no subgroup operation escapes it by running in narrower ones.
  int registers_per_subgroup = 16384;
  int registers_per_core = 65536;
  int threads_per_core = 1024;
  int simd_units_per_core = 4;  ///< Each needs two subgroups, so that one computes while the other waits.
  int shared_bytes_per_core = 65536;
  int multiply_adds_per_cycle = 64;            ///< Of a core, in f32.
  int byte_multiply_adds_per_cycle = 256;      ///< The same in dot products of bytes.
  int fragment_multiply_adds_per_cycle = 512;  ///< The same on cooperative matrices of f16.
  int fragment_operand_copies = 1;             ///< How many threads hold each element of a left or right fragment.
  bool reads_halves = false;                   ///< Arithmetic in f32 takes an f16 operand at no extra cost.

  /// Whether a kernel can afford to load far ahead of what it computes.
  bool has_spare_registers() const { return registers_per_thread > 128; }
};

/// The vector instructions that CPU kernels use.
enum class InstructionSet : uint8_t {
  kBaseline,
  kNeon,
  kNeonDot,
  kNeonI8mm,
  kAvx2,
  kAvx2Vnni,
  kAvx512,
  kAvx512Vnni,
  kAvx512Bf16,
};

/// What a device's URI may switch off, to narrow a fault down.
struct FastPaths {
  bool passes = true;     ///< The passes on the graph.
  bool attention = true;  ///< Running attention as one kernel.
  bool fusion = true;
  bool packing = true;  ///< Laying constant weights out for their kernels.
  bool winograd = true;
  bool fragment_layout = true;  ///< Using cooperative matrices in the registers where they lie.
  bool split_k = true;          ///< Sharing the K of one matmul among workgroups.
};

/// What a GPU's driver makes of `fma`. Vulkan lets it round the product before it adds.
enum class MultiplyAdd : uint8_t {
  kUnknown,
  kFused,
  kSplit,  ///< On request, kernels behave as on the loosest GPUs: they split `fma`, and multiply by reciprocals.
};

/// Whose extension of OpenCL C gives a kernel some instruction.
enum class OpenClDialect : uint8_t { kKhronos, kIntel, kArm, kPtx };

struct Target {
  enum class Kind : uint8_t { kCpu, kVulkan, kOpenCl };

  Kind kind = Kind::kCpu;
  int cores = 1;  ///< Threads on the CPU; multiprocessors or compute units on a GPU, estimated where not reported.
  InstructionSet instruction_set = InstructionSet::kBaseline;  ///< On the CPU.
  FastPaths fast_paths;
  bool compiles_kernels = true;  ///< A driver has to build each kernel, which is slow.
  bool is_checked = false;       ///< Fresh memory is poisoned, and kernels report any access outside their tensors.

  bool has_host_memory = false;  ///< Its buffers are the host's ordinary memory, which no driver stands in front of.
  bool is_serial = false;        ///< It runs one dispatch at a time, so that sharing a barrier gains nothing.

  /// Its GEMMs copy what is not a constant into f32 panels. They read a filter in any layout, and only their weights
  /// may be 16-bit floats.
  bool gathers_f32_panels = false;
  bool looks_up_operands = false;  ///< Its kernels take a plan::OperandLookup.

  uint64_t max_binding_bytes = UINT64_MAX;  ///< The longest range that a kernel can bind.
  uint64_t max_buffer_bytes = UINT64_MAX;   ///< The largest single allocation.
  uint64_t binding_alignment = 64;          ///< Of the start of a bound range.
  int max_bindings = 64;
  bool fast_upload_memory = true;    ///< Kernels read host-written memory as fast as the device's own.
  bool fast_readback_memory = true;  ///< The same for what they write for the host, which is not across a bus.

  // The rest describes GPUs only.
  GpuArchitecture architecture;
  bool is_emulated = false;  ///< It runs on the CPU, where building a kernel takes far longer than running it.
  bool is_probed = true;     ///< Its fast paths are tried before they are trusted.
  /// How long one submit is meant to run. A desktop resets a GPU that stays busy with one for 0.6 to 2 s.
  double submit_seconds = 0.1;
  bool runs_ranges = true;  ///< A dispatch may start at any workgroup of its grid.
  int max_workgroup_threads = 0;
  int shared_memory_bytes = 0;
  std::array<uint32_t, 3> max_workgroups = {};

  /// The size of every subgroup in every kernel whose workgroup is a multiple of it, with shuffles among its lanes.
  /// It is 1 where the device cannot promise that, and kernels then use no subgroup operation.
  int subgroup_size = 1;
  std::optional<FragmentShape> fragment;  ///< Implies a subgroup size, 16-bit storage and the Vulkan memory model.
  bool emulates_fragments = false;        ///< That shape is another GPU's, and is spelled out in plain arithmetic.
  bool has_bf16_fragments = false;        ///< It also multiplies bf16 in that shape.
  std::optional<FragmentShape>
      byte_fragment;                   ///< The shape in which it multiplies i8. It counts only beside `fragment`.
  DType fragment_dtype = DType::kF16;  ///< What the fragments of the kernel at hand hold, in the shape `fragment`.
  DotProducts dots;
  OpenClDialect shuffle_dialect = OpenClDialect::kKhronos;
  OpenClDialect dot_dialect = OpenClDialect::kKhronos;

  bool storage_8bit = false;
  bool storage_16bit = false;
  bool int64 = false;
  bool float64 = false;
  bool packs_halves_to_nearest = false;  ///< Packing f32 into f16 is known to round to nearest, and not towards zero.
  /// Kernels may ask for that, and for subnormals, infinities and NaNs of f16 to be kept (float controls).
  bool controls_halves = false;
  bool preserves_nan = false;  ///< Kernels may ask that infinities, NaNs and signed zeros be kept (float controls).
  MultiplyAdd multiply_add = MultiplyAdd::kUnknown;
  /// Its compiler may fuse and regroup sums of products, because forbidding that is slow. Elsewhere it may do neither.
  bool relaxes_sums = false;
  /// Its compiler simplifies arithmetic on a float constant of zero as if it were on integers.
  bool misfolds_zeros = false;
  /// Its compiler turns a workgroup into loops over the threads, and goes wrong around barriers unless it is held back.
  bool has_fragile_barriers = false;

  /// Whether f32 becomes f16 in an instruction or two, and not by arithmetic on its bits.
  bool packs_halves() const { return packs_halves_to_nearest || controls_halves; }
};

}  // namespace pumice

// From the kernels that generators draft to programs for one device: the passes on the kernel IR, then an emitter.
#pragma once

#include <any>

#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

/// Runs the passes that the job's target needs, and prints each launch's program.
plan::Kernel lower(const Job& job, plan::Kernel kernel);

/// Makes each access to memory check its index, and set the step's bounds-violation flag if that is out of bounds.
void check_bounds(const Job& job, plan::Kernel& kernel);

/// Makes the launch do nothing unless the bool in `predicate` is true.
void apply_predicate(const Job& job, plan::TensorId predicate, plan::Launch& launch);

/// Where a launch has more operands than the device binds, some travel through the kernel's scratch memory.
void bundle_operands(const Job& job, plan::Kernel& kernel);

/// Turns 64-bit integers into pairs of words. Every result stays exactly what it was.
KernelIr split_wide_integers(const KernelIr& kernel);

/// Replaces cooperative matrices of the target's shape, which the device lacks, by plain arithmetic.
KernelIr emulate_fragments(const KernelIr& kernel, const Target& target);

/// Spells each kResidual in a way that is exact on the target, and works around its driver's faults with floats.
KernelIr tighten_floats(const KernelIr& kernel, const Target& target);

inline KernelIr& draft_of(plan::Launch& launch) { return std::any_cast<KernelIr&>(launch.draft); }

/// Calls `move` with each index below `count`, to copy or fill 16 bytes. `move` gets each of `tensors` as an array.
plan::Launch launch_over_chunks(const Job& job, std::string name, const std::vector<plan::TensorId>& tensors,
                                const Size& count,
                                const std::function<void(std::span<const Memory> arrays, Expr index)>& move);

inline constexpr int kChunkBytes = bytes_of(Type::kU32x4);

}  // namespace pumice::gpu

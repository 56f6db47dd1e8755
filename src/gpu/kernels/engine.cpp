// The instructions that a tiled GEMM multiplies with.
#include "gpu/kernels/engine.hpp"

namespace pumice::gpu {

Engine Engine::plain(DType dtype) { return {{dtype}, {4, 4, TileFormat{dtype}.per_chunk()}}; }

Engine Engine::for_scaled_bytes(int block, bool has_minima) {
  return {{.dtype = DType::kI8, .scaled_block = block, .has_minima = has_minima}, {4, 4, block}};
}

Engine Engine::for_job(const Job& job, size_t operands) {
  const std::optional<FragmentShape> fragment = job.target.fragment;
  if (!fragment || fragment->m % 8 != 0 || fragment->n % 8 != 0 || fragment->k % 8 != 0) return {};
  for (size_t i = 0; i < operands; ++i) {
    const DType dtype = job.dtype(job.operand(i).tensor);
    if (dtype == job.target.fragment_dtype || dtype == DType::kI8)
      return {fragment_tiles(job.target), *fragment, job.target.subgroup_size};
  }
  return {};
}

Engine Engine::for_gemm(const Job& job) {
  const Target& target = job.target;
  if (Engine engine = for_job(job, 2); engine.cooperative()) {
    engine.has_column_sums = engine.offsets_left() && job.operands().size() > 2;
    return engine;
  }
  const DType left = job.dtype(job.operand(0).tensor);
  if (left == DType::kU8 && target.dots.mixed_bytes) return plain(DType::kU8);
  if (left == DType::kU8 && target.dots.signed_bytes) return plain(DType::kI8);

  const plan::Tensor& right = job.plan.tensors[job.operand(1).tensor];
  const bool decodes_to_halves = right.block_format && target.packs_halves();
  const bool has_halves = left == DType::kF16 && (right.dtype == DType::kF16 || decodes_to_halves);
  return plain(has_halves && (target.dots.halves || target.architecture.reads_halves) ? DType::kF16 : DType::kF32);
}

std::string_view Engine::name() const {
  if (cooperative()) return sums_integers() ? "cooperative bytes" : "cooperative";
  if (is_integer(format.dtype)) return format.has_scales() ? "scaled bytes" : "bytes";
  return format.dtype == DType::kF16 ? "halves" : "plain";
}

int Engine::multiply_adds_per_cycle(const Target& target) const {
  const GpuArchitecture& architecture = target.architecture;
  if (cooperative()) return architecture.fragment_multiply_adds_per_cycle * (sums_integers() ? 2 : 1);
  if (is_integer(format.dtype)) return architecture.byte_multiply_adds_per_cycle;
  return architecture.multiply_adds_per_cycle * (format.dtype == DType::kF16 && target.dots.halves ? 2 : 1);
}

}  // namespace pumice::gpu

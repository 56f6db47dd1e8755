// Reading a GEMM's operand as f32, a chunk at a time, however it is stored.
#include "gpu/kernels/chunks.hpp"

#include <bit>
#include <cmath>

#include "gpu/kernels/elements.hpp"
#include "plan/quantized_rows.hpp"

namespace pumice::gpu {
namespace {

constexpr int kChunkBits = 128;
constexpr int kFractionBits = 23;

int bits_of(DType dtype, const std::optional<plan::BlockFormat>& format) {
  return format ? format->bits : 8 * static_cast<int>(size_of(dtype));
}

// The unsigned code at `index`, less `zero`. GPUs convert integers slowly, so the code is masked into the fraction of
// a float whose exponent makes its last bit worth 1, and the rest of that float is taken away with the zero point.
Expr code_less(const ChunkReader::Chunk& words, int bits, int index, Expr zero, bool zero_is_whole) {
  const int position = index * bits % 32;
  const int shift = position % 16;
  const float base = std::ldexp(1.0f, kFractionBits - shift);
  const Expr half = words[index * bits / 32] >> (position - shift);
  const Expr based = bitcast((half & (((1 << bits) - 1) << shift)) | std::bit_cast<uint32_t>(base), Type::kF32);
  return zero_is_whole ? based - (zero + base) : (based - base) - zero;
}

}  // namespace

ChunkReader::ChunkReader(Context& context, plan::TensorId tensor)
    : context_(context),
      tensor_(tensor),
      dtype_(context.job.dtype(tensor)),
      format_(context.job.plan.tensors[tensor].block_format) {}

int ChunkReader::longest(const plan::Tensor& tensor) {
  const int count = kChunkBits / bits_of(tensor.dtype, tensor.block_format);
  return tensor.block_format ? longest_run(tensor.block_format->block, count) : count;
}

int ChunkReader::element_words(int count) const { return ceil_div(count * bits_of(dtype_, format_), 32); }

size_t ChunkReader::words(int count) const {
  return element_words(count) + (format_ ? 1 : 0) + (format_ && format_->zero_points ? 1 : 0);
}

ChunkReader::Chunk ChunkReader::fetch(Expr offset, int count) const {
  if (!format_) return context_.fetch(tensor_, offset, count);
  const int per_word = 32 / format_->bits;
  Chunk chunk = context_.fetch(tensor_, offset / per_word * 4, 4 * element_words(count));
  if (count < per_word) chunk[0] = chunk[0] >> (offset % per_word * format_->bits);

  const plan::QuantizedOffsets parts(*format_);
  const auto fetch_parameter = [&](int64_t start, DType dtype) {
    const auto bytes = static_cast<int>(size_of(dtype));
    chunk.push_back(context_.fetch(tensor_, start + offset / format_->block * bytes, bytes)[0]);
  };
  fetch_parameter(parts.scales, format_->scales);
  if (format_->zero_points) fetch_parameter(parts.zero_points, *format_->zero_points);
  return chunk;
}

Exprs ChunkReader::unscaled(const Chunk& chunk, int count) const {
  if (is_float(dtype_)) return gpu::decode(dtype_, chunk, count);
  Kernel& k = context_.k;
  Chunk codes = chunk;
  double common_zero = format_ ? format_->zero_point : 0;
  if (dtype_ == DType::kI8) {
    for (Expr& word : codes) word = word ^ 0x80808080U;
    common_zero = 128;
  }
  const std::optional<DType> own_zero = format_ ? format_->zero_points : std::nullopt;
  const Expr zero = own_zero ? convert(gpu::decode(*own_zero, {&chunk.back(), 1}, 1)[0], Type::kF32)
                             : k.value(common_zero, Type::kF32);
  const bool is_whole = own_zero ? is_integer(*own_zero) : common_zero == std::floor(common_zero);
  Exprs components;
  for (int i = 0; i < count; ++i) components.push_back(code_less(codes, bits_of(dtype_, format_), i, zero, is_whole));
  return components;
}

Expr ChunkReader::scale(const Chunk& chunk, int count) const {
  return format_ ? gpu::decode(format_->scales, {&chunk[element_words(count)], 1}, 1)[0] : 1;
}

Exprs ChunkReader::decode(const Chunk& chunk, int count) const {
  Exprs components = unscaled(chunk, count);
  const Expr factor = scale(chunk, count);
  for (Expr& component : components) component = component * factor;
  return components;
}

}  // namespace pumice::gpu

// Reading a product's operand as f32, a chunk at a time, however it is stored.
#include "gpu/kernels/chunks.hpp"

#include <bit>
#include <cmath>

#include "gpu/kernels/elements.hpp"
#include "plan/coded_lines.hpp"

namespace pumice::gpu {
namespace {

constexpr int kChunkBits = 128;
constexpr int kFractionBits = 23;

int bits_of(DType dtype, const std::optional<plan::BlockFormat>& coding) {
  return coding ? coding->bits : 8 * static_cast<int>(size_of(dtype));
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
      coding_(context.job.plan.tensors[tensor].block_format) {}

int ChunkReader::longest(const plan::Tensor& tensor) {
  const int count = kChunkBits / bits_of(tensor.dtype, tensor.block_format);
  return tensor.block_format ? longest_run(tensor.block_format->block, count) : count;
}

int ChunkReader::element_words(int count) const { return ceil_div(count * bits_of(dtype_, coding_), 32); }

size_t ChunkReader::words(int count) const {
  return element_words(count) + (coding_ ? 1 : 0) + (coding_ && coding_->zero_points ? 1 : 0);
}

ChunkReader::Chunk ChunkReader::fetch(Expr offset, int count) const {
  if (!coding_) return context_.fetch(tensor_, offset, count);
  const int per_word = 32 / coding_->bits;
  Chunk chunk = context_.fetch(tensor_, offset / per_word * 4, 4 * element_words(count));
  if (count < per_word) chunk[0] = chunk[0] >> (offset % per_word * coding_->bits);

  const plan::CodedParts parts(*coding_);
  const auto fetch_parameter = [&](int64_t start, DType dtype) {
    const auto bytes = static_cast<int>(size_of(dtype));
    chunk.push_back(context_.fetch(tensor_, start + offset / coding_->block * bytes, bytes)[0]);
  };
  fetch_parameter(parts.scales, coding_->scales);
  if (coding_->zero_points) fetch_parameter(parts.zero_points, *coding_->zero_points);
  return chunk;
}

Lanes ChunkReader::unscaled(const Chunk& chunk, int count) const {
  if (is_float(dtype_)) return gpu::decode(dtype_, chunk, count);
  Kernel& k = context_.k;
  Chunk codes = chunk;
  double common_zero = coding_ ? coding_->zero_point : 0;
  if (dtype_ == DType::kI8) {
    for (Expr& word : codes) word = word ^ 0x80808080U;
    common_zero = 128;
  }
  const std::optional<DType> own_zero = coding_ ? coding_->zero_points : std::nullopt;
  const Expr zero = own_zero ? convert(gpu::decode(*own_zero, {&chunk.back(), 1}, 1)[0], Type::kF32)
                             : k.value(common_zero, Type::kF32);
  const bool is_whole = own_zero ? is_integer(*own_zero) : common_zero == std::floor(common_zero);
  Lanes lanes;
  for (int i = 0; i < count; ++i) lanes.push_back(code_less(codes, bits_of(dtype_, coding_), i, zero, is_whole));
  return lanes;
}

Expr ChunkReader::scale(const Chunk& chunk, int count) const {
  return coding_ ? gpu::decode(coding_->scales, {&chunk[element_words(count)], 1}, 1)[0] : 1;
}

Lanes ChunkReader::decode(const Chunk& chunk, int count) const {
  Lanes lanes = unscaled(chunk, count);
  const Expr factor = scale(chunk, count);
  for (Expr& lane : lanes) lane = lane * factor;
  return lanes;
}

}  // namespace pumice::gpu

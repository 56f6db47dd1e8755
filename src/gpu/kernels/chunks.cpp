// Reading a GEMM's operand a chunk at a time, however it is stored.
#include "gpu/kernels/chunks.hpp"

#include <bit>
#include <cmath>

#include "base/check.hpp"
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

// The same in integers, for a driver on which those subtractions, which must not be rearranged, are slower still.
Expr code_less_in_integers(const ChunkReader::Chunk& words, int bits, int index, Expr whole_zero) {
  const Expr code = (words[index * bits / 32] >> index * bits % 32) & ((1 << bits) - 1);
  return convert(bitcast(code, Type::kI32) - convert(whole_zero, Type::kI32), Type::kF32);
}

}  // namespace

ChunkReader::ChunkReader(Context& context, plan::TensorId tensor)
    : context_(&context),
      tensor_(tensor),
      dtype_(context.job.dtype(tensor)),
      format_(context.job.plan.tensors[tensor].block_format) {
  if (!format_) return;
  const plan::QuantizedOffsets parts(*format_);
  scales_ = parts.scales;
  zero_points_ = parts.zero_points;
}

ChunkReader::ChunkReader(Context& context, const plan::BlockFormat& format, Expr scales)
    : context_(&context), tensor_(plan::kScratch), dtype_(DType::kU8), format_(format), scales_(scales) {}

int ChunkReader::longest(const plan::Tensor& tensor) {
  const int count = kChunkBits / bits_of(tensor.dtype, tensor.block_format);
  return tensor.block_format ? longest_run(tensor.block_format->block, count) : count;
}

int ChunkReader::bits() const { return bits_of(dtype_, format_); }

size_t ChunkReader::words(int count) const {
  return element_words(count) + (format_ ? 1 : 0) + (format_ && format_->zero_points ? 1 : 0);
}

ChunkReader::Chunk ChunkReader::fetch_bytes(Expr offset, int count) const {
  const auto each = static_cast<int>(size_of(context_->job.dtype(tensor_)));
  return context_->fetch(tensor_, offset / each, count / each);
}

ChunkReader::Chunk ChunkReader::fetch(Expr offset, int count) const {
  if (!format_) return context_->fetch(tensor_, offset, count);
  const int per_word = 32 / format_->bits;
  Chunk chunk = fetch_bytes(offset / per_word * 4, 4 * element_words(count));
  if (count < per_word) chunk[0] = chunk[0] >> (offset % per_word * format_->bits);

  const auto fetch_parameter = [&](Expr start, DType dtype) {
    const auto bytes = static_cast<int>(size_of(dtype));
    chunk.push_back(fetch_bytes(start + offset / format_->block * bytes, bytes)[0]);
  };
  fetch_parameter(scales_, format_->scales);
  if (format_->zero_points) fetch_parameter(zero_points_, *format_->zero_points);
  return chunk;
}

ChunkReader::Chunk ChunkReader::part(const Chunk& chunk, int count, int first, int length) const {
  Chunk words(chunk.begin() + element_words(first), chunk.begin() + element_words(first + length));
  words.insert(words.end(), chunk.begin() + element_words(count), chunk.end());
  return words;
}

Exprs ChunkReader::unscaled(const Chunk& chunk, int count) const {
  if (is_float(dtype_)) return gpu::decode(dtype_, chunk, count);
  Kernel& k = context_->k;
  Chunk codes = chunk;
  double common_zero = format_ ? format_->zero_point : 0;
  if (dtype_ == DType::kI8) {
    for (Expr& word : codes) word = word ^ 0x80808080U;
    common_zero = 128;
  }
  const std::optional<DType> own_zero = format_ ? format_->zero_points : std::nullopt;
  const Expr zero = own_zero ? convert(gpu::decode(*own_zero, {&chunk.back(), 1}, 1)[0], Type::kF32)
                             : k.value(common_zero, Type::kF32);
  const bool is_whole = own_zero ? is_integer(*own_zero)
                                 : common_zero == std::floor(common_zero) && std::abs(common_zero) < 1 << kFractionBits;
  const bool in_integers = is_whole && context_->job.target.relaxes_sums;
  Exprs components;
  for (int i = 0; i < count; ++i) {
    components.push_back(in_integers ? code_less_in_integers(codes, bits(), i, zero)
                                     : code_less(codes, bits(), i, zero, is_whole));
  }
  return components;
}

Expr ChunkReader::scale(const Chunk& chunk, int count) const {
  return format_ ? gpu::decode(format_->scales, {&chunk[element_words(count)], 1}, 1)[0] : 1;
}

Exprs ChunkReader::decode(const Chunk& chunk, int count) const {
  Exprs components = unscaled(chunk, count);
  const Expr factor = scale(chunk, count);
  for (Expr& component : components) component = relaxed_mul(component, factor);
  return components;
}

// A shift and a mask give every second or fourth code a byte of its own. Adding 128 less the zero point cannot carry
// into the next byte, and flipping the top bit then takes the 128 away.
std::vector<Expr> ChunkReader::signed_bytes(const Chunk& chunk, int count) const {
  if (!format_) internal_error("plain elements have no codes");
  constexpr uint32_t kEachByte = 0x01010101;
  const Expr zero = format_->zero_points ? chunk.back() : static_cast<uint32_t>(format_->zero_point);
  const Expr addend = (128 - zero) * kEachByte;
  std::vector<Expr> words;
  for (int word = 0; word < element_words(count); ++word) {
    for (int shift = 0; shift < 8; shift += bits()) {
      const Expr codes = bits() == 8 ? chunk[word] : (chunk[word] >> shift) & ((1 << bits()) - 1) * kEachByte;
      words.push_back((codes + addend) ^ 128 * kEachByte);
    }
  }
  return words;
}

int code_in_byte(int index, int bits) {
  const int per_byte = 8 / bits;
  const int word = index / 4;
  return (word / per_byte * 4 + index % 4) * per_byte + word % per_byte;
}

}  // namespace pumice::gpu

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
constexpr int kHalfFractionBits = 10;
constexpr uint32_t kEachByte = 0x01010101;
constexpr uint32_t kEachHalf = 0x00010001;
constexpr uint32_t kByteSigns = 128 * kEachByte;
// The scales and minima of so many codes of a superblock fit one word.
constexpr int kLongestOfSuperblock = 32;

int bits_of(DType dtype, const std::optional<plan::BlockFormat>& format) {
  return format ? format->bits : 8 * static_cast<int>(size_of(dtype));
}

int bytes_of_parameters(const plan::BlockFormat& format) {
  return static_cast<int>(format.parameters_per_block() * size_of(format.scales));
}

// Replaces four codes, each in a byte, by their levels. No GPU API has a shuffle of bytes, so this is a tree of
// multiplexers, in which each bit of the codes chooses between two halves of the table.
Expr look_up_levels(std::span<const int8_t> levels, Expr codes) {
  Exprs choices;
  for (const int8_t level : levels) choices.emplace_back(static_cast<uint8_t>(level) * kEachByte);
  for (int bit = 0; choices.size() > 1; ++bit) {
    const Expr mask = ((codes >> bit) & kEachByte) * 0xFF;
    Exprs chosen;
    for (size_t i = 0; i < choices.size(); i += 2)
      chosen.push_back(choices[i] ^ ((choices[i] ^ choices[i + 1]) & mask));
    choices = std::move(chosen);
  }
  return choices[0];
}

Expr fma_halves(Expr a, Expr b, Expr c) { return Kernel::apply(Op::kFmaHalves, {a, b, c}); }

}  // namespace

ChunkReader::ChunkReader(Context& context, plan::TensorId tensor)
    : context_(&context),
      tensor_(tensor),
      dtype_(context.job.dtype(tensor)),
      format_(context.job.plan.tensors[tensor].block_format) {
  if (!format_) return;
  const plan::QuantizedOffsets parts(*format_);
  high_bits_ = parts.high_bits;
  scales_ = parts.scales;
  zero_points_ = parts.zero_points;
  factors_ = parts.factors;
}

ChunkReader::ChunkReader(Context& context, const plan::BlockFormat& format, Expr scales)
    : context_(&context), tensor_(plan::kScratch), dtype_(DType::kU8), format_(format), scales_(scales) {}

bool ChunkReader::has_chunks_of(const plan::BlockFormat& format, int count) {
  return (format.superblock > 0 ? kLongestOfSuperblock : format.block) % count == 0;
}

int ChunkReader::longest(const plan::Tensor& tensor) {
  int count = kChunkBits / bits_of(tensor.dtype, tensor.block_format);
  while (tensor.block_format && !has_chunks_of(*tensor.block_format, count)) count /= 2;
  return count;
}

int ChunkReader::bits() const { return bits_of(dtype_, format_); }

const plan::BlockFormat& ChunkReader::format() const {
  if (!format_) internal_error("plain elements have no codes");
  return *format_;
}

ChunkReader::Sections ChunkReader::sections(int count) const {
  const int high_bits = ceil_div(count * bits(), 32);
  if (!format_) return {high_bits, high_bits, high_bits, high_bits, high_bits};
  const int scales = high_bits + ceil_div(count * format_->high_bits, 32);
  const int zero_point = scales + ceil_div(bytes_of_parameters(*format_), 4);
  const int factors = zero_point + (format_->zero_points ? 1 : 0);
  return {high_bits, scales, zero_point, factors, factors + (format_->superblock > 0 ? 1 : 0)};
}

ChunkReader::Chunk ChunkReader::fetch_bytes(Expr offset, int count) const {
  const auto each = static_cast<int>(size_of(context_->job.dtype(tensor_)));
  return context_->fetch(tensor_, offset / each, count / each);
}

ChunkReader::Chunk ChunkReader::fetch(Expr offset, int count) const {
  if (!format_) return context_->fetch(tensor_, offset, count);
  Chunk chunk;
  // Appends the bytes that the chunk has in a part which has `bytes` for every `codes`.
  const auto append = [&](Expr start, int64_t codes, int bytes) {
    const auto units = static_cast<int>(ceil_div<int64_t>(count, codes));
    std::ranges::copy(fetch_bytes(start + offset / codes * bytes, units * bytes), std::back_inserter(chunk));
  };
  append(0, order().per_word(), 4);
  if (count < order().per_word()) chunk.back() = chunk.back() >> order().position(offset);
  if (format_->high_bits > 0) {
    append(high_bits_, order().per_high_word(), 4);
    if (count < order().per_high_word()) chunk.back() = chunk.back() >> order().high_position(offset);
  }
  append(scales_, format_->block, bytes_of_parameters(*format_));
  if (const std::optional<DType> dtype = format_->zero_points)
    append(zero_points_, format_->block, static_cast<int>(size_of(*dtype)));
  if (format_->superblock > 0)
    append(factors_, format_->superblock, static_cast<int>(format_->parameters_per_block() * size_of(DType::kF16)));
  return chunk;
}

ChunkReader::Chunk ChunkReader::part(const Chunk& chunk, int count, int first, int length) const {
  const Sections given = sections(count);
  const Sections wanted = sections(length);
  Chunk words;
  const auto take = [&](int from, int until, int shift) {
    while (std::ssize(words) < until) words.push_back(chunk[from++] >> shift);
  };
  take(first * bits() / 32, wanted.high_bits, format_ ? order().position(first) : 0);
  if (!format_) return words;
  if (format_->high_bits > 0)
    take(given.high_bits + first / order().per_high_word(), wanted.scales, order().high_position(first));
  take(given.scales, wanted.zero_point, first / block_in(count) * 8 * bytes_of_parameters(*format_));
  take(given.zero_point, wanted.end, 0);
  return words;
}

Expr ChunkReader::spread(const Chunk& chunk, int count, int index) const {
  if (bits() == 8) return chunk[index];
  const int per_byte = order().per_byte();
  const Expr low = (chunk[index / per_byte] >> index % per_byte * bits()) & ((1 << bits()) - 1) * kEachByte;
  const int high_bits = format().high_bits;
  if (high_bits == 0) return low;
  const int position = index * high_bits % 8;
  const Expr word = chunk[sections(count).high_bits + index * high_bits / 8];
  const Expr moved = position > bits() ? word >> (position - bits()) : word << (bits() - position);
  return low | (moved & (((1 << high_bits) - 1) << bits()) * kEachByte);
}

std::vector<ChunkReader::Field> ChunkReader::fields(const Chunk& chunk, int count) const {
  const bool needs_bytes = format_ && (format_->high_bits > 0 || !format_->levels.empty());
  std::map<int, Expr> bytes;
  std::vector<Field> all;
  for (int code = 0; code < count; ++code) {
    const int word = code / order().per_word();
    const int position = format_ ? order().position(code) : code % 4 * 8;
    if (!needs_bytes) {
      all.push_back({dtype_ == DType::kI8 ? chunk[word] ^ kByteSigns : chunk[word], position, bits()});
      continue;
    }
    const int index = word * order().per_byte() + position % 8 / bits();
    if (!bytes.contains(index)) {
      const Expr codes = spread(chunk, count, index);
      bytes.emplace(index, format().levels.empty() ? codes : look_up_levels(format().levels, codes) ^ kByteSigns);
    }
    all.push_back({bytes.at(index), position / 8 * 8, 8});
  }
  return all;
}

std::pair<Expr, bool> ChunkReader::zero_of_fields(const Chunk& chunk, int count) const {
  if (const std::optional<DType> own = format_ ? format_->zero_points : std::nullopt)
    return {convert(decode_at(*own, {&chunk[sections(count).zero_point], 1}, 0), Type::kF32), is_integer(*own)};
  const bool has_flipped_signs = format_ ? !format_->levels.empty() : dtype_ == DType::kI8;
  const double zero = has_flipped_signs ? 128 : (format_ ? format_->zero_point : 0);
  return {context_->k.value(zero, Type::kF32), zero == std::floor(zero) && std::abs(zero) <= UINT8_MAX};
}

// GPUs convert integers slowly, so a code is masked into the fraction of a float whose exponent makes its last bit
// worth 1, and the rest of that float is taken away with the zero point. On a driver where those subtractions, which
// must not be rearranged, are slower still, it is done in integers.
Exprs ChunkReader::unscaled(const Chunk& chunk, int count) const {
  if (is_float(dtype_)) return gpu::decode(dtype_, chunk, count);
  const auto [zero, is_whole] = zero_of_fields(chunk, count);
  Exprs components;
  for (const auto& [word, position, width] : fields(chunk, count)) {
    const uint32_t mask = (1U << width) - 1;
    if (is_whole && context_->job.target.relaxes_sums) {
      const Expr code = bitcast((word >> position) & mask, Type::kI32);
      components.push_back(convert(code - convert(zero, Type::kI32), Type::kF32));
      continue;
    }
    const int shift = position % 16;
    const float base = std::ldexp(1.0f, kFractionBits - shift);
    const Expr based =
        bitcast(((word >> (position - shift)) & (mask << shift)) | std::bit_cast<uint32_t>(base), Type::kF32);
    components.push_back(is_whole ? based - (zero + base) : (based - base) - zero);
  }
  return components;
}

Expr ChunkReader::parameter(const Chunk& chunk, int count, int which) const {
  const Sections places = sections(count);
  const std::span words(chunk);
  const Expr own = convert(decode_at(format().scales, words.subspan(places.scales), which), Type::kF32);
  return format().superblock > 0 ? relaxed_mul(own, decode_at(DType::kF16, words.subspan(places.factors), which)) : own;
}

Expr ChunkReader::scale(const Chunk& chunk, int count) const { return format_ ? parameter(chunk, count, 0) : 1; }

std::optional<Expr> ChunkReader::minimum(const Chunk& chunk, int count) const {
  return format_ && format_->has_minima ? std::optional(parameter(chunk, count, 1)) : std::nullopt;
}

Exprs ChunkReader::decode(const Chunk& chunk, int count) const {
  Exprs components = unscaled(chunk, count);
  const Expr factor = scale(chunk, count);
  const std::optional<Expr> addend = minimum(chunk, count);
  for (Expr& component : components)
    component = addend ? fma(component, factor, *addend) : relaxed_mul(component, factor);
  return components;
}

// The trick of `unscaled`, on two codes at once. A scale of another type than f16 might not survive as one.
std::vector<Expr> ChunkReader::halves(const Chunk& chunk, int count) const {
  const Target& target = context_->job.target;
  const auto [zero, is_whole] = zero_of_fields(chunk, count);
  if (!is_whole || (format().scales != DType::kF16 && format().superblock == 0)) {
    const Exprs values = decode(chunk, count);
    return encode(DType::kF16, may_exceed_f16() ? saturate_to_f16(values) : values, target);
  }
  const auto twice = [&](Expr value) {
    const Expr number = context_->k.value(value, Type::kF32);
    return encode(DType::kF16, std::array{number, number}, target)[0];
  };
  const Expr factor = twice(scale(chunk, count));
  const Expr addend = twice(minimum(chunk, count).value_or(0.0));
  const std::vector<Field> codes = fields(chunk, count);
  std::vector<Expr> pairs;
  for (int code = 0; code < count; code += 2) {
    const auto& [word, position, width] = codes[code];
    const int shift = position % 8;
    const float base = std::ldexp(1.0f, kHalfFractionBits - shift);
    const uint32_t mask = (((1U << width) - 1) << shift) * kEachHalf;
    const Expr based = ((word >> (position - shift)) & mask) | f32_to_f16(base) * kEachHalf;
    pairs.push_back(fma_halves(fma_halves(based, f32_to_f16(1) * kEachHalf, twice(-(zero + base))), factor, addend));
  }
  return pairs;
}

ChunkReader::Bytes ChunkReader::bytes(const Chunk& chunk, int count) const {
  const std::span<const int8_t> levels = format().levels;
  Bytes all;
  for (int index = 0; index < count / 4; ++index) {
    const Expr codes = spread(chunk, count, index);
    all.words.push_back(bits() == 8 ? codes ^ kByteSigns : (levels.empty() ? codes : look_up_levels(levels, codes)));
  }
  if (bits() == 8) return all;  // whose zero point is 128
  if (format().zero_points) {
    all.zero_point = bitcast(chunk[sections(count).zero_point], Type::kI32);
  } else if (format().zero_point != 0) {
    all.zero_point = context_->k.constant(Type::kI32, static_cast<uint32_t>(format().zero_point));
  }
  return all;
}

// Adding 128 less the zero point cannot carry into the next byte, and flipping the top bit then takes the 128 away.
std::vector<Expr> ChunkReader::signed_bytes(const Chunk& chunk, int count) const {
  auto [words, zero_point] = bytes(chunk, count);
  if (!zero_point) return words;
  const Expr addend = (128 - bitcast(*zero_point, Type::kU32)) * kEachByte;
  for (Expr& word : words) word = (word + addend) ^ kByteSigns;
  return words;
}

}  // namespace pumice::gpu

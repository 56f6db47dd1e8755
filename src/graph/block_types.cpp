// GGUF's block types: a table of where each keeps its codes, scales and minima, and the host's code to read them.
#include "graph/block_types.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/integers.hpp"
#include "base/parallel.hpp"

namespace pumice {
namespace {

constexpr std::array<int8_t, 16> kNonLinear = {-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};
constexpr std::array<int8_t, 16> kTwiceFp4 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

constexpr BitField signed_bytes(int offset) { return {.low = {offset, 8, 16}, .bias = 128, .is_signed = true}; }

// clang-format off
constexpr BlockType kBlockTypes[] = {
    {.name = "q4_0", .elements = 32, .bytes = 18, .codes = {.low = {2, 4, 16}, .bias = 8}},
    {.name = "q4_1", .elements = 32, .bytes = 20, .codes = {{4, 4, 16}}, .minimum = 2},
    {.name = "q5_0", .elements = 32, .bytes = 22, .codes = {{6, 4, 16}, {2, 1, 1}, 16}},
    {.name = "q5_1", .elements = 32, .bytes = 24, .codes = {{8, 4, 16}, {4, 1, 1}}, .minimum = 2},
    {.name = "q8_0", .elements = 32, .bytes = 34, .codes = signed_bytes(2)},
    {.name = "q2_k", .elements = 256, .bytes = 84, .codes = {{16, 2, 32}}, .scale = 80, .minimum = 82,
     .block = 16, .block_scales = {{0, 4, 16}}},
    {.name = "q3_k", .elements = 256, .bytes = 110, .codes = {{32, 2, 32}, {0, 1, 32}, 4}, .scale = 108,
     .block = 16, .block_scales = {{96, 4, 8}, {104, 2, 4}, 32}},
    {.name = "q4_k", .elements = 256, .bytes = 144, .codes = {{16, 4, 32}}, .minimum = 2,
     .block = 32, .block_scales = {{4}}, .has_six_bit_scales = true},
    {.name = "q5_k", .elements = 256, .bytes = 176, .codes = {{48, 4, 32}, {16, 1, 32}}, .minimum = 2,
     .block = 32, .block_scales = {{4}}, .has_six_bit_scales = true},
    {.name = "q6_k", .elements = 256, .bytes = 210, .codes = {{0, 4, 64}, {128, 2, 32}, 32}, .scale = 208,
     .block = 16, .block_scales = signed_bytes(192)},
    {.name = "iq4_nl", .elements = 32, .bytes = 18, .codes = {{2, 4, 16}}, .levels = kNonLinear},
    {.name = "iq4_xs", .elements = 256, .bytes = 136, .codes = {{8, 4, 16}},
     .block = 32, .block_scales = {{4, 4, 1}, {2, 2, 1}, 32}, .levels = kNonLinear},
    {.name = "mxfp4", .elements = 32, .bytes = 17, .codes = {{1, 4, 16}}, .levels = kTwiceFp4,
     .has_exponent_scale = true},
};
// clang-format on

constexpr uint16_t kSignOfF16 = 0x8000;

uint16_t load_f16(const void* address) {
  uint16_t bits = 0;
  std::memcpy(&bits, address, sizeof bits);
  return bits;
}

// 2^(exponent - 128), of which the least two are subnormal.
uint16_t bf16_of_exponent(int exponent) { return exponent < 2 ? 0x20 << exponent : (exponent - 1) << 7; }

// Loading a model unpacks billions of codes, so each type gets code of its own, with loops that the compiler can see
// through.
template <BitField Field, int Count>
void read_field(const uint8_t* __restrict block, uint8_t* __restrict numbers) {
  const auto read_plane = [&]<BitPlane Plane>(const auto& put) {
    for (int first = 0, byte = Plane.offset; first < Count; byte += Plane.run) {
      for (int shift = 0; shift < 8; shift += Plane.bits, first += Plane.run) {
        for (int i = 0; i < Plane.run; ++i) put(numbers[first + i], block[byte + i] >> shift & ((1 << Plane.bits) - 1));
      }
    }
  };
  read_plane.template operator()<Field.low>(
      [](uint8_t& number, int low) { number = Field.is_signed ? low ^ 128 : low; });
  if constexpr (Field.high.bits > 0)
    read_plane.template operator()<Field.high>([](uint8_t& number, int high) { number |= high << Field.low.bits; });
}

void read_six_bit_scales(const uint8_t* bytes, uint8_t* numbers) {
  for (int kind = 0; kind < 2; ++kind) {  // the scales, and then the minima
    for (int i = 0; i < 4; ++i) {
      numbers[8 * kind + i] = bytes[4 * kind + i] & 63;
      numbers[8 * kind + 4 + i] = (bytes[8 + i] >> 4 * kind & 15) | (bytes[4 * kind + i] >> 6 << 4);
    }
  }
}

template <size_t Index>
void unpack_as(std::span<const std::byte> blocks, UnpackedRow& row) {
  static constexpr const BlockType& kType = kBlockTypes[Index];
  constexpr int kEach = kType.minimum ? 2 : 1;
  constexpr int kScales = kType.blocks() * kEach;
  const size_t count = blocks.size() / kType.bytes;
  row.codes.resize(count * kType.elements);
  row.scales.resize(count * kScales * (kType.is_superblock() ? 1 : sizeof(uint16_t)));
  row.factors.resize(kType.is_superblock() ? count * kEach : 0);
  row.zero_points.clear();

  const auto* block = reinterpret_cast<const uint8_t*>(blocks.data());
  uint8_t* codes = row.codes.data();
  std::byte* scales = row.scales.data();
  for (size_t index = 0; index < count; ++index, block += kType.bytes, codes += kType.elements) {
    read_field<kType.codes, kType.elements>(block, codes);
    std::array<uint16_t, 2> floats{
        kType.has_exponent_scale ? bf16_of_exponent(block[kType.scale]) : load_f16(block + kType.scale),
        load_f16(block + kType.minimum.value_or(0))};
    if constexpr (kType.is_superblock()) {
      floats[1] ^= kSignOfF16;
      std::copy_n(floats.begin(), kEach, &row.factors[index * kEach]);
      std::array<uint8_t, kScales> numbers{};
      if constexpr (kType.has_six_bit_scales) {
        read_six_bit_scales(block + kType.block_scales.low.offset, numbers.data());
      } else {
        read_field<kType.block_scales, kScales>(block, numbers.data());
      }
      for (int i = 0; i < kScales; ++i)
        *scales++ = static_cast<std::byte>(numbers[i % kEach * kType.blocks() + i / kEach] - kType.block_scales.bias);
    } else {
      std::memcpy(scales, floats.data(), kEach * sizeof(uint16_t));
      scales += kEach * sizeof(uint16_t);
    }
  }
}

void widen_to_f32(DType dtype, const std::byte* source, std::span<float> values) {
  if (dtype == DType::kF32) {
    std::memcpy(values.data(), source, values.size_bytes());
    return;
  }
  for (float& value : values) {
    value =
        dtype == DType::kBF16 ? std::bit_cast<float>(uint32_t{load_f16(source)} << 16) : f16_to_f32(load_f16(source));
    source += sizeof(uint16_t);
  }
}

// The value of the greatest magnitude becomes the lowest code. That uses the code which has no positive counterpart.
void quantize_block(const BlockType& type, std::span<const float> values, uint8_t* block) {
  // Magnitudes are compared by their bits, among which a NaN is the largest, and so is not lost.
  const auto magnitude = [](float value) { return std::bit_cast<uint32_t>(value) << 1; };
  const float extreme = std::ranges::max(values, {}, magnitude);
  const auto bias = static_cast<float>(type.codes.bias);
  const uint16_t stored = f32_to_f16(extreme / -bias);
  const float scale = f16_to_f32(stored);
  if (!std::isfinite(scale)) fail<ModelError>("a weight of {} cannot be quantised", extreme);
  std::memcpy(block + type.scale, &stored, sizeof stored);

  const float factor = scale == 0 ? 0 : 1 / scale;
  const auto code = [&](size_t i) {
    return static_cast<int>(std::clamp(values[i] * factor + bias + 0.5f, 0.0f, 2 * bias - 1));
  };
  const auto [offset, bits, run] = type.codes.low;
  if (bits == 8) {
    for (size_t i = 0; i < values.size(); ++i) block[offset + i] = code(i) ^ 128;
  } else {
    for (int i = 0; i < run; ++i) block[offset + i] = code(i) | code(run + i) << 4;
  }
}

}  // namespace

const BlockType* find_block_type(std::string_view name) {
  const auto* type = std::ranges::find(kBlockTypes, name, &BlockType::name);
  return type == std::end(kBlockTypes) ? nullptr : type;
}

void unpack_blocks(const BlockType& type, std::span<const std::byte> blocks, UnpackedRow& row) {
  static constexpr auto kUnpackers = []<size_t... Indices>(std::index_sequence<Indices...>) {
    return std::array{&unpack_as<Indices>...};
  }(std::make_index_sequence<std::size(kBlockTypes)>());
  kUnpackers[&type - kBlockTypes](blocks, row);
}

void dequantize_blocks(const BlockType& type, std::span<const std::byte> blocks, std::span<float> elements) {
  UnpackedRow row;
  unpack_blocks(type, blocks, row);
  const DType dtype = scale_dtype(type);
  const size_t each = type.minimum ? 2 : 1;
  for (size_t block = 0; block < elements.size() / type.block; ++block) {
    const auto parameter = [&](size_t which) {
      const auto own =
          static_cast<float>(Scalar::load(dtype, &row.scales[(block * each + which) * size_of(dtype)]).real());
      return type.is_superblock() ? own * f16_to_f32(row.factors[block / type.blocks() * each + which]) : own;
    };
    const float scale = parameter(0);
    const float minimum = type.minimum ? parameter(1) : -0.0f;
    for (size_t i = block * type.block; i < (block + 1) * type.block; ++i) {
      const int value = type.levels.empty() ? row.codes[i] - type.codes.bias : type.levels[row.codes[i]];
      elements[i] = static_cast<float>(value) * scale + minimum;
    }
  }
}

Literal quantize_blocks(const BlockType& type, const Literal& floats) {
  ensure((type.name == "q4_0" || type.name == "q8_0") && arithmetic_type(floats.dtype()) == DType::kF32 &&
             floats.size() > 0 && floats.shape().back() % type.elements == 0,
         "these weights cannot be quantised to that block type");
  constexpr size_t kBlocksPerTask = 1 << 14;
  const size_t blocks = floats.size() / type.elements;
  std::vector<std::byte> bytes(blocks * type.bytes);
  run_in_parallel(ceil_div(blocks, kBlocksPerTask), [&](size_t task) {
    check_cancelled();
    std::vector<float> values(type.elements);
    for (size_t block = task * kBlocksPerTask; block < std::min(blocks, (task + 1) * kBlocksPerTask); ++block) {
      widen_to_f32(floats.dtype(), &floats.bytes()[block * type.elements * size_of(floats.dtype())], values);
      quantize_block(type, values, reinterpret_cast<uint8_t*>(&bytes[block * type.bytes]));
    }
  });
  floats.release_pages();
  const int64_t length = floats.shape().back();
  return {DType::kU8,
          {static_cast<int64_t>(floats.size()) / length, length / type.elements * type.bytes},
          std::move(bytes)};
}

}  // namespace pumice

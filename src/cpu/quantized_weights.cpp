// Block-quantised weights: packing them into panels, and describing those to the kernels.
#include "cpu/quantized_weights.hpp"

#include <cstring>

#include "base/activity.hpp"
#include "plan/relayout.hpp"

namespace pumice::cpu {
namespace {

bool has_kernels(const plan::BlockFormat& format) {
  const bool has_known_codes = format.levels.empty() ? format.high_bits <= (format.bits == 8 ? 0 : format.bits / 2)
                                                     : format.bits == 4 && format.high_bits == 0;
  const bool has_known_scales =
      format.scales == DType::kI8 ? format.superblock == kSuperblock && !format.zero_points : format.superblock == 0;
  return has_known_codes && has_known_scales;
}

/// Writes `Bits` of each code, from bit `lowest` on, down a column of words.
template <int Bits>
void write_plane(std::span<const uint8_t> codes, int lowest, uint32_t* column, int64_t width) {
  constexpr int kQuads = 8 / Bits;
  constexpr uint32_t kMask = 0x01010101U * ((1 << Bits) - 1);
  for (size_t first = 0; first < codes.size(); first += sizeof(uint32_t) * kQuads, column += width) {
    uint32_t word = 0;
#pragma GCC unroll 8
    for (int index = 0; index < kQuads; ++index) {
      uint32_t quad = 0;
      std::memcpy(&quad, &codes[first + sizeof quad * index], sizeof quad);
      word |= (quad >> lowest & kMask) << index * Bits;
    }
    *column = word;
  }
}

void write_plane(std::span<const uint8_t> codes, int bits, int lowest, uint32_t* column, int64_t width) {
  if (bits == 8) write_plane<8>(codes, lowest, column, width);
  if (bits == 4) write_plane<4>(codes, lowest, column, width);
  if (bits == 2) write_plane<2>(codes, lowest, column, width);
  if (bits == 1) write_plane<1>(codes, lowest, column, width);
}

void write_column(std::span<const std::byte> elements, DType dtype, std::byte* panel, int64_t column, int64_t width) {
  const auto write = [&]<size_t Bytes>() {
    for (size_t index = 0; index < elements.size() / Bytes; ++index)
      std::memcpy(panel + (index * width + column) * Bytes, &elements[index * Bytes], Bytes);
  };
  if (size_of(dtype) == 1) write.operator()<1>();
  if (size_of(dtype) == 2) write.operator()<2>();
  if (size_of(dtype) == 4) write.operator()<4>();
}

CodeFormat code_format(const plan::BlockFormat& format) {
  CodeFormat codes = {.bits = format.bits,
                      .high_bits = format.high_bits,
                      .block = format.block,
                      .scales = format.scales,
                      .has_minima = format.has_minima,
                      .has_levels = !format.levels.empty(),
                      .zero_point = format.zero_point,
                      .centre = 1 << (format.bits + format.high_bits - 1)};
  if (codes.has_levels) {  // They become unsigned codes, of five bits if that is enough.
    codes.centre = std::ranges::all_of(format.levels, [](int level) { return -16 <= level && level < 16; }) ? 16 : 128;
    codes.zero_point += static_cast<float>(codes.centre);
    std::ranges::transform(format.levels, codes.levels.begin(), [&](int level) { return level + codes.centre; });
  }
  return codes;
}

void pack_codes(const plan::QuantizedRows& rows, const Panels& panels, const plan::BlockFormat& format,
                std::byte* tensor) {
  const int64_t k = format.blocks / panels.padded_columns() * format.block;
  const CodePanels parts(format, k);
  UnpackedRow row;
  int64_t resident_bytes = 0;
  panels.for_each([&](Range columns, int64_t width, int64_t before) {
    const auto start = [&](const CodePanels::Part& part) { return tensor + part.after(before); };
    auto* low = reinterpret_cast<uint32_t*>(start(parts.low_bits));
    auto* high = reinterpret_cast<uint32_t*>(start(parts.high_bits));
    for (int64_t column = 0; column < columns.count; ++column) {
      rows.read(columns.begin + column, row);
      row.codes.resize(k);
      write_plane(row.codes, format.bits, 0, low + column, width);
      write_plane(row.codes, format.high_bits, format.bits, high + column, width);
      write_column(row.scales, format.scales, start(parts.scales), column, width);
      write_column(std::as_bytes(std::span(row.factors)), DType::kF16, start(parts.factors), column, width);
      if (format.zero_points)
        write_column(row.zero_points, *format.zero_points, start(parts.zero_points), column, width);
    }
    resident_bytes += columns.count * k * format.bits / 8;
    if (resident_bytes < plan::kResidentBytes) return;
    check_cancelled();
    rows.release_pages();
    resident_bytes = 0;
  });
  rows.release_pages();
}

}  // namespace

std::optional<plan::Tensor> quantized_tensor(const plan::QuantizedRows& rows, const Panels& panels) {
  plan::BlockFormat format = rows.block_format();
  if (!has_kernels(format)) return std::nullopt;
  if (rows.blocks_per_row() == 1) format.block = round_up(format.block, kNarrowKUnit);
  const bool ends_in_half_unit = rows.blocks_per_row() * format.block % kNarrowKUnit != 0;
  format.blocks = panels.padded_columns() * (rows.blocks_per_row() + (ends_in_half_unit ? 1 : 0));
  return plan::Tensor{.role = plan::Tensor::Role::kWeight,
                      .dtype = DType::kU8,
                      .elements = plan::QuantizedOffsets(format).end,
                      .pack = [=](std::span<std::byte> bytes) { pack_codes(rows, panels, format, bytes.data()); },
                      .block_format = format};
}

CodePanels::CodePanels(const plan::BlockFormat& format, int64_t k)
    : codes_(code_format(format)), zero_point_type_(format.zero_points) {
  const auto bytes_of = [](int64_t count, DType dtype) { return count * static_cast<int64_t>(size_of(dtype)); };
  const plan::QuantizedOffsets starts(format);
  const int64_t blocks = k / format.block, each = format.parameters_per_block();
  low_bits = {0, k * format.bits / 8};
  high_bits = {starts.high_bits, k * format.high_bits / 8};
  scales = {starts.scales, bytes_of(blocks * each, format.scales)};
  if (format.zero_points) zero_points = {starts.zero_points, bytes_of(blocks, *format.zero_points)};
  if (format.superblock > 0) factors = {starts.factors, bytes_of(k / format.superblock * each, DType::kF16)};
}

NarrowPanel CodePanels::panel(const std::byte* tensor, int64_t earlier_columns, int64_t width) const {
  const auto start = [&](const Part& part) -> const void* { return tensor + part.after(earlier_columns); };
  return {
      .words = static_cast<const uint32_t*>(start(low_bits)),
      .width = width,
      .format = &codes_,
      .high_words = static_cast<const uint32_t*>(start(high_bits)),
      .scales = start(scales),
      .factors = static_cast<const uint16_t*>(start(factors)),
      .byte_zero_points = static_cast<const uint8_t*>(zero_point_type_ == DType::kU8 ? start(zero_points) : nullptr),
      .float_zero_points = static_cast<const float*>(zero_point_type_ == DType::kF32 ? start(zero_points) : nullptr)};
}

}  // namespace pumice::cpu

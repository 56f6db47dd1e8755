// Panels of block-quantised weights: taking their codes and scales apart, and exact products with floats. Part of
// simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

using Bytes = hn::Vec<decltype(kUnsignedBytes)>;

/// A quad is four neighbours along K, a byte for each, in the lane of their column.
constexpr int kQuadsPerUnit = kNarrowKUnit / 4;
/// The most parts with a scale of their own that a stretch has. A stretch is what lies in one superblock.
constexpr int64_t kMostParts = kSuperblock / kShortestBlock;

/// Asks for the memory that lies some way beyond `bytes` which are being read.
HWY_INLINE void stream_ahead(const void* address, int64_t bytes, int64_t distance) {
#pragma GCC unroll 8
  for (int64_t line = 0; line < bytes; line += 64)
    __builtin_prefetch(static_cast<const char*>(address) + line + distance, 0, 2);
}

template <int Bits, int HighBits = 0, bool HasLevels = false>
class Codes {
 public:
  HWY_INLINE Codes(const NarrowPanel& panel, int64_t k)
      : width_(panel.width),
        low_(panel.words + k / kNarrowKUnit * Bits * width_),
        high_(panel.high_words + k / kNarrowKUnit * HighBits * width_),
        levels_(panel.format->levels.data()) {}

  /// Gives the unsigned codes of the current unit along K, for one vector of columns.
  HWY_INLINE void unpack(int64_t column, Bytes* quads) const {
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuadsPerUnit; ++quad) {
      auto codes = field<Bits, 0>(low_ + column, quad);
      if constexpr (HighBits > 0) codes = hn::Or(codes, field<HighBits, Bits>(high_ + column, quad));
      quads[quad] = hn::BitCast(kUnsignedBytes, codes);
      if constexpr (HasLevels) quads[quad] = hn::TableLookupBytes(hn::LoadDup128(kUnsignedBytes, levels_), quads[quad]);
    }
  }

  HWY_INLINE void advance() {
    stream_ahead(low_, Bits * kPanelWidth * 4, kStreamAheadBytes);
    stream_ahead(high_, HighBits * kPanelWidth * 4, kStreamAheadBytes * HighBits / Bits);
    low_ += Bits * width_;
    high_ += HighBits * width_;
  }

 private:
  /// A quad's numbers in a plane of `Width` bits, moved to `Place` in their bytes.
  template <int Width, int Place>
  HWY_INLINE auto field(const uint32_t* words, int quad) const {
    const int shift = quad * Width % 8 - Place;
    const auto word = load(words + quad * Width / 8 * width_);
    const auto moved = shift == 0 ? word : shift > 0 ? hn::ShiftRightSame(word, shift) : hn::ShiftLeftSame(word, -shift);
    return Width == 8 ? word : hn::And(moved, hn::Set(kWords, 0x01010101U * ((1 << Width) - 1) << Place));
  }

  int64_t width_;
  const uint32_t* low_;
  const uint32_t* high_;
  const uint8_t* levels_;
};

/// For each part of a stretch, a row of scales and a row of offsets.
struct BlockParameters {
  HWY_ALIGN float scales[kMostParts * kPanelWidth];
  HWY_ALIGN float offsets[kMostParts * kPanelWidth];
};

/// What `read_parameters` is to give as offsets, for codes from which `centre` has been taken.
struct Offsets {
  enum class Kind : uint8_t {
    kNone,
    kBeforeScale,  ///< A weight is (code + offset) * scale. There must be no minima.
    kAfterScale,   ///< A weight is code * scale + offset.
  };
  Kind kind = Kind::kNone;
  float centre = 0;
};

HWY_INLINE Vector as_it_is(Vector x) { return x; }

template <typename Scale, auto Widen>
HWY_NOINLINE void read_parameters_as(const NarrowPanel& panel, int64_t begin, int64_t end, int64_t part, Offsets wanted,
                                     BlockParameters& out) {
  const CodeFormat& format = *panel.format;
  constexpr bool kHasFactors = std::is_same_v<Scale, int8_t>;
  const bool has_minima = format.has_minima;
  const int64_t width = panel.width, row = has_minima ? 2 * width : width, block = format.block;
  const int64_t first_block = begin / block, first_end = (first_block + 1) * block;
  const Scale* first_scales = static_cast<const Scale*>(panel.scales) + first_block * row;
  const uint8_t* byte_zeros = panel.byte_zero_points;
  const float* float_zeros = panel.float_zero_points;
  const Vector centre = splat(wanted.centre), common_shift = splat(wanted.centre - format.zero_point);
  for (int64_t column = 0; column < width; column += kLanes) {
    Vector scale_factor = splat(1), minimum_factor = splat(1);
    if constexpr (kHasFactors) {
      const uint16_t* factors = panel.factors + begin / kSuperblock * row + column;
      stream_ahead(factors, 1, kStreamAheadBytes / 16);
      scale_factor = from_f16(load(factors));
      if (has_minima) minimum_factor = from_f16(load(factors + width));
    }
    const Scale* scales = first_scales + column;
    int64_t zero = first_block * width + column, place = column;
    for (int64_t k = begin, block_end = first_end; k < end; k += part, place += kPanelWidth) {
      if (k == block_end) {
        block_end += block;
        scales += row;
        zero += width;
      }
      stream_ahead(scales, 1, kStreamAheadBytes / 4);
      Vector scale = Widen(load(scales));
      if constexpr (kHasFactors) scale = hn::Mul(scale, scale_factor);
      store(scale, out.scales + place);
      if (wanted.kind == Offsets::Kind::kNone) continue;
      Vector offset = common_shift;
      if constexpr (!kHasFactors) {
        if (byte_zeros != nullptr) offset = hn::Sub(centre, from_integer<uint8_t>(load(byte_zeros + zero)));
        if (float_zeros != nullptr) offset = hn::Sub(centre, load(float_zeros + zero));
      }
      if (wanted.kind == Offsets::Kind::kAfterScale) offset = hn::Mul(offset, scale);
      if (has_minima) offset = hn::MulAdd(Widen(load(scales + width)), minimum_factor, offset);
      store(offset, out.offsets + place);
    }
  }
}

/// For the rows of one stretch from `begin` up to `end`, in parts of `part` rows, which divides a block.
HWY_INLINE void read_parameters(const NarrowPanel& panel, int64_t begin, int64_t end, int64_t part, Offsets wanted,
                                BlockParameters& out) {
  const DType dtype = panel.format->scales;
  const auto read = dtype == DType::kF16    ? read_parameters_as<uint16_t, from_f16>
                    : dtype == DType::kI8   ? read_parameters_as<int8_t, from_integer<int8_t>>
                    : dtype == DType::kBF16 ? read_parameters_as<uint16_t, from_bf16>
                                            : read_parameters_as<float, as_it_is>;
  read(panel, begin, end, part, wanted, out);
}

template <typename Layout>
HWY_NOINLINE void unpack_quads(const NarrowPanel& panel, int64_t begin, int64_t end, uint32_t* out) {
  const int64_t width = panel.width;
  Layout codes(panel, begin);
  for (int64_t k = begin; k < end; k += kNarrowKUnit, out += kQuadsPerUnit * kPanelWidth, codes.advance()) {
    for (int64_t column = 0; column < width; column += kLanes) {
      Bytes quads[kQuadsPerUnit];
      codes.unpack(column, quads);
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuadsPerUnit; ++quad)
        store(hn::BitCast(kWords, quads[quad]), out + quad * kPanelWidth + column);
    }
  }
}

/// A stretch in the first-level cache, with a byte for each code. So the slower products with floats need no instance
/// for each format.
class Stretch {
 public:
  /// Turns the codes of one part, in one vector of columns, into weights: all but for a last multiplication by `scale`.
  struct Decoder {
    const uint32_t* quads;
    Vector factor, offset, scale;

    HWY_INLINE Vector get(int64_t quad, int byte) const {
      const auto word = load(quads + quad * kPanelWidth);
      const auto moved = byte == 0 ? word : hn::ShiftRightSame(word, 8 * byte);
      const auto code = byte == 3 ? moved : hn::And(moved, hn::Set(kWords, 0xFF));
      return hn::MulAdd(hn::ConvertTo(kFloats, hn::BitCast(kInts, code)), factor, offset);
    }
  };

  /// From `begin` to the end of its superblock, but no further than `limit`.
  HWY_INLINE Stretch(const NarrowPanel& panel, int64_t begin, int64_t limit)
      : end(std::min(limit, (begin / kSuperblock + 1) * kSuperblock)),
        quads_per_part(panel.format->part() / 4),
        parts((end - begin) / panel.format->part()),
        has_minima_(panel.format->has_minima) {
    const CodeFormat& format = *panel.format;
    const auto unpack = format.has_levels       ? unpack_quads<Codes<4, 0, true>>
                        : format.bits == 8      ? unpack_quads<Codes<8>>
                        : format.bits == 2      ? (format.high_bits == 0 ? unpack_quads<Codes<2>> : unpack_quads<Codes<2, 1>>)
                        : format.high_bits == 0 ? unpack_quads<Codes<4>>
                        : format.high_bits == 1 ? unpack_quads<Codes<4, 1>>
                                                : unpack_quads<Codes<4, 2>>;
    unpack(panel, begin, end, quads_);
    read_parameters(panel, begin, end, format.part(),
                    {has_minima_ ? Offsets::Kind::kAfterScale : Offsets::Kind::kBeforeScale}, parameters_);
  }

  HWY_INLINE Decoder decoder(int64_t part, int64_t column) const {
    const int64_t place = part * kPanelWidth + column;
    const Vector scale = load(parameters_.scales + place), one = splat(1);
    return {quads_ + part * quads_per_part * kPanelWidth + column, has_minima_ ? scale : one,
            load(parameters_.offsets + place), has_minima_ ? one : scale};
  }

  const int64_t end;
  const int64_t quads_per_part;
  const int64_t parts;

 private:
  bool has_minima_;
  BlockParameters parameters_;
  HWY_ALIGN uint32_t quads_[kSuperblock / 4 * kPanelWidth];
};

inline void widen_codes(const NarrowPanel& panel, int64_t begin, int64_t end, float* out) {
  const int64_t width = panel.width;
  while (begin < end) {
    const Stretch stretch(panel, begin, end);
    const int64_t quads = stretch.quads_per_part;
    for (int64_t part = 0; part < stretch.parts; ++part, out += 4 * quads * width) {
      for (int64_t column = 0; column < width; column += kLanes) {
        const Stretch::Decoder decoder = stretch.decoder(part, column);
        for (int64_t quad = 0; quad < quads; ++quad) {
          Vector rows[4];
#pragma GCC unroll 4
          for (int byte = 0; byte < 4; ++byte) rows[byte] = hn::Mul(decoder.get(quad, byte), decoder.scale);
#pragma GCC unroll 4
          for (int byte = 0; byte < 4; ++byte) store(rows[byte], out + (4 * quad + byte) * width + column);
        }
      }
    }
    begin = stretch.end;
  }
}

inline void multiply_codes(const NarrowPanel& panel, const float* vector, int64_t k, float* out) {
  const int64_t width = panel.width;
  std::fill_n(out, width, 0.0f);
  for (int64_t begin = 0; begin < k;) {
    const Stretch stretch(panel, begin, k);
    const int64_t quads = stretch.quads_per_part;
    for (int64_t part = 0; part < stretch.parts; ++part, vector += 4 * quads) {
      for (int64_t column = 0; column < width; column += kLanes) {
        const Stretch::Decoder decoder = stretch.decoder(part, column);
        Tile<4, 1> chains;
        chains.clear();
        for (int64_t quad = 0; quad < quads; ++quad) {
#pragma GCC unroll 4
          for (int byte = 0; byte < 4; ++byte)
            chains.sums[byte] = hn::MulAdd(splat(vector[4 * quad + byte]), decoder.get(quad, byte), chains.sums[byte]);
        }
        const Vector sum = hn::Add(hn::Add(chains.sums[0], chains.sums[1]), hn::Add(chains.sums[2], chains.sums[3]));
        store(hn::MulAdd(sum, decoder.scale, load(out + column)), out + column);
      }
    }
    begin = stretch.end;
  }
}

}  // namespace pumice::cpu::HWY_NAMESPACE

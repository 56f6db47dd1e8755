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

  /// The unsigned codes of one quad of the current unit, for one vector of columns.
  HWY_INLINE Bytes get(int64_t column, int quad) const {
    auto words = field<Bits, 0>(low_ + column, quad);
    if constexpr (HighBits > 0) words = hn::Or(words, field<HighBits, Bits>(high_ + column, quad));
    const Bytes codes = hn::BitCast(kUnsignedBytes, words);
    if constexpr (HasLevels) return hn::TableLookupBytes(hn::LoadDup128(kUnsignedBytes, levels_), codes);
    return codes;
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
    const auto moved = shift == 0  ? word
                       : shift > 0 ? hn::ShiftRightSame(word, shift)
                                   : hn::ShiftLeftSame(word, -shift);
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

/// Turns the codes of one part, in one vector of columns, into weights: all but for a last multiplication by `scale`.
struct Decoder {
  Vector factors[3], offset, scale;

  static HWY_INLINE Offsets offsets(bool has_minima) {
    return {has_minima ? Offsets::Kind::kAfterScale : Offsets::Kind::kBeforeScale};
  }

  HWY_INLINE void start(const BlockParameters& parameters, int64_t place, bool has_minima) {
    offset = load(parameters.offsets + place);
    scale = load(parameters.scales + place);
    factors[0] = has_minima ? std::exchange(scale, splat(1)) : splat(1);
    factors[1] = hn::Mul(factors[0], splat(0x1p-8f));
    factors[2] = hn::Mul(factors[0], splat(0x1p-16f));
  }

  /// Three of the bytes stay where they are in the word, and their factors make up for that.
  HWY_INLINE Vector get(Bytes quad, int byte) const {
    const auto word = hn::BitCast(kWords, quad);
    const auto code = byte == 3 ? hn::ShiftRight<24>(word) : hn::And(word, hn::Set(kWords, 0xFFU << 8 * byte));
    return hn::MulAdd(hn::ConvertTo(kFloats, hn::BitCast(kInts, code)), factors[byte % 3], offset);
  }
};

template <typename Layout>
void widen_codes(const NarrowPanel& panel, int64_t begin, int64_t limit, float* out) {
  const int64_t width = panel.width, part = panel.format->part();
  const bool has_minima = panel.format->has_minima, has_two_parts = part < kNarrowKUnit;
  BlockParameters parameters;
  Layout codes(panel, begin);
  while (begin < limit) {
    const int64_t end = std::min(limit, (begin / kSuperblock + 1) * kSuperblock);
    read_parameters(panel, begin, end, part, Decoder::offsets(has_minima), parameters);
    for (int64_t place = 0; begin < end; begin += kNarrowKUnit, place += (has_two_parts ? 2 : 1) * kPanelWidth) {
      for (int64_t column = 0; column < width; column += kLanes) {
        Decoder decoder;
        decoder.start(parameters, place + column, has_minima);
        float* row = out + column;
#pragma GCC unroll 8
        for (int quad = 0; quad < kQuadsPerUnit; ++quad) {
          if (quad == kQuadsPerUnit / 2 && has_two_parts)
            decoder.start(parameters, place + kPanelWidth + column, has_minima);
          const Bytes four = codes.get(column, quad);
#pragma GCC unroll 4
          for (int byte = 0; byte < 4; ++byte, row += width)
            store(hn::Mul(decoder.get(four, byte), decoder.scale), row);
        }
      }
      codes.advance();
      out += kNarrowKUnit * width;
    }
  }
}

HWY_INLINE void add_chains(const Tile<4, 1>& chains, Vector scale, float* total) {
  const Vector sum = hn::Add(hn::Add(chains.sums[0], chains.sums[1]), hn::Add(chains.sums[2], chains.sums[3]));
  store(hn::MulAdd(sum, scale, load(total)), total);
}

template <typename Layout>
void multiply_codes(const NarrowPanel& panel, const float* vector, int64_t k, float* out) {
  const int64_t width = panel.width, part = panel.format->part();
  const bool has_minima = panel.format->has_minima, has_two_parts = part < kNarrowKUnit;
  std::fill_n(out, width, 0.0f);
  BlockParameters parameters;
  Layout codes(panel, 0);
  for (int64_t begin = 0; begin < k;) {
    const int64_t end = std::min(k, begin + kSuperblock);
    read_parameters(panel, begin, end, part, Decoder::offsets(has_minima), parameters);
    for (int64_t place = 0; begin < end; begin += kNarrowKUnit, place += (has_two_parts ? 2 : 1) * kPanelWidth) {
      for (int64_t column = 0; column < width; column += kLanes) {
        Decoder decoder;
        decoder.start(parameters, place + column, has_minima);
        Tile<4, 1> chains;
        chains.clear();
#pragma GCC unroll 8
        for (int quad = 0; quad < kQuadsPerUnit; ++quad) {
          if (quad == kQuadsPerUnit / 2 && has_two_parts) {
            add_chains(chains, decoder.scale, out + column);
            chains.clear();
            decoder.start(parameters, place + kPanelWidth + column, has_minima);
          }
          const Bytes four = codes.get(column, quad);
#pragma GCC unroll 4
          for (int byte = 0; byte < 4; ++byte) {
            Vector& sum = chains.sums[byte];
            sum = hn::MulAdd(splat(vector[begin + 4 * quad + byte]), decoder.get(four, byte), sum);
          }
        }
        add_chains(chains, decoder.scale, out + column);
      }
      codes.advance();
    }
  }
}

template <typename Layout>
constexpr NarrowKernels kCodeKernels = {widen_codes<Layout>, multiply_codes<Layout>};

inline const NarrowKernels* find_code_kernels(const CodeFormat& format) {
  if (format.has_levels) return &kCodeKernels<Codes<4, 0, true>>;
  if (format.bits == 8) return &kCodeKernels<Codes<8>>;
  if (format.bits == 2) return format.high_bits == 0 ? &kCodeKernels<Codes<2>> : &kCodeKernels<Codes<2, 1>>;
  if (format.high_bits == 0) return &kCodeKernels<Codes<4>>;
  return format.high_bits == 1 ? &kCodeKernels<Codes<4, 1>> : &kCodeKernels<Codes<4, 2>>;
}

}  // namespace pumice::cpu::HWY_NAMESPACE

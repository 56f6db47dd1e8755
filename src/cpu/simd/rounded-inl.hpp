// Block-quantised weights times activations that are rounded to bytes. Part of simd.cpp.
//
// One unit of 32 codes, for one vector of columns, is unpacked into eight registers and stays there while all the rows
// go by. The sums of a unit have to become floats anyway, so their totals lose nothing by waiting in memory. Hence one
// kernel serves a single row and a prompt alike.
//
//     a row's quads, broadcast        a unit's quads                   for each row
//     +--+--+--+--+--+--+--+--+       +--------------+
//     |  |  |  |  |  |  |  |  |   x   | 8 registers  |  -->  exact sum, times both scales, added to the total
//     +--+--+--+--+--+--+--+--+       +--------------+

namespace pumice::cpu::HWY_NAMESPACE {

using Ints = hn::Vec<decltype(kInts)>;

/// Rounds one unit, and gives the sum of each half. A sum has that of the first two bytes of all quads in its low 16
/// bits, and that of the other two above them.
HWY_INLINE std::array<int32_t, 2> round_unit(const float* numbers, RoundedUnit& unit) {
  constexpr int kVectors = kNarrowKUnit / kLanes;
  // Magnitudes are compared by their bits, among which a NaN is the largest, and so is not lost.
  Ints magnitudes = hn::Zero(kInts);
#pragma GCC unroll 8
  for (int index = 0; index < kVectors; ++index)
    magnitudes = hn::Max(magnitudes, hn::BitCast(kInts, hn::Abs(load(numbers + index * kLanes))));
  const auto largest = std::bit_cast<float>(hn::ReduceMax(kInts, magnitudes));
  constexpr float kTooSmallToInvert = 1e-36f;
  const Vector factor = splat(largest > kTooSmallToInvert ? INT8_MAX / largest : 0);
  unit.scale = std::isfinite(largest) ? largest * (1.0f / INT8_MAX) : NAN;

  Ints sums[2] = {hn::Zero(kInts), hn::Zero(kInts)};
#pragma GCC unroll 8
  for (int index = 0; index < kVectors; ++index) {
    const Ints rounded = hn::NearestInt(hn::Mul(load(numbers + index * kLanes), factor));
    store(hn::DemoteTo(kLanesOf<int8_t>, rounded), unit.bytes.data() + index * kLanes);
    sums[2 * index / kVectors] = hn::Add(sums[2 * index / kVectors], rounded);
  }
  const auto is_upper = hn::TestBit(hn::Iota(kInts, 0), hn::Set(kInts, 2));
  const auto total = [&](Ints sum) HWY_ATTR {
    return hn::ReduceSum(kInts, hn::IfThenElse(is_upper, hn::ShiftLeft<16>(sum), sum));
  };
  return {total(sums[0]), total(sums[1])};
}

template <int Parts, bool SumsInShorts>
void round_row(const float* numbers, int64_t k, int centre, RoundedUnit* units, int64_t stride) {
  for (const float* end = numbers + k; numbers < end; numbers += kNarrowKUnit, units += stride) {
    const std::array<int32_t, 2> halves = round_unit(numbers, *units);
    for (int part = 0; part < Parts; ++part) {
      const uint32_t both = static_cast<uint32_t>(halves[part]) + (Parts == 1 ? halves[1] : 0);
      const int32_t lower = static_cast<int16_t>(both), upper = static_cast<int16_t>((both - lower) >> 16);
      units->sums[part] = static_cast<float>(lower + upper) * units->scale;
      units->corrections[part] = SumsInShorts
                                     ? std::bit_cast<int32_t>(std::array{static_cast<int16_t>(-centre * lower),
                                                                         static_cast<int16_t>(-centre * upper)})
                                     : -centre * (lower + upper);
    }
  }
}

// Each arithmetic gives the exact sum of (code - centre) * activation over `Count` quads, from the `first` on.

#if HWY_ARCH_ARM_A64
struct SignedDots {
  static constexpr bool kSumsInShorts = false;
  static HWY_INLINE Bytes prepare(Bytes codes, Bytes centre) { return hn::Sub(codes, centre); }

  template <int Count>
  static HWY_INLINE Ints dot(const Bytes* quads, const RoundedUnit& unit, int first) {
    Ints sum = hn::Zero(kInts);
#pragma GCC unroll 2
    for (int quad = first; quad < first + Count; quad += 4) {
      asm(PUMICE_ALLOW_DOTS
          "sdot %0.4s, %2.16b, %1.4b[0]\n"
          "sdot %0.4s, %3.16b, %1.4b[1]\n"
          "sdot %0.4s, %4.16b, %1.4b[2]\n"
          "sdot %0.4s, %5.16b, %1.4b[3]"
          : "+&w"(sum.raw)
          : "w"(hn::LoadU(kSignedBytes, &unit.bytes[4 * quad]).raw), "w"(quads[quad].raw), "w"(quads[quad + 1].raw),
            "w"(quads[quad + 2].raw), "w"(quads[quad + 3].raw));
    }
    return sum;
  }
};
#elif HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
/// As a float, because AMD's processors need an arithmetic unit to broadcast an integer from memory.
template <typename Tag>
HWY_INLINE auto broadcast_word(Tag tag, const void* address) {
  float word = 0;
  hwy::CopyBytes<sizeof word>(static_cast<const std::byte*>(address), &word);
  return hn::BitCast(tag, splat(word));
}

HWY_INLINE auto broadcast_quad(const RoundedUnit& unit, int quad) {
  return broadcast_word(kSignedBytes, &unit.bytes[4 * quad]);
}

/// For codes so short that the result is two sums of 16 bits. What is added to those may wrap on the way.
struct ShortSums {
  static constexpr bool kSumsInShorts = true;
  static HWY_INLINE Bytes prepare(Bytes codes, Bytes /*centre*/) { return codes; }

  template <int Count>
  static HWY_INLINE Ints dot(const Bytes* quads, const RoundedUnit& unit, int first) {
    const auto products = [&](int quad) HWY_ATTR {
      return hn::SatWidenMulPairwiseAdd(kShorts, quads[quad], broadcast_quad(unit, quad));
    };
    auto sums = broadcast_word(kShorts, &unit.corrections[first / Count]);
#pragma GCC unroll 8
    for (int quad = first; quad < first + Count; quad += 2) {
      auto two = hn::Add(products(quad), products(quad + 1));
      // Or the compiler makes one long chain of the additions, or starts all multiplies at once and has to spill.
      asm("" : "+v"(two.raw));
      sums = hn::Add(sums, two);
      asm("" : "+v"(sums.raw));
    }
    return hn::WidenMulPairwiseAdd(kInts, sums, hn::Set(kShorts, 1));
  }
};

/// For any codes. With its sign moved to the activation, a weight is at most 128, and two products cannot saturate.
struct MovedSigns {
  static constexpr bool kSumsInShorts = false;
  static HWY_INLINE Bytes prepare(Bytes codes, Bytes centre) { return hn::Sub(codes, centre); }

  template <int Count>
  static HWY_INLINE Ints dot(const Bytes* quads, const RoundedUnit& unit, int first) {
    Ints sum = hn::Zero(kInts);
#pragma GCC unroll 8
    for (int quad = first; quad < first + Count; ++quad) {
      const auto weights = hn::BitCast(kSignedBytes, quads[quad]);
      const auto pairs =
          hn::SatWidenMulPairwiseAdd(kShorts, hn::BitCast(kUnsignedBytes, hn::Abs(weights)),
                                     hn::IfNegativeThenNegOrUndefIfZero(weights, broadcast_quad(unit, quad)));
      sum = hn::Add(sum, hn::WidenMulPairwiseAdd(kInts, pairs, hn::Set(kShorts, 1)));
      asm("" : "+v"(sum.raw));
    }
    return sum;
  }
};

struct VnniDots {
  static constexpr bool kSumsInShorts = false;
  static HWY_INLINE Bytes prepare(Bytes codes, Bytes /*centre*/) { return codes; }

  template <int Count>
  static HWY_INLINE Ints dot(const Bytes* quads, const RoundedUnit& unit, int first) {
    Vector sum = broadcast_word(kFloats, &unit.corrections[first / Count]);
#pragma GCC unroll 8
    for (int quad = first; quad < first + Count; ++quad) {
      sum = VnniBytes::multiply_add(hn::BitCast(kFloats, quads[quad]), hn::BitCast(kFloats, broadcast_quad(unit, quad)),
                                    sum);
    }
    return hn::BitCast(kInts, sum);
  }
};
#endif

/// Adds the products of one unit, in one vector of columns, to the totals of all rows.
template <typename Arithmetic, int Parts, bool HasOffsets>
HWY_INLINE void add_unit(const Bytes* quads, const BlockParameters& parameters, int64_t place, const RoundedUnit* rows,
                         const RoundedUnit* end, float* totals, int64_t stride) {
  constexpr int kCount = kQuadsPerUnit / Parts;
  Vector scales[Parts], offsets[Parts];
#pragma GCC unroll 2
  for (int part = 0; part < Parts; ++part) {
    scales[part] = load(parameters.scales + place + part * kPanelWidth);
    if constexpr (HasOffsets) offsets[part] = load(parameters.offsets + place + part * kPanelWidth);
  }
  do {
    const Vector scale = splat(rows->scale);
    Vector total = load(totals);
#pragma GCC unroll 2
    for (int part = 0; part < Parts; ++part) {
      if constexpr (HasOffsets) total = hn::MulAdd(splat(rows->sums[part]), offsets[part], total);
      const Vector dot = hn::ConvertTo(kFloats, Arithmetic::template dot<kCount>(quads, *rows, part * kCount));
      total = hn::MulAdd(dot, hn::Mul(scale, scales[part]), total);
    }
    store(total, totals);
    totals += stride;
  } while (++rows < end);
}

template <typename Arithmetic, int Parts, typename Layout>
void multiply_rounded(const NarrowPanel& panel, const RoundedProduct& arguments) {
  const RoundedProduct product = arguments;
  const CodeFormat& format = *panel.format;
  const int64_t width = panel.width;
  const Offsets wanted = {Offsets::Kind::kAfterScale, static_cast<float>(format.centre)};
  const bool has_offsets = format.has_minima || panel.byte_zero_points != nullptr || format.zero_point != wanted.centre;
  const Bytes centre = hn::Set(kUnsignedBytes, format.centre);
  for (int64_t row = 0; row < product.rows; ++row) {
    for (int64_t column = 0; column < width; column += kLanes)
      store(hn::Zero(kFloats), product.sums + row * product.stride + column);
  }

  BlockParameters parameters;
  Layout codes(panel, 0);
  const RoundedUnit* rows = product.units;
  for (int64_t begin = 0; begin < product.k; begin += kSuperblock) {
    const int64_t end = std::min(product.k, begin + kSuperblock);
    read_parameters(panel, begin, end, kNarrowKUnit / Parts, has_offsets ? wanted : Offsets{}, parameters);
    for (int64_t k = begin, place = 0; k < end; k += kNarrowKUnit, place += Parts * kPanelWidth, codes.advance()) {
      const RoundedUnit* first = std::exchange(rows, rows + product.rows);
      for (int64_t column = 0; column < width; column += kLanes) {
        Bytes quads[kQuadsPerUnit];
#pragma GCC unroll 8
        for (int quad = 0; quad < kQuadsPerUnit; ++quad)
          quads[quad] = Arithmetic::prepare(codes.get(column, quad), centre);
        float* totals = product.sums + column;
        if (has_offsets) {
          add_unit<Arithmetic, Parts, true>(quads, parameters, place + column, first, rows, totals, product.stride);
        } else {
          add_unit<Arithmetic, Parts, false>(quads, parameters, place + column, first, rows, totals, product.stride);
        }
      }
    }
  }
}

template <typename Arithmetic, int Parts, typename Layout>
constexpr RoundedKernels kRoundedKernels = {round_row<Parts, Arithmetic::kSumsInShorts>,
                                            multiply_rounded<Arithmetic, Parts, Layout>};

/// `Short` is the arithmetic for parts whose length times the centre is at most 512, and `Long` that for the rest. A
/// kernel of two parts takes any blocks, and those of one part are for the formats that matter most.
template <typename Short, typename Long>
const RoundedKernels* find_rounded_kernels(const CodeFormat& format) {
  const bool has_whole_units = format.part() == kNarrowKUnit;
  if (format.has_levels || format.bits == 8) {
    if (!has_whole_units) return nullptr;
    if (!format.has_levels) return &kRoundedKernels<Long, 1, Codes<8>>;
    return format.centre <= 16 ? &kRoundedKernels<Short, 1, Codes<4, 0, true>>
                               : &kRoundedKernels<Long, 1, Codes<4, 0, true>>;
  }
  if (format.bits == 2)
    return format.high_bits == 0 ? &kRoundedKernels<Short, 2, Codes<2>> : &kRoundedKernels<Short, 2, Codes<2, 1>>;
  if (format.high_bits == 2) return &kRoundedKernels<Short, 2, Codes<4, 2>>;
  if (format.high_bits == 1) return has_whole_units ? &kRoundedKernels<Short, 1, Codes<4, 1>> : nullptr;
  return has_whole_units ? &kRoundedKernels<Short, 1, Codes<4>> : &kRoundedKernels<Short, 2, Codes<4>>;
}

/// Without instructions that multiply bytes, floats are as fast.
inline const RoundedKernels* find_no_rounded_kernels(const CodeFormat& /*format*/) { return nullptr; }

}  // namespace pumice::cpu::HWY_NAMESPACE

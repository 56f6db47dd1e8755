// Vector loops for the conversions to and from f32. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

template <typename Integer>
HWY_INLINE Vector from_integer(VectorOf<Integer> x) {
  if constexpr (sizeof(Integer) == sizeof(float)) {
    return hn::ConvertTo(kFloats, x);
  } else {
    return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, x));
  }
}

template <typename Integer>
HWY_INLINE VectorOf<Integer> to_integer(Vector x) {
  const auto saturated = hn::ConvertTo(kInts, hn::IfThenZeroElse(hn::IsNaN(x), x));
  if constexpr (sizeof(Integer) == sizeof(float)) {
    return saturated;
  } else {
    return hn::DemoteTo(kLanesOf<Integer>, saturated);
  }
}

HWY_INLINE Vector from_bf16(VectorOf<uint16_t> bits) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
}

/// Whether instructions convert f16. Without them, Highway's conversions know no infinity or NaN, and
/// take those for numbers that are too large.
constexpr bool kConvertsF16 = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_ARCH_ARM_A64;
#if HWY_ARCH_ARM_A64
static_assert(HWY_NEON_HAVE_F16C, "every 64-bit Arm processor converts f16, but this compiler lacks the type");
#endif

HWY_INLINE Vector from_f16(VectorOf<uint16_t> bits) {
  const Vector widened = hn::PromoteTo(kFloats, hn::BitCast(kLanesOf<hwy::float16_t>, bits));
  if constexpr (kConvertsF16) return widened;
  return hn::IfThenElse(hn::Gt(hn::Abs(widened), splat(65504)), hn::Or(widened, splat(kInfinity)), widened);
}
HWY_INLINE VectorOf<uint16_t> to_f16(Vector x) {
  return hn::BitCast(kLanesOf<uint16_t>, hn::DemoteTo(kLanesOf<hwy::float16_t>, x));
}

inline Loop find_conversion(DType from, DType to) {
  if (from == DType::kF32 && to == DType::kF16 && kConvertsF16) return map_block<to_f16, uint16_t, float>;
  if (from == DType::kF32 && to == DType::kU8) return map_block<to_integer<uint8_t>, uint8_t, float>;
  if (from == DType::kF32 && to == DType::kI8) return map_block<to_integer<int8_t>, int8_t, float>;
  if (from == DType::kF32 && to == DType::kI32) return map_block<to_integer<int32_t>, int32_t, float>;
  if (to != DType::kF32) return nullptr;
  if (from == DType::kF16 && kConvertsF16) return map_block<from_f16, float, uint16_t>;
  if (from == DType::kBF16) return map_block<from_bf16, float, uint16_t>;
  if (from == DType::kBool || from == DType::kU8) return map_block<from_integer<uint8_t>, float, uint8_t>;
  if (from == DType::kI8) return map_block<from_integer<int8_t>, float, int8_t>;
  if (from == DType::kI32) return map_block<from_integer<int32_t>, float, int32_t>;
  return nullptr;
}

}  // namespace pumice::cpu::HWY_NAMESPACE

// Finding the next of the few elements that pass a bar. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

template <typename T, typename Passes>
HWY_INLINE int64_t find_first(const T* elements, int64_t count, const Passes& passes) {
  int64_t at = 0;
  for (; at + 4 * kLanes <= count; at += 4 * kLanes) {
    const auto part = [&](int64_t index) HWY_ATTR { return passes(load(elements + at + index * kLanes)); };
    if (!hn::AllFalse(kLanesOf<T>, hn::Or(hn::Or(part(0), part(1)), hn::Or(part(2), part(3))))) break;
  }
  for (; at < count; at += kLanes) {
    // Under a sanitizer, FindFirstTrue has an assertion that needs Highway's library, which is not linked.
    const uint64_t lanes = hn::BitsFromMask(kLanesOf<T>, passes(load(elements + at, std::min(kLanes, count - at))));
    if (lanes != 0) return std::min(at + std::countr_zero(lanes), count);  // the zeros beyond the end may pass
  }
  return count;
}

inline int64_t find_above(const float* numbers, int64_t count, float bar) {
  return find_first(numbers, count, [bar](Vector x) HWY_ATTR { return hn::Not(hn::Le(x, splat(bar))); });
}

inline int64_t find_at_most(const uint32_t* keys, int64_t count, uint32_t bar) {
  return find_first(keys, count, [bar](VectorOf<uint32_t> x) HWY_ATTR { return hn::Le(x, hn::Set(kWords, bar)); });
}

}  // namespace pumice::cpu::HWY_NAMESPACE

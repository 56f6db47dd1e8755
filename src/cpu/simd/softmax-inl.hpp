// Attention's running softmax. Each query has a lane, so nothing is summed across a vector. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

/// exp(x) for x up to 0. Its error grows with x, as that of x itself does. Weights too small to matter are 0, so that
/// products with the others are seldom subnormal, which is slow.
HWY_INLINE Vector weight_of(Vector x) {
  const Vector exponent = hn::Mul(x, splat(kLog2E)), cutoff = splat(-100);
  return hn::IfThenZeroElse(hn::Lt(exponent, cutoff), bounded_exp2(at_least(exponent, cutoff)));
}

template <typename T>
HWY_INLINE VectorOf<T> for_queries(const Operand& operand, int64_t key, int64_t query) {
  const T* line = operand.line<T>(key);
  return operand.is_splat ? hn::Set(kLanesOf<T>, *line) : load(line + query);
}

HWY_INLINE Vector score_of(const SoftmaxStep& step, Vector product, int64_t key, int64_t query) {
  const Vector bias = for_queries<float>(step.bias, key, query);
  if (step.mask.data == nullptr) return hn::MulAdd(product, splat(step.scale), bias);
  const Vector scaled = hn::Mul(product, splat(step.scale));
  return hn::Add(select(for_queries<uint8_t>(step.mask, key, query), scaled, splat(step.fill)), bias);
}

inline void softmax_step(const SoftmaxStep& arguments) {
  const SoftmaxStep step = arguments;
  for (int64_t query = 0; query < step.queries; query += kLanes) {
    // The maximum may miss a NaN, which reaches the sum all the same.
    const Vector earlier = load(step.maxima + query);
    Vector largest = earlier;
    for (int64_t key = 0; key < step.keys; ++key) {
      float* place = step.scores + key * kPanelWidth + query;
      const Vector score = score_of(step, load(place), key, query);
      store(score, place);
      largest = hn::Max(score, largest);
    }
    store(largest, step.maxima + query);

    Vector sum = hn::Zero(kFloats);
    for (int64_t key = 0; key < step.keys; ++key) {
      float* place = step.scores + key * kPanelWidth + query;
      const Vector weight = weight_of(hn::Sub(load(place), largest));
      store(weight, place);
      sum = hn::Add(sum, weight);
    }

    const Vector correction = weight_of(hn::Sub(earlier, largest));
    store(hn::MulAdd(load(step.sums + query), correction, sum), step.sums + query);
    for (int64_t row = 0; row < step.result_rows; ++row) {
      float* results = step.results + row * kPanelWidth + query;
      store(hn::Mul(load(results), correction), results);
    }
  }
}

}  // namespace pumice::cpu::HWY_NAMESPACE

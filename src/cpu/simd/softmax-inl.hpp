// Attention's online softmax. Each query has a lane, so nothing is summed across a vector. Part of simd.cpp.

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

/// Turns the products of one vector of queries into scores, and gives the largest of those and `largest`. That may miss
/// a NaN, which reaches the sum all the same.
template <bool HasMask, bool HasBounds>
HWY_INLINE Vector write_scores(const SoftmaxStep& step, int64_t query, Vector largest) {
  const auto adds_bias_to_fill = hn::FirstN(kFloats, step.bias_first ? 0 : kLanes);
  for (int64_t key = 0; key < step.keys; ++key) {
    float* place = step.scores + key * kPanelWidth + query;
    const Vector bias = for_queries<float>(step.bias, key, query);
    const Vector hidden = hn::Add(splat(step.fill), hn::IfThenElseZero(adds_bias_to_fill, bias));
    Vector score = hn::MulAdd(load(place), splat(step.scale), bias);
    if (HasMask) score = select(for_queries<uint8_t>(step.mask, key, query), score, hidden);
    if (HasBounds) {
      const auto index = hn::Set(kInts, static_cast<int32_t>(step.block_start + key));
      const auto is_seen =
          hn::AndNot(hn::Lt(index, load(step.first_keys + query)), hn::Lt(index, load(step.key_ends + query)));
      score = hn::IfThenElse(hn::RebindMask(kFloats, is_seen), score, hidden);
    }
    store(score, place);
    largest = hn::Max(score, largest);
  }
  return largest;
}

template <bool HasMask>
HWY_INLINE Vector write_scores(const SoftmaxStep& step, int64_t query, Vector largest) {
  return step.first_keys != nullptr ? write_scores<HasMask, true>(step, query, largest)
                                    : write_scores<HasMask, false>(step, query, largest);
}

/// Does all of the soft cap but its last multiplication, which takes the place of the scale.
inline HWY_NOINLINE void apply_soft_cap(const SoftmaxStep& step) {
  const Vector factor = splat(step.scale / step.softcap);
  for (int64_t key = 0; key < step.keys; ++key) {
    float* row = step.scores + key * kPanelWidth;
    for (int64_t query = 0; query < step.queries; query += kLanes)
      store(tanh(hn::Mul(load(row + query), factor)), row + query);
  }
}

inline void softmax_step(const SoftmaxStep& arguments) {
  SoftmaxStep step = arguments;
  if (step.softcap > 0) {
    apply_soft_cap(arguments);
    step.scale = step.softcap;
  }
  for (int64_t query = 0; query < step.queries; query += kLanes) {
    const Vector earlier = load(step.maxima + query);
    const Vector largest = step.mask.data != nullptr ? write_scores<true>(step, query, earlier)
                                                     : write_scores<false>(step, query, earlier);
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

// The two halves of a recurrent layer's step: a vector times a matrix, and the activations. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

/// Adds the next `Rows` rows of the matrix at a time, so that it is read in the order that it lies in.
template <int Rows>
HWY_INLINE void add_scaled_rows(const VectorProduct& product, int64_t& first) {
  for (; first + Rows <= product.k; first += Rows) {
    const float* matrix = product.matrix + first * product.stride;
    const float* earlier = first == 0 ? product.bias : product.out;
    Vector factors[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) factors[row] = splat(product.vector[first + row]);
    const auto add = [&](int64_t column, int64_t count) HWY_ATTR __attribute__((always_inline)) {
      Vector sum = load(earlier + column, count);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row)
        sum = hn::MulAdd(factors[row], load(matrix + row * product.stride + column, count), sum);
      store(sum, product.out + column, count);
    };
    int64_t column = 0;
    for (; column + kLanes <= product.columns; column += kLanes) add(column, kLanes);
    if (column < product.columns) add(column, product.columns - column);
  }
}

inline void multiply_vector(const VectorProduct& given) {
  const VectorProduct product = given;
  int64_t first = 0;
  add_scaled_rows<8>(product, first);
  add_scaled_rows<1>(product, first);
}

HWY_INLINE Vector sigmoid(Vector x) { return hn::Div(splat(1), hn::Add(splat(1), exp(hn::Neg(x)))); }

inline void advance_cell(const CellStep& given) {
  using enum CellStep::Kind;
  const CellStep step = given;
  for (int64_t at = 0; at < step.size; at += kLanes) {
    const int64_t count = std::min(kLanes, step.size - at);
    Vector inputs[4], sums[4];
    const int gates = step.kind == kLstm ? 4 : step.kind == kElman ? 1 : step.kind == kGruReset ? 2 : 3;
#pragma GCC unroll 4
    for (int gate = 0; gate < 4; ++gate) {
      inputs[gate] = gate < gates ? load(step.inputs + gate * step.size + at, count) : splat(0);
      sums[gate] = gate < gates ? load(step.sums + gate * step.size + at, count) : splat(0);
    }
    Vector hidden = load(step.hidden + at, count);
    if (step.kind == kGruReset) {
      store(hn::Mul(sigmoid(hn::Add(inputs[1], sums[1])), hidden), step.second + at, count);
      continue;
    }
    if (step.kind == kLstm) {
      const Vector added = hn::Mul(sigmoid(hn::Add(inputs[0], sums[0])), tanh(hn::Add(inputs[3], sums[3])));
      const Vector memory = hn::MulAdd(sigmoid(hn::Add(inputs[2], sums[2])), load(step.second + at, count), added);
      store(memory, step.second + at, count);
      hidden = hn::Mul(sigmoid(hn::Add(inputs[1], sums[1])), tanh(memory));
    } else if (step.kind == kElman) {
      hidden = tanh(hn::Add(inputs[0], sums[0]));
    } else {
      const Vector update = sigmoid(hn::Add(inputs[0], sums[0]));
      const Vector recalled = step.kind == kGru ? sums[2] : hn::Mul(sigmoid(hn::Add(inputs[1], sums[1])), sums[2]);
      hidden = hn::MulAdd(hn::Sub(splat(1), update), tanh(hn::Add(inputs[2], recalled)), hn::Mul(update, hidden));
    }
    store(hidden, step.hidden + at, count);
    store(hidden, step.output + at, count);
  }
}

}  // namespace pumice::cpu::HWY_NAMESPACE

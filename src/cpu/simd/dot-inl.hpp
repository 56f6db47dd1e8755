// Dot products, with K in the lanes. Part of simd.cpp.

namespace pumice::cpu::HWY_NAMESPACE {

template <int Rows>
HWY_INLINE void add_products(const DotProducts& products, int64_t first, int64_t index, int64_t count, Vector* sums) {
  const Vector factors = load(products.vector + index, count);
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
    sums[row] =
        hn::MulAdd(factors, load(products.matrix + products.row_offsets[first + row] + index, count), sums[row]);
  }
}

template <int Rows>
HWY_INLINE void dot_rows(const DotProducts& products, int64_t& first) {
  for (; first + Rows <= products.rows; first += Rows) {
    Vector sums[Rows];
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) sums[row] = hn::Zero(kFloats);
    int64_t index = 0;
    for (; index + kLanes <= products.k; index += kLanes) add_products<Rows>(products, first, index, kLanes, sums);
    if (index < products.k) add_products<Rows>(products, first, index, products.k - index, sums);
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row)
      products.out[(first + row) * products.out_stride] = hn::ReduceSum(kFloats, sums[row]);
  }
}

inline void dot_products(const DotProducts& products) {
  int64_t first = 0;
  dot_rows<4>(products, first);
  dot_rows<1>(products, first);
}

}  // namespace pumice::cpu::HWY_NAMESPACE

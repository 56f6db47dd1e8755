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

/// The sums across four vectors, which share their shuffles.
template <typename Tag>
HWY_INLINE auto sum_each(Tag tag, const hn::Vec<Tag>* vectors) {
  if constexpr (hn::MaxLanes(tag) > 4) {
    const hn::Half<Tag> half;
    hn::Vec<decltype(half)> folded[4];
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index)
      folded[index] = hn::Add(hn::LowerHalf(half, vectors[index]), hn::UpperHalf(half, vectors[index]));
    return sum_each(half, folded);
  } else {
    const auto fold = [tag](auto a, auto b) { return hn::Add(hn::ConcatEven(tag, b, a), hn::ConcatOdd(tag, b, a)); };
    return fold(fold(vectors[0], vectors[1]), fold(vectors[2], vectors[3]));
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
    if constexpr (Rows == 4) {
      if (products.out_stride == 1) {
        hn::StoreU(sum_each(kFloats, sums), hn::FixedTag<float, 4>(), products.out + first);
        continue;
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row)
      products.out[(first + row) * products.out_stride] = hn::ReduceSum(kFloats, sums[row]);
  }
}

inline void dot_products(const DotProducts& arguments) {
  const DotProducts products = arguments;
  int64_t first = 0;
  dot_rows<4>(products, first);
  dot_rows<1>(products, first);
}

}  // namespace pumice::cpu::HWY_NAMESPACE

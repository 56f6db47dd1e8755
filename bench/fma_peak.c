// The f32 multiply-adds that one core can do from registers. bench/cpu.py builds it for the machine that it runs on.
#if defined(__AVX512F__)
enum { kLanes = 16, kChains = 24 };
#elif defined(__AVX__)
enum { kLanes = 8, kChains = 12 };
#else
enum { kLanes = 4, kChains = 24 };
#endif

typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));

volatile Vector opaque;

// Returns the operations done, with a multiply-add counted as two.
double multiply_and_add(long rounds) {
  const Vector factor = opaque;
  const Vector term = opaque;
  Vector sums[kChains];
#pragma GCC unroll 24
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = opaque;
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = sums[chain] * factor + term;
  }
#pragma GCC unroll 24
  for (int chain = 0; chain < kChains; ++chain) opaque = sums[chain];
  return 2.0 * kLanes * kChains * (double)rounds;
}

// A kernel that only draws a buffer into the device's last-level cache.
#include "gpu/prefetch.hpp"

#include "gpu/emit/spirv.hpp"
#include "gpu/lang/kernel.hpp"

namespace pumice::gpu {

plan::Prefetcher make_prefetcher(const Target& target) {
  constexpr int kThreads = 128;
  constexpr int kTouches = 8;
  constexpr int kWordsPerSector = 8;  // the least that a cache fetches
  Kernel k(kThreads);
  const Memory words = k.buffer(0, Type::kU32);
  Expr mixed = 0;
  for (int i = 0; i < kTouches; ++i)
    mixed = mixed ^ words[((k.group(0) * kTouches + i) * kThreads + k.thread()) * kWordsPerSector];
  // Drivers drop loads that nothing depends on, volatile ones too.
  constexpr uint32_t kRare = 0x7FFE7FFD;
  k.when(mixed == kRare, [&] { k.buffer(1, Type::kU32).update(Op::kAtomicOr, 0, mixed); });
  return {{"prefetch", hal::SpirvKernel{emit_spirv(k.ir(), target), 2}},
          sizeof(uint32_t) * kThreads * kTouches * kWordsPerSector};
}

}  // namespace pumice::gpu

// Which vector instructions this processor runs.
#include "base/instruction_sets.hpp"

#include <cstddef>
#include <cstdint>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pumice {
namespace {

template <typename... Positions>
constexpr bool has_bits(uint64_t word, Positions... positions) {
  return ((word >> positions & 1) && ...);
}

#ifdef __x86_64__

struct CpuidLeaf {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

/// Zeros for a leaf that the processor lacks.
CpuidLeaf cpuid(unsigned leaf, unsigned subleaf = 0) {
  CpuidLeaf words;
  __get_cpuid_count(leaf, subleaf, &words.eax, &words.ebx, &words.ecx, &words.edx);
  return words;
}

/// The register XCR0, which has a bit for each group of registers that the operating system saves.
uint32_t saved_registers() {
  uint32_t low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

void add_extensions(std::vector<InstructionSet>& sets) {
  constexpr int kFma = 12, kOsxsave = 27, kAvx = 28, kF16c = 29;                                // leaf 1, ECX
  constexpr int kBmi = 3, kAvx2 = 5, kBmi2 = 8;                                                 // leaf 7, EBX
  constexpr int kAvx512F = 16, kAvx512Dq = 17, kAvx512Cd = 28, kAvx512Bw = 30, kAvx512Vl = 31;  // the same
  constexpr int kAvx512Vnni = 11;                                                               // leaf 7, ECX
  constexpr int kAvxVnni = 4, kAvx512Bf16 = 5;                                                  // leaf 7.1, EAX
  constexpr int kXmm = 1, kYmm = 2, kMasks = 5, kZmmUpperHalves = 6, kZmm16To31 = 7;            // XCR0

  if (!has_bits(cpuid(1).ecx, kFma, kOsxsave, kAvx, kF16c)) return;
  const uint32_t saved = saved_registers();
  const CpuidLeaf extended = cpuid(7);
  const CpuidLeaf newest = extended.eax >= 1 ? cpuid(7, 1) : CpuidLeaf();

  if (!has_bits(saved, kXmm, kYmm) || !has_bits(extended.ebx, kBmi, kAvx2, kBmi2)) return;
  sets.push_back(InstructionSet::kAvx2);
  if (has_bits(newest.eax, kAvxVnni)) sets.push_back(InstructionSet::kAvx2Vnni);
  if (!has_bits(saved, kMasks, kZmmUpperHalves, kZmm16To31)) return;
  if (!has_bits(extended.ebx, kAvx512F, kAvx512Dq, kAvx512Cd, kAvx512Bw, kAvx512Vl)) return;
  sets.push_back(InstructionSet::kAvx512);
  if (!has_bits(extended.ecx, kAvx512Vnni)) return;
  sets.push_back(InstructionSet::kAvx512Vnni);
  if (has_bits(newest.eax, kAvx512Bf16)) sets.push_back(InstructionSet::kAvx512Bf16);
}

#elif defined(__aarch64__)

#ifdef __APPLE__
bool has_dot_products() { return true; }  // since the M1
bool has_i8mm() {
  int answer = 0;
  size_t bytes = sizeof(answer);
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &answer, &bytes, nullptr, 0) == 0 && answer != 0;
}
#else
// The bits of HWCAP_ASIMDDP and HWCAP2_I8MM, which the headers of glibc 2.28 do not both name.
bool has_dot_products() { return has_bits(getauxval(AT_HWCAP), 20); }
bool has_i8mm() { return has_bits(getauxval(AT_HWCAP2), 13); }
#endif

void add_extensions(std::vector<InstructionSet>& sets) {
  sets.push_back(InstructionSet::kNeon);
  if (!has_dot_products()) return;
  sets.push_back(InstructionSet::kNeonDot);
  if (has_i8mm()) sets.push_back(InstructionSet::kNeonI8mm);
}

#else

void add_extensions(std::vector<InstructionSet>& /*sets*/) {}

#endif

}  // namespace

std::vector<InstructionSet> find_instruction_sets() {
  std::vector<InstructionSet> sets = {InstructionSet::kBaseline};
  add_extensions(sets);
  return sets;
}

}  // namespace pumice

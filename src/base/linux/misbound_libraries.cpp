// Reads the relocations of loaded libraries, to see which of them the dynamic linker has bound to another version.
#include <link.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "base/shared_library.hpp"

namespace pumice {
namespace {

template <typename T>
const T* at(uintptr_t address) {
  return reinterpret_cast<const T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

struct Library {
  uintptr_t base = 0;
  std::span<const ElfW(Phdr)> segments;

  bool holds(uintptr_t address) const {
    return std::ranges::any_of(segments, [&](const ElfW(Phdr) & segment) {
      return segment.p_type == PT_LOAD && address - base - segment.p_vaddr < segment.p_memsz;
    });
  }

  // An entry of the dynamic section, or 0.
  uintptr_t entry(ElfW(Sxword) tag) const {
    const auto section = std::ranges::find(segments, ElfW(Word){PT_DYNAMIC}, &ElfW(Phdr)::p_type);
    for (const auto* next = at<ElfW(Dyn)>(base + section->p_vaddr); next->d_tag != DT_NULL; ++next) {
      if (next->d_tag == tag) return next->d_un.d_val;
    }
    return 0;
  }

  // Some C libraries add the base to such entries as they load, and some do not.
  template <typename T>
  const T* table(ElfW(Sxword) tag) const {
    return at<T>(holds(entry(tag)) ? entry(tag) : base + entry(tag));
  }

  // Whether a symbol that this library defines itself, with `part` in its name, was found in `other`.
  bool is_bound_to(const Library& other, std::string_view part) const {
    const auto* symbols = table<ElfW(Sym)>(DT_SYMTAB);
    const char* names = table<char>(DT_STRTAB);
    const std::span relocations(table<ElfW(Rela)>(DT_RELA), entry(DT_RELASZ) / sizeof(ElfW(Rela)));
    return std::ranges::any_of(relocations, [&](const ElfW(Rela) & relocation) {
      const ElfW(Sym) & symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (symbol.st_shndx == SHN_UNDEF) return false;
      uintptr_t bound = 0;
      std::memcpy(&bound, at<char>(base + relocation.r_offset), sizeof bound);
      return other.holds(bound) && contains(names + symbol.st_name, part);
    });
  }
};

}  // namespace

int count_misbound_libraries(const std::vector<std::string_view>& file_parts, std::string_view symbol_part) {
  struct Search {
    std::span<const std::string_view> file_parts;
    std::string_view symbol_part;
    std::vector<Library> earlier = {};
    int count = 0;
  } search{file_parts, symbol_part};
  // No library is unloaded while this runs.
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* context) {
        auto& [files, symbol, earlier, count] = *static_cast<Search*>(context);
        if (std::ranges::none_of(files, [&](std::string_view part) { return contains(info->dlpi_name, part); }))
          return 0;
        const Library library{info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}};
        for (const Library& other : earlier) count += library.is_bound_to(other, symbol) ? 1 : 0;
        earlier.push_back(library);
        return 0;
      },
      &search);
  return search.count;
}

}  // namespace pumice

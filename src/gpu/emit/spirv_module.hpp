// The sections of a SPIR-V module, and the sharing of its types and constants.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <spirv/unified1/spirv.hpp11>
#include <string_view>
#include <type_traits>
#include <vector>

namespace pumice::gpu {

/// An id, a literal or an enumerant.
struct Word {
  template <typename T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  Word(T value) : value(static_cast<uint32_t>(value)) {}  // NOLINT(google-explicit-constructor)
  auto operator<=>(const Word&) const = default;
  uint32_t value;
};

using Words = std::vector<Word>;

/// `before`, then `text` as a literal string.
Words with_string(Words before, std::string_view text);

class SpirvModule {
 public:
  /// In the order that the specification lays them out.
  enum class Section : uint8_t { kCapabilities, kExtensions, kHeader, kDecorations, kGlobals, kLocals, kCode };

  uint32_t new_id() { return next_id_++; }
  void add(Section section, spv::Op op, const Words& operands);

  void require(spv::Capability capability, std::string_view extension = {});
  void decorate(uint32_t id, spv::Decoration decoration, Words operands = {});

  uint32_t type(spv::Op op, Words operands);
  uint32_t constant(uint32_t type, spv::Op op, Words operands);
  /// An instruction of the function's code that has a result.
  uint32_t compute(uint32_t type, spv::Op op, Words operands);

  std::vector<uint32_t> finish() const;

 private:
  uint32_t next_id_ = 1;
  std::map<Section, std::vector<uint32_t>> sections_;
  std::set<spv::Capability> capabilities_;
  std::set<std::string_view> extensions_;
  std::map<std::pair<spv::Op, Words>, uint32_t> declared_;
};

}  // namespace pumice::gpu

// The sections of a SPIR-V module, and the sharing of its types and constants.
#include "gpu/emit/spirv_module.hpp"

#include <cstring>

namespace pumice::gpu {
namespace {

constexpr uint32_t kVersion = 0x00010300;  // 1.3, the newest that Vulkan 1.1 takes

}  // namespace

Words with_string(Words before, std::string_view text) {
  std::vector<uint32_t> padded(text.size() / 4 + 1);
  std::memcpy(padded.data(), text.data(), text.size());
  before.insert(before.end(), padded.begin(), padded.end());
  return before;
}

void SpirvModule::add(Section section, spv::Op op, const Words& operands) {
  std::vector<uint32_t>& words = sections_[section];
  words.push_back(static_cast<uint32_t>(operands.size() + 1) << spv::WordCountShift | static_cast<uint32_t>(op));
  for (const Word operand : operands) words.push_back(operand.value);
}

void SpirvModule::require(spv::Capability capability, std::string_view extension) {
  if (capabilities_.insert(capability).second) add(Section::kCapabilities, spv::Op::OpCapability, {capability});
  if (!extension.empty() && extensions_.insert(extension).second)
    add(Section::kExtensions, spv::Op::OpExtension, with_string({}, extension));
}

void SpirvModule::decorate(uint32_t id, spv::Decoration decoration, Words operands) {
  operands.insert(operands.begin(), {id, decoration});
  add(Section::kDecorations, spv::Op::OpDecorate, operands);
}

uint32_t SpirvModule::type(spv::Op op, Words operands) {
  const auto [entry, is_new] = declared_.try_emplace({op, operands}, next_id_);
  if (is_new) {
    operands.insert(operands.begin(), new_id());
    add(Section::kGlobals, op, operands);
  }
  return entry->second;
}

uint32_t SpirvModule::constant(uint32_t type, spv::Op op, Words operands) {
  operands.insert(operands.begin(), type);
  const auto [entry, is_new] = declared_.try_emplace({op, operands}, next_id_);
  if (is_new) {
    operands.insert(operands.begin() + 1, new_id());
    add(Section::kGlobals, op, operands);
  }
  return entry->second;
}

uint32_t SpirvModule::compute(uint32_t type, spv::Op op, Words operands) {
  const uint32_t id = new_id();
  operands.insert(operands.begin(), {type, id});
  add(Section::kCode, op, operands);
  return id;
}

std::vector<uint32_t> SpirvModule::finish() const {
  std::vector<uint32_t> words{spv::MagicNumber, kVersion, 0, next_id_, 0};
  for (const auto& [section, content] : sections_) words.insert(words.end(), content.begin(), content.end());
  return words;
}

}  // namespace pumice::gpu

// Makes a shader able to start at any workgroup of its grid.
#include "hal/vulkan/first_workgroup.hpp"

#include <map>
#include <spirv/unified1/spirv.hpp11>

namespace pumice::hal::vulkan {

std::vector<uint32_t> add_first_workgroup(std::span<const uint32_t> shader) {
  using enum spv::Op;
  constexpr size_t kHeaderWords = 5;
  constexpr size_t kIdBound = 3;  // the word of the header that every id is below
  constexpr auto kPushConstant = spv::StorageClass::PushConstant;

  std::vector<uint32_t> words(shader.begin(), shader.begin() + kHeaderWords);
  const auto new_id = [&] { return words[kIdBound]++; };
  const auto add = [&](spv::Op op, auto... operands) {
    const auto head = static_cast<uint32_t>(1 + sizeof...(operands)) << spv::WordCountShift | static_cast<uint32_t>(op);
    words.insert(words.end(), {head, static_cast<uint32_t>(operands)...});
  };
  const uint32_t block_type = new_id();
  const uint32_t block_pointer = new_id();
  const uint32_t member_pointer = new_id();
  const uint32_t block = new_id();
  const uint32_t zero = new_id();
  uint32_t workgroup_id = 0;
  std::map<uint32_t, uint32_t> inner_types;  // of vectors and pointers

  for (std::span<const uint32_t> rest = shader.subspan(kHeaderWords); !rest.empty();) {
    const std::span<const uint32_t> instruction = rest.first(rest[0] >> spv::WordCountShift);
    rest = rest.subspan(instruction.size());
    const auto op = static_cast<spv::Op>(instruction[0] & spv::OpCodeMask);
    if (op == OpLoad && instruction[3] == workgroup_id) {
      const uint32_t type = instruction[1];
      const uint32_t own = new_id();
      const uint32_t member = new_id();
      const uint32_t first = new_id();
      add(OpLoad, type, own, workgroup_id);
      add(OpAccessChain, member_pointer, member, block, zero);
      add(OpLoad, type, first, member);
      add(OpIAdd, type, instruction[2], own, first);
      continue;
    }
    words.insert(words.end(), instruction.begin(), instruction.end());
    if (op == OpTypeVector) inner_types[instruction[1]] = instruction[2];
    if (op == OpTypePointer) inner_types[instruction[1]] = instruction[3];
    if (op == OpDecorate && instruction[2] == static_cast<uint32_t>(spv::Decoration::BuiltIn) &&
        instruction[3] == static_cast<uint32_t>(spv::BuiltIn::WorkgroupId)) {
      workgroup_id = instruction[1];
      add(OpDecorate, block_type, spv::Decoration::Block);
      add(OpMemberDecorate, block_type, 0, spv::Decoration::Offset, 0);
    }
    if (op == OpVariable && instruction[2] == workgroup_id) {
      const uint32_t vector_type = inner_types.at(instruction[1]);
      add(OpConstant, inner_types.at(vector_type), zero, 0);
      add(OpTypeStruct, block_type, vector_type);
      add(OpTypePointer, block_pointer, kPushConstant, block_type);
      add(OpTypePointer, member_pointer, kPushConstant, vector_type);
      add(OpVariable, block_pointer, block, kPushConstant);
    }
  }
  return words;
}

}  // namespace pumice::hal::vulkan

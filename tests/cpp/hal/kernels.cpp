// Small kernels for testing drivers, and helpers to run them.
#include "kernels.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <stdexcept>

namespace pumice::hal::testing {
namespace {

constexpr const char* kAdd = R"(
  OpCapability Shader
  OpMemoryModel Logical GLSL450
  OpEntryPoint GLCompute %main "main" %thread
  OpExecutionMode %main LocalSize 64 1 1
  OpDecorate %thread BuiltIn GlobalInvocationId
  OpDecorate %words ArrayStride 4
  OpDecorate %block Block
  OpMemberDecorate %block 0 Offset 0
  OpDecorate %left DescriptorSet 0
  OpDecorate %left Binding 0
  OpDecorate %right DescriptorSet 0
  OpDecorate %right Binding 1
  OpDecorate %out DescriptorSet 0
  OpDecorate %out Binding 2
  %void = OpTypeVoid
  %function = OpTypeFunction %void
  %u32 = OpTypeInt 32 0
  %zero = OpConstant %u32 0
  %u32x3 = OpTypeVector %u32 3
  %input = OpTypePointer Input %u32x3
  %thread = OpVariable %input Input
  %words = OpTypeRuntimeArray %u32
  %block = OpTypeStruct %words
  %buffer = OpTypePointer StorageBuffer %block
  %element = OpTypePointer StorageBuffer %u32
  %left = OpVariable %buffer StorageBuffer
  %right = OpVariable %buffer StorageBuffer
  %out = OpVariable %buffer StorageBuffer
  %main = OpFunction %void None %function
  %entry = OpLabel
  %position = OpLoad %u32x3 %thread
  %i = OpCompositeExtract %u32 %position 0
  %left_i = OpAccessChain %element %left %zero %i
  %right_i = OpAccessChain %element %right %zero %i
  %out_i = OpAccessChain %element %out %zero %i
  %a = OpLoad %u32 %left_i
  %b = OpLoad %u32 %right_i
  %sum = OpIAdd %u32 %a %b
  OpStore %out_i %sum
  OpReturn
  OpFunctionEnd
)";

constexpr const char* kReverseLanes = R"(
  OpCapability Shader
  OpCapability GroupNonUniform
  OpCapability GroupNonUniformShuffle
  OpMemoryModel Logical GLSL450
  OpEntryPoint GLCompute %main "main" %thread %lanes
  OpExecutionMode %main LocalSize {threads} 1 1
  OpDecorate %thread BuiltIn LocalInvocationIndex
  OpDecorate %lanes BuiltIn SubgroupSize
  OpDecorate %words ArrayStride 4
  OpDecorate %block Block
  OpMemberDecorate %block 0 Offset 0
  OpDecorate %out DescriptorSet 0
  OpDecorate %out Binding 0
  %void = OpTypeVoid
  %function = OpTypeFunction %void
  %u32 = OpTypeInt 32 0
  %zero = OpConstant %u32 0
  %one = OpConstant %u32 1
  %subgroup = OpConstant %u32 3
  %threads = OpConstant %u32 {threads}
  %input = OpTypePointer Input %u32
  %thread = OpVariable %input Input
  %lanes = OpVariable %input Input
  %words = OpTypeRuntimeArray %u32
  %block = OpTypeStruct %words
  %buffer = OpTypePointer StorageBuffer %block
  %element = OpTypePointer StorageBuffer %u32
  %out = OpVariable %buffer StorageBuffer
  %main = OpFunction %void None %function
  %entry = OpLabel
  %i = OpLoad %u32 %thread
  %size = OpLoad %u32 %lanes
  %mask = OpISub %u32 %size %one
  %mirrored = OpGroupNonUniformShuffleXor %u32 %subgroup %i %mask
  %first = OpAccessChain %element %out %zero %i
  OpStore %first %mirrored
  %j = OpIAdd %u32 %threads %i
  %second = OpAccessChain %element %out %zero %j
  OpStore %second %size
  OpReturn
  OpFunctionEnd
)";

constexpr const char* kFragment = R"(
  OpCapability Shader
  OpCapability Float16
  OpCapability StorageBuffer16BitAccess
  OpCapability VulkanMemoryModel
  OpCapability CooperativeMatrixKHR
  OpExtension "SPV_KHR_vulkan_memory_model"
  OpExtension "SPV_KHR_cooperative_matrix"
  OpMemoryModel Logical Vulkan
  OpEntryPoint GLCompute %main "main"
  OpExecutionMode %main LocalSize {threads} 1 1
  OpDecorate %halves ArrayStride 2
  OpDecorate %floats ArrayStride 4
  OpDecorate %half_block Block
  OpMemberDecorate %half_block 0 Offset 0
  OpDecorate %float_block Block
  OpMemberDecorate %float_block 0 Offset 0
  OpDecorate %left DescriptorSet 0
  OpDecorate %left Binding 0
  OpDecorate %right DescriptorSet 0
  OpDecorate %right Binding 1
  OpDecorate %out DescriptorSet 0
  OpDecorate %out Binding 2
  %void = OpTypeVoid
  %function = OpTypeFunction %void
  %u32 = OpTypeInt 32 0
  %f16 = OpTypeFloat 16
  %f32 = OpTypeFloat 32
  %zero = OpConstant %u32 0
  %one = OpConstant %u32 1
  %two = OpConstant %u32 2
  %subgroup = OpConstant %u32 3
  %m = OpConstant %u32 {m}
  %n = OpConstant %u32 {n}
  %k = OpConstant %u32 {k}
  %matrix_a = OpTypeCooperativeMatrixKHR %f16 %subgroup %m %k %zero
  %matrix_b = OpTypeCooperativeMatrixKHR %f16 %subgroup %k %n %one
  %matrix_c = OpTypeCooperativeMatrixKHR %f32 %subgroup %m %n %two
  %nought = OpConstant %f32 0
  %noughts = OpConstantComposite %matrix_c %nought
  %halves = OpTypeRuntimeArray %f16
  %floats = OpTypeRuntimeArray %f32
  %half_block = OpTypeStruct %halves
  %float_block = OpTypeStruct %floats
  %half_buffer = OpTypePointer StorageBuffer %half_block
  %float_buffer = OpTypePointer StorageBuffer %float_block
  %half_element = OpTypePointer StorageBuffer %f16
  %float_element = OpTypePointer StorageBuffer %f32
  %left = OpVariable %half_buffer StorageBuffer
  %right = OpVariable %half_buffer StorageBuffer
  %out = OpVariable %float_buffer StorageBuffer
  %main = OpFunction %void None %function
  %entry = OpLabel
  %left_0 = OpAccessChain %half_element %left %zero %zero
  %right_0 = OpAccessChain %half_element %right %zero %zero
  %out_0 = OpAccessChain %float_element %out %zero %zero
  %a = OpCooperativeMatrixLoadKHR %matrix_a %left_0 %zero %k
  %b = OpCooperativeMatrixLoadKHR %matrix_b %right_0 %zero %n
  %c = OpCooperativeMatrixMulAddKHR %matrix_c %a %b %noughts
  OpCooperativeMatrixStoreKHR %out_0 %c %zero %n
  OpReturn
  OpFunctionEnd
)";

constexpr const char* kAddInOpenCl = R"(
__kernel void run(__global const uint* left, ulong left_offset, __global const uint* right, ulong right_offset,
                  __global uint* out, ulong out_offset) {
  size_t i = get_global_id(0);
  out[out_offset / 4 + i] = left[left_offset / 4 + i] + right[right_offset / 4 + i];
})";

ProgramSource add_source(const Target& target, size_t count) {
  if (target.kind == Target::Kind::kOpenCl) {
    return {.name = "add", .code = OpenClKernel{kAddInOpenCl, {false, false, true}, Adder::kGroupThreads}};
  }
  if (target.kind == Target::Kind::kVulkan) {
    static const Words* const kCode = new Words(assemble(kAdd));
    return {.name = "add", .code = SpirvKernel{.words = *kCode, .bindings = 3}};
  }
  return {.name = "add", .code = [count](std::span<std::byte* const> bindings, ThreadPool& /*threads*/) {
            const auto words = [&](size_t binding) { return reinterpret_cast<uint32_t*>(bindings[binding]); };
            for (size_t index = 0; index < count; ++index) words(2)[index] = words(0)[index] + words(1)[index];
          }};
}

}  // namespace

Words pattern(size_t count, uint32_t seed) {
  Words words(count);
  uint32_t state = seed * 0x9e3779b9U;
  for (uint32_t& word : words) word = state = state * 1664525U + 1013904223U;
  return words;
}

Words sum_of(const Words& left, const Words& right) {
  Words sum = left;
  for (size_t index = 0; index < sum.size(); ++index) sum[index] += right[index];
  return sum;
}

BufferRange whole(const std::shared_ptr<Buffer>& buffer) { return {.buffer = buffer, .size = buffer->size()}; }

BufferRange upload(Device& device, const Words& words, Memory memory) {
  BufferRange range = whole(device.allocate(words.size() * sizeof(uint32_t), memory));
  device.write(range, std::as_bytes(std::span(words)));
  return range;
}

Words download(Device& device, const BufferRange& range) {
  Words words(range.size / sizeof(uint32_t));
  device.read(range, std::as_writable_bytes(std::span(words)));
  return words;
}

std::shared_ptr<Fence> submit(Device& device, const std::shared_ptr<CommandList>& list) {
  return device.submit({&list, 1});
}

void run(Device& device, std::vector<Command> commands) { submit(device, device.record(std::move(commands)))->wait(); }

Words assemble(const std::string& text) {
  namespace fs = std::filesystem;
  const fs::path file = fs::temp_directory_path() / fmt::format("pumice-{}.spv", std::random_device()());
  std::ofstream(file) << text;
  const std::string command = fmt::format(R"(spirv-as --target-env vulkan1.1 "{0}" -o "{0}")", file.string());
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor, concurrency-mt-unsafe)
  Words words(fs::file_size(file) / sizeof(uint32_t));
  std::ifstream(file, std::ios::binary)
      .read(reinterpret_cast<char*>(words.data()), static_cast<std::streamsize>(words.size() * sizeof(uint32_t)));
  fs::remove(file);
  if (status != 0) throw std::runtime_error("spirv-as failed; `./dev exec` puts it in reach");
  return words;
}

Adder::Adder(Device& device, size_t count)
    : program_(device.build(add_source(device.target(), count))), count_(count) {}

Dispatch Adder::operator()(BufferRange left, BufferRange right, BufferRange out) const {
  return {.program = program_,
          .bindings = {std::move(left), std::move(right), std::move(out)},
          .workgroups = {static_cast<uint32_t>(count_ / kGroupThreads), 1, 1}};
}

SpirvKernel reverse_lanes_kernel(int threads) {
  return {.words = assemble(fmt::format(fmt::runtime(kReverseLanes), fmt::arg("threads", threads))),
          .bindings = 1,
          .uses_subgroups = true};
}

SpirvKernel fragment_kernel(const Target& target) {
  const auto [m, n, k] = target.fragment.value();
  return {.words = assemble(fmt::format(fmt::runtime(kFragment), fmt::arg("threads", target.subgroup_size),
                                        fmt::arg("m", m), fmt::arg("n", n), fmt::arg("k", k))),
          .bindings = 3,
          .uses_subgroups = true};
}

}  // namespace pumice::hal::testing

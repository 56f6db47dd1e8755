// Compute pipelines, built from SPIR-V.
#include "hal/vulkan/program.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <ctime>

#include "base/check.hpp"
#include "base/log.hpp"
#include "hal/shader_dump.hpp"
#include "hal/vulkan/first_workgroup.hpp"

namespace pumice::hal::vulkan {
namespace {

constexpr uint32_t kSpirvMagic = 0x07230203;
constexpr size_t kSpirvHeaderWords = 5;

double value_of(const VkPipelineExecutableStatisticKHR& statistic) {
  switch (statistic.format) {
    case VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_BOOL32_KHR:
      return statistic.value.b32;
    case VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR:
      return static_cast<double>(statistic.value.i64);
    case VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR:
      return static_cast<double>(statistic.value.u64);
    default:
      return statistic.value.f64;
  }
}

}  // namespace

Program::Program(std::shared_ptr<Context> context, std::string name, const SpirvKernel& kernel,
                 const std::optional<std::vector<std::byte>>& binary, bool is_twin)
    : context_(std::move(context)),
      name_(std::move(name)),
      bindings_(static_cast<size_t>(kernel.bindings)),
      kernel_(kernel) {
  const Target& target = context_->target();
  require<UnsupportedError>(kernel.words.size() > kSpirvHeaderWords && kernel.words.front() == kSpirvMagic,
                            "kernel {:?} is not SPIR-V", name_);
  require<UnsupportedError>(kernel.bindings <= target.max_bindings, "kernel {:?} binds {} buffers, but {} allows {}",
                            name_, kernel.bindings, context_->physical().info.uri, target.max_bindings);
  ensure(kernel.bindings > 0, "a kernel binds no buffer");
  dump_shader_if_asked({reinterpret_cast<const char*>(kernel.words.data()), kernel.words.size() * sizeof(uint32_t)},
                       "spv");
  create_layouts(is_twin);

  // Asking for statistics may slow a driver or bypass its cache, so that is done only where they are of use.
  const Capabilities& capabilities = context_->capabilities();
  captures_statistics_ =
      capabilities.reports_statistics && (!capabilities.spill_statistics.empty() || is_logged(LogLevel::kDebug));
  const std::clock_t start = std::clock();
  binary ? create_cached_pipeline(kernel, *binary) : create_pipeline(kernel, VK_NULL_HANDLE);
  if (!captures_statistics_) return;
  read_statistics();
  log_message(LogLevel::kDebug,
              fmt::format("kernel {:?} has {} spills, and the process worked {:.3f} s while it was built: {}", name_,
                          statistics_.spills, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC,
                          statistics_.reported));
}

Program& Program::of(const Dispatch& dispatch, const Context& context) {
  auto* program = dynamic_cast<Program*>(dispatch.program.get());
  if (program == nullptr || program->context_.get() != &context) {
    internal_error("a program is used on a device other than its own");
  }
  return dispatch.first_workgroup == Grid{} ? *program : program->twin();
}

Program& Program::twin() {
  const std::scoped_lock lock(twin_mutex_);
  if (!twin_) {
    const DriverCall call(DriverCall::Kind::kSetUp);
    const SpirvKernel shifted{add_first_workgroup(kernel_.words), kernel_.bindings, kernel_.uses_subgroups};
    twin_ = std::make_unique<Program>(context_, name_, shifted, std::nullopt, true);
  }
  return *twin_;
}

void Program::create_layouts(bool is_twin) {
  const DeviceApi& api = context_->api();
  std::vector<VkDescriptorSetLayoutBinding> bindings(bindings_);
  for (uint32_t index = 0; index < bindings.size(); ++index) {
    bindings[index] = {.binding = index,
                       .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                       .descriptorCount = 1,
                       .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT};
  }
  const VkDescriptorSetLayoutCreateInfo set_info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                                 .bindingCount = static_cast<uint32_t>(bindings.size()),
                                                 .pBindings = bindings.data()};
  set_layout_ = context_->create(api.create_set_layout, api.destroy_set_layout, set_info, "lay out a kernel's buffers");
  VkDescriptorSetLayout set_layout = set_layout_.get();
  const VkPushConstantRange first_workgroup{.stageFlags = VK_SHADER_STAGE_COMPUTE_BIT, .size = sizeof(Grid)};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .setLayoutCount = 1,
                                        .pSetLayouts = &set_layout,
                                        .pushConstantRangeCount = is_twin ? 1U : 0U,
                                        .pPushConstantRanges = &first_workgroup};
  layout_ = context_->create(api.create_pipeline_layout, api.destroy_pipeline_layout, info, "lay out a kernel");
}

// Each program has a pipeline cache to itself, so that processes never have to merge theirs.
void Program::create_cached_pipeline(const SpirvKernel& kernel, std::span<const std::byte> binary) {
  const DeviceApi& api = context_->api();
  const VkPipelineCacheCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                       .initialDataSize = binary.size(),
                                       .pInitialData = binary.empty() ? nullptr : binary.data()};
  VkPipelineCache cache = VK_NULL_HANDLE;
  check_build(api.create_pipeline_cache(api.device, &info, nullptr, &cache));
  const Owned<VkPipelineCache> cache_owner(api.device, cache, api.destroy_pipeline_cache);
  create_pipeline(kernel, cache);

  size_t size = 0;
  if (!binary.empty() || api.get_pipeline_cache_data(api.device, cache, &size, nullptr) != VK_SUCCESS) return;
  binary_.resize(size);
  const VkResult result = api.get_pipeline_cache_data(api.device, cache, &size, binary_.data());
  binary_.resize(result == VK_SUCCESS ? size : 0);
}

void Program::create_pipeline(const SpirvKernel& kernel, VkPipelineCache cache) {
  const DeviceApi& api = context_->api();
  const VkShaderModuleCreateInfo code{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                      .codeSize = kernel.words.size() * sizeof(uint32_t),
                                      .pCode = kernel.words.data()};
  VkShaderModule shader = VK_NULL_HANDLE;
  check_build(api.create_shader_module(api.device, &code, nullptr, &shader));
  const Owned<VkShaderModule> shader_owner(api.device, shader, api.destroy_shader_module);

  VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                   .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                             .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                             .module = shader,
                                             .pName = "main"},
                                   .layout = layout_.get(),
                                   .basePipelineIndex = -1};
  if (captures_statistics_) info.flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR;
  const Capabilities& capabilities = context_->capabilities();
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup_size{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = static_cast<uint32_t>(capabilities.target.subgroup_size)};
  if (kernel.uses_subgroups && capabilities.target.subgroup_size > 1) {
    if (capabilities.ask_full_subgroups) info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    if (capabilities.ask_subgroup_size) info.stage.pNext = &subgroup_size;
  }
  VkPipeline pipeline = VK_NULL_HANDLE;
  check_build(api.create_pipelines(api.device, cache, 1, &info, nullptr, &pipeline));
  // Some drivers report a failure of their compiler only by giving no pipeline.
  if (pipeline == VK_NULL_HANDLE) check_build(VK_ERROR_UNKNOWN);
  pipeline_ = {api.device, pipeline, api.destroy_pipeline};
}

// A driver may make several executables, as Intel's does for several subgroup sizes. The worst figures count.
void Program::read_statistics() {
  const DeviceApi& api = context_->api();
  const VkPipelineInfoKHR whole{.sType = VK_STRUCTURE_TYPE_PIPELINE_INFO_KHR, .pipeline = pipeline()};
  uint32_t executables = 0;
  if (api.get_executables(api.device, &whole, &executables, nullptr) != VK_SUCCESS) return;
  for (uint32_t index = 0; index < executables; ++index) {
    const VkPipelineExecutableInfoKHR executable{
        .sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, .pipeline = pipeline(), .executableIndex = index};
    const auto statistics = enumerate<VkPipelineExecutableStatisticKHR>(
        [&](uint32_t* count, auto items) { return api.get_statistics(api.device, &executable, count, items); },
        {.sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR});
    for (const VkPipelineExecutableStatisticKHR& statistic : statistics) {
      double& figure = statistics_.reported[statistic.name];
      figure = std::max(figure, value_of(statistic));
    }
  }
  for (const std::string_view name : context_->capabilities().spill_statistics) {
    if (const auto found = statistics_.reported.find(std::string(name)); found != statistics_.reported.end())
      statistics_.spills = static_cast<int>(std::min<double>(found->second, INT32_MAX));
  }
}

void Program::check_build(VkResult result) const {
  if (result == VK_SUCCESS) return;
  if (result == VK_ERROR_DEVICE_LOST || is_out_of_memory(result)) {
    context_->check(result, fmt::format("build kernel {:?}", name_));
  }
  const DeviceInfo& info = context_->physical().info;
  fail<UnsupportedError>("{} ({}) rejected kernel {:?} ({})", info.uri, info.name, name_, describe(result));
}

}  // namespace pumice::hal::vulkan

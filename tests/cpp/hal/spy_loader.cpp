// A Vulkan loader that passes calls on to the real one, but notes them, and fails the one that it is told to.
#include "spy_loader.hpp"

#include <algorithm>
#include <array>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/shared_library.hpp"
#include "fixture.hpp"
#include "hal/loaders.hpp"
#include "hal/vulkan/driver.hpp"

namespace pumice::hal::testing::spy {
namespace {

struct State {
  PFN_vkGetInstanceProcAddr instance_lookup = nullptr;
  PFN_vkGetDeviceProcAddr device_lookup = nullptr;
  PFN_vkGetPhysicalDeviceProperties get_properties = nullptr;
  PFN_vkCmdPipelineBarrier barrier = nullptr;
  std::vector<std::string> calls;
  int calls_before_failure = -1;
  VkResult failure = VK_SUCCESS;
  std::string struck;
};

State& state() {
  static auto* const kState = new State;
  return *kState;
}

/// Stands in for one function. Those that are watched all differ in type, so the type tells them apart.
template <typename Function>
struct Watcher;

template <typename Result, typename... Arguments>
struct Watcher<Result (*)(Arguments...)> {
  static inline Result (*real)(Arguments...) = nullptr;
  static inline std::string_view name;

  static Result call(Arguments... arguments) {
    state().calls.emplace_back(name);
    if constexpr (std::is_same_v<Result, VkResult>) {
      if (state().calls_before_failure-- == 0) {
        state().struck = name;
        return state().failure;
      }
    }
    return real(arguments...);
  }
};

/// Keeps `found` in `real`, and gives `stand_in` in its place.
template <typename Function>
PFN_vkVoidFunction replace(PFN_vkVoidFunction found, Function& real, Function stand_in) {
  real = reinterpret_cast<Function>(found);
  return reinterpret_cast<PFN_vkVoidFunction>(stand_in);
}

template <typename Function>
PFN_vkVoidFunction watch(std::string_view name, PFN_vkVoidFunction found) {
  Watcher<Function>::name = name;
  return replace(found, Watcher<Function>::real, &Watcher<Function>::call);
}

struct Watched {
  std::string_view name;
  PFN_vkVoidFunction (*watch)(std::string_view, PFN_vkVoidFunction);
};

#define WATCHED(function) {#function, watch<PFN_##function>}
constexpr auto kWatched = std::to_array<Watched>({
    WATCHED(vkAllocateMemory),
    WATCHED(vkMapMemory),
    WATCHED(vkCreateBuffer),
    WATCHED(vkCreateShaderModule),
    WATCHED(vkCreateDescriptorSetLayout),
    WATCHED(vkCreatePipelineLayout),
    WATCHED(vkCreateComputePipelines),
    WATCHED(vkCreateDescriptorPool),
    WATCHED(vkAllocateDescriptorSets),
    WATCHED(vkCreateCommandPool),
    WATCHED(vkAllocateCommandBuffers),
    WATCHED(vkBeginCommandBuffer),
    WATCHED(vkEndCommandBuffer),
    WATCHED(vkCreateFence),
    WATCHED(vkResetFences),
    WATCHED(vkQueueSubmit),
    WATCHED(vkDestroyDevice),
});

std::string stage_names(VkPipelineStageFlags stages) {
  std::string names;
  if ((stages & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT) != 0) names += " compute";
  if ((stages & VK_PIPELINE_STAGE_TRANSFER_BIT) != 0) names += " transfer";
  if ((stages & VK_PIPELINE_STAGE_HOST_BIT) != 0) names += " host";
  return names;
}

template <typename... Rest>
void note_barrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after, Rest... rest) {
  state().calls.push_back((stage_names(before) + " >" + stage_names(after)).substr(1));
  state().barrier(commands, before, after, rest...);
}

void pose_as_card(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  state().get_properties(device, properties);
  properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}

PFN_vkVoidFunction device_lookup(VkDevice device, const char* text) {
  const std::string_view name = text;
  const PFN_vkVoidFunction found = state().device_lookup(device, text);
  if (name == "vkCmdPipelineBarrier") return replace<PFN_vkCmdPipelineBarrier>(found, state().barrier, note_barrier);
  const auto* watched = std::ranges::find(kWatched, name, &Watched::name);
  return watched != kWatched.end() ? watched->watch(watched->name, found) : found;
}

PFN_vkVoidFunction instance_lookup(VkInstance instance, const char* text) {
  const std::string_view name = text;
  const PFN_vkVoidFunction found = state().instance_lookup(instance, text);
  if (name == "vkGetDeviceProcAddr") return replace(found, state().device_lookup, &device_lookup);
  if (name == "vkGetPhysicalDeviceProperties") return replace(found, state().get_properties, &pose_as_card);
  return found;
}

std::shared_ptr<Driver> create_driver() {
  state().instance_lookup = open_first(vulkan_loaders()).function<PFN_vkGetInstanceProcAddr>("vkGetInstanceProcAddr");
  return vulkan::create_driver_over(reinterpret_cast<vulkan::LoaderEntry>(&instance_lookup));
}

}  // namespace

std::shared_ptr<Device> open_device() {
  static const auto* const kDriver = new std::shared_ptr<Driver>(create_driver());
  return (*kDriver)->open(lavapipe_id(**kDriver), {{"validate", "1"}});
}

std::vector<std::string> take_calls() { return std::exchange(state().calls, {}); }

void plant_failure(int skipped, VkResult result) {
  state().calls_before_failure = skipped;
  state().failure = result;
}

std::string remove_failure() {
  state().calls_before_failure = -1;
  return std::exchange(state().struck, {});
}

}  // namespace pumice::hal::testing::spy

// Buffers, and the allocator that carves them out of a device's memory.
#include "hal/vulkan/memory.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "base/integers.hpp"
#include "hal/vulkan/vma.hpp"

namespace pumice::hal::vulkan {
namespace {

// VMA starts at an eighth of this and doubles, and gives a buffer of over half of it an allocation of its own. Memory
// that the host maps holds just the inputs and outputs of calls.
constexpr VkDeviceSize largest_block_bytes(Memory memory) {
  return VkDeviceSize{memory == Memory::kDevice ? 64U : 16U} << 20;
}
// So that rows aligned within a buffer are aligned to the memory system's transactions too.
constexpr VkDeviceSize kBufferAlignment = 256;

/// The memory types that the host can map and that are not the device's own, as a mask. 0 allows any type.
uint32_t host_memory_types(const VkPhysicalDeviceMemoryProperties& memory, VkMemoryPropertyFlags required) {
  uint32_t types = 0;
  for (uint32_t index = 0; index < memory.memoryTypeCount; ++index) {
    const VkMemoryPropertyFlags flags = memory.memoryTypes[index].propertyFlags;
    if ((flags & (required | VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)) == required) types |= 1U << index;
  }
  return types;
}

VmaAllocationCreateInfo placement_of(Memory memory, const Context& context) {
  constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  if (memory == Memory::kDevice) {
    // A card must not spill over the bus, which would be a hundred times slower without a word.
    const bool is_card = context.physical().info.type == "discrete";
    return {.requiredFlags = is_card ? kLocal : 0, .preferredFlags = kLocal};
  }
  // Always coherent, so that nothing needs flushing. Every device has such memory.
  VmaAllocationCreateInfo placement{
      .flags = VMA_ALLOCATION_CREATE_MAPPED_BIT,
      .requiredFlags = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT};
  if (memory == Memory::kReadback) {
    placement.preferredFlags = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  } else if (context.target().fast_upload_memory) {
    placement.preferredFlags = kLocal;
  } else {
    placement.memoryTypeBits = host_memory_types(context.physical().memory, placement.requiredFlags);
  }
  return placement;
}

VKAPI_ATTR void VKAPI_CALL count_block(VmaAllocator /*vma*/, uint32_t /*type*/, VkDeviceMemory /*block*/,
                                       VkDeviceSize size, void* stats) {
  static_cast<MemoryStats*>(stats)->reserved_bytes += size;
}

VKAPI_ATTR void VKAPI_CALL discount_block(VmaAllocator /*vma*/, uint32_t /*type*/, VkDeviceMemory /*block*/,
                                          VkDeviceSize size, void* stats) {
  static_cast<MemoryStats*>(stats)->reserved_bytes -= size;
}

}  // namespace

Buffer::Buffer(std::shared_ptr<Allocator> allocator, uint64_t size, Memory memory, Purpose purpose)
    : allocator_(std::move(allocator)), size_(size), memory_(memory), purpose_(purpose) {
  allocator_->acquire(*this);
}

Buffer::~Buffer() {
  if (const DriverRelease release; release) allocator_->release(*this);
}

bool Buffer::belongs_to(const Context& context) const { return allocator_->context_.get() == &context; }

std::byte* Buffer::mapped() const {
  require_gate_open();  // the driver unmaps it at exit, and in a child it is either absent or the parent's
  return mapped_;
}

Allocator::~Allocator() {
  if (const DriverRelease release; release) trim();
}

VmaAllocator Allocator::create_vma(Memory memory) {
  const PhysicalDevice& physical = context_->physical();
  const VmaVulkanFunctions functions{.vkGetInstanceProcAddr = physical.api.lookup,
                                     .vkGetDeviceProcAddr = physical.api.device_lookup};
  const VmaDeviceMemoryCallbacks callbacks{.pfnAllocate = count_block, .pfnFree = discount_block, .pUserData = &stats_};
  const VmaAllocatorCreateInfo info{.flags = VMA_ALLOCATOR_CREATE_EXTERNALLY_SYNCHRONIZED_BIT,
                                    .physicalDevice = physical.handle,
                                    .device = context_->device(),
                                    .preferredLargeHeapBlockSize = largest_block_bytes(memory),
                                    .pDeviceMemoryCallbacks = &callbacks,
                                    .pVulkanFunctions = &functions,
                                    .instance = physical.api.instance,
                                    .vulkanApiVersion = VK_API_VERSION_1_1};
  VmaAllocator vma = nullptr;
  context_->check(vmaCreateAllocator(&info, &vma), "start the allocator");
  return vma;
}

void Allocator::acquire(Buffer& buffer) {
  const std::scoped_lock lock(mutex_);
  const bool is_live = buffer.purpose_ == Purpose::kUser;
  const auto refuse = [&](std::string_view reason) {
    context_->fail_out_of_memory(
        fmt::format("could not allocate {} bytes beside the {} in use ({})", buffer.size_, stats_.live_bytes, reason));
  };
  const uint64_t largest = context_->target().max_buffer_bytes;
  if (buffer.size_ > largest) refuse(fmt::format("a buffer may have at most {}", largest));
  if (is_live && buffer.size_ > limit_bytes_ - stats_.live_bytes) refuse(fmt::format("the limit is {}", limit_bytes_));

  Pool& pool = pools_.at(static_cast<size_t>(buffer.memory_));
  if (pool.vma == nullptr) pool.vma = create_vma(buffer.memory_);
  // Gaps that are too ragged to reuse would send VMA ever further into its blocks, and so touch all their pages.
  const uint64_t unit = std::max(context_->target().binding_alignment, kBufferAlignment);
  const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                .size = std::min(round_up(std::max<uint64_t>(buffer.size_, 1), unit), largest),
                                .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                         VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  VmaAllocationCreateInfo placement = placement_of(buffer.memory_, *context_);
  if (!is_live) placement.flags |= VMA_ALLOCATION_CREATE_DEDICATED_MEMORY_BIT;  // so that it pins no block
  VmaAllocationInfo allocation{};
  const VkResult result = vmaCreateBufferWithAlignment(pool.vma, &info, &placement, kBufferAlignment, &buffer.handle_,
                                                       &buffer.allocation_, &allocation);
  if (result == VK_ERROR_DEVICE_LOST) context_->check(result, "allocate");
  if (result != VK_SUCCESS) refuse(describe(result));

  if (buffer.memory_ != Memory::kDevice) buffer.mapped_ = static_cast<std::byte*>(allocation.pMappedData);
  ++pool.buffers;
  if (!is_live) return;
  ++stats_.live_buffers;
  stats_.live_bytes += buffer.size_;
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.live_bytes);
}

void Allocator::release(const Buffer& buffer) {
  const std::scoped_lock lock(mutex_);
  Pool& pool = pools_[static_cast<size_t>(buffer.memory_)];
  vmaDestroyBuffer(pool.vma, buffer.handle_, buffer.allocation_);
  --pool.buffers;
  if (buffer.purpose_ != Purpose::kUser) return;
  --stats_.live_buffers;
  stats_.live_bytes -= buffer.size_;
}

void Allocator::trim() {
  const std::scoped_lock lock(mutex_);
  for (Pool& pool : pools_) {
    if (pool.buffers == 0) vmaDestroyAllocator(std::exchange(pool.vma, nullptr));
  }
}

uint64_t Allocator::budget_bytes() const {
  const PhysicalDevice& physical = context_->physical();
  if (!context_->capabilities().reports_memory_budget) return physical.info.memory_bytes / 5 * 4;  // others need some
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{.sType =
                                                       VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  VkPhysicalDeviceMemoryProperties2 properties{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                               .pNext = &budget};
  physical.api.get_memory_properties(physical.handle, &properties);
  return std::min(budget.heapBudget[physical.main_heap], physical.info.memory_bytes);
}

void Allocator::reset_peak() {
  const std::scoped_lock lock(mutex_);
  stats_.peak_bytes = stats_.live_bytes;
}

MemoryStats Allocator::stats() const {
  const uint64_t budget = std::min(budget_bytes(), limit_bytes_);
  const std::scoped_lock lock(mutex_);
  MemoryStats stats = stats_;
  stats.budget_bytes = budget;
  return stats;
}

}  // namespace pumice::hal::vulkan

// A Vulkan command buffer, and the barriers in it.
#include "hal/vulkan/command_buffer.hpp"

#include "base/check.hpp"
#include "hal/vulkan/memory.hpp"
#include "hal/vulkan/program.hpp"

namespace pumice::hal::vulkan {
namespace {

constexpr VkPipelineStageFlags kCompute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags kTransfer = VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkPipelineStageFlags kHost = VK_PIPELINE_STAGE_HOST_BIT;

constexpr size_t kMostSpares = 16;  // two for each of several threads, twice over

VkAccessFlags writes_of(VkPipelineStageFlags stages) {
  VkAccessFlags accesses = 0;
  if ((stages & kCompute) != 0) accesses |= VK_ACCESS_SHADER_WRITE_BIT;
  if ((stages & kTransfer) != 0) accesses |= VK_ACCESS_TRANSFER_WRITE_BIT;
  if ((stages & kHost) != 0) accesses |= VK_ACCESS_HOST_WRITE_BIT;
  return accesses;
}

VkAccessFlags reads_of(VkPipelineStageFlags stages) {
  VkAccessFlags accesses = 0;
  if ((stages & kCompute) != 0) accesses |= VK_ACCESS_SHADER_READ_BIT;
  if ((stages & kTransfer) != 0) accesses |= VK_ACCESS_TRANSFER_READ_BIT;
  if ((stages & kHost) != 0) accesses |= VK_ACCESS_HOST_READ_BIT;
  return accesses;
}

}  // namespace

VkPipelineStageFlags stage_of(const Command& command) {
  if (const auto* copy = std::get_if<Copy>(&command)) return copy->from.size > 0 ? kTransfer : 0;
  return std::holds_alternative<Dispatch>(command) ? kCompute : 0;
}

CommandBuffer::CommandBuffer(std::shared_ptr<Context> context) : context_(std::move(context)) {
  const DeviceApi& api = context_->api();
  const VkCommandPoolCreateInfo pool_info{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                          .queueFamilyIndex = context_->physical().queue_family};
  pool_ = context_->create(api.create_command_pool, api.destroy_command_pool, pool_info, "create a command pool");
  const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                         .commandPool = pool_.get(),
                                         .level = VK_COMMAND_BUFFER_LEVEL_PRIMARY,
                                         .commandBufferCount = 1};
  context_->check(api.allocate_command_buffers(api.device, &info, &handle_), "allocate a command buffer");
}

void CommandBuffer::begin() {
  const DeviceApi& api = context_->api();
  progress_ = {};
  context_->check(api.reset_command_pool(api.device, pool_.get(), 0), "reset a command buffer");
  const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  context_->check(api.begin_command_buffer(handle_, &info), "begin a command buffer");
}

void CommandBuffer::add(const Dispatch& dispatch, const Bindings& bindings) {
  const DeviceApi& api = context_->api();
  const Program& program = Program::of(dispatch, *context_);
  progress_.touches_mapped_memory |= bindings.has_mapped_memory;
  enter(kCompute);
  if (std::exchange(progress_.pipeline, program.pipeline()) != program.pipeline()) {
    api.bind_pipeline(handle_, VK_PIPELINE_BIND_POINT_COMPUTE, program.pipeline());
  }
  api.bind_sets(handle_, VK_PIPELINE_BIND_POINT_COMPUTE, program.layout(), 0, 1, &bindings.set, 0, nullptr);
  if (const Grid& first = dispatch.first_workgroup; first != Grid{})
    api.push_constants(handle_, program.layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof first, first.data());
  api.dispatch(handle_, dispatch.workgroups[0], dispatch.workgroups[1], dispatch.workgroups[2]);
}

void CommandBuffer::add(const Copy& copy) {
  if (copy.from.size == 0) return;
  const Buffer& from = Buffer::of(copy.from, *context_);
  const Buffer& to = Buffer::of(copy.to, *context_);
  const VkBufferCopy region{.srcOffset = copy.from.offset, .dstOffset = copy.to.offset, .size = copy.from.size};
  ensure(region.size <= copy.to.size, "a copy is longer than its destination");
  ensure(&from != &to || region.srcOffset + region.size <= region.dstOffset ||
             region.dstOffset + region.size <= region.srcOffset,
         "a copy overlaps itself");
  progress_.touches_mapped_memory |= to.mapped() != nullptr;
  enter(kTransfer);
  context_->api().copy_buffer(handle_, from.handle(), to.handle(), 1, &region);
}

// Barriers chain, so one need name only the stages on its two sides.
void CommandBuffer::add_barrier(std::span<const Command> following) {
  VkPipelineStageFlags after = 0;
  for (const Command& command : following) {
    if (after != 0 && std::holds_alternative<Barrier>(command)) break;
    after |= stage_of(command);
  }
  if (progress_.unfenced != 0 && after != 0) record_barrier(std::exchange(progress_.unfenced, 0), after);
}

void CommandBuffer::enter(VkPipelineStageFlags stage) {
  progress_.unfenced |= stage;
  progress_.used |= stage;
}

void CommandBuffer::end() {
  if (progress_.used != 0) {
    record_barrier(progress_.used, kCompute | kTransfer | (progress_.touches_mapped_memory ? kHost : 0));
  }
  context_->check(context_->api().end_command_buffer(handle_), "record commands");
}

void CommandBuffer::record_barrier(VkPipelineStageFlags before, VkPipelineStageFlags after) {
  const VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                .srcAccessMask = writes_of(before),
                                .dstAccessMask = reads_of(after) | writes_of(after)};
  context_->api().pipeline_barrier(handle_, before, after, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

SpareCommandBuffers::SpareCommandBuffers(std::shared_ptr<Context> context) : context_(std::move(context)) {
  spares_.reserve(kMostSpares);  // so that giving back cannot fail
}

std::shared_ptr<CommandBuffer> SpareCommandBuffers::take() {
  std::unique_ptr<CommandBuffer> buffer;
  if (const std::scoped_lock lock(mutex_); !spares_.empty()) {
    buffer = std::move(spares_.back());
    spares_.pop_back();
  }
  if (!buffer) buffer = std::make_unique<CommandBuffer>(context_);
  return {buffer.release(),
          [self = shared_from_this()](CommandBuffer* used) { self->give_back(std::unique_ptr<CommandBuffer>(used)); }};
}

void SpareCommandBuffers::give_back(std::unique_ptr<CommandBuffer> buffer) {
  const DriverRelease release;
  if (!release) return;
  const std::scoped_lock lock(mutex_);
  if (spares_.size() < kMostSpares) spares_.push_back(std::move(buffer));
}

void SpareCommandBuffers::trim() {
  const std::scoped_lock lock(mutex_);
  spares_.clear();
}

}  // namespace pumice::hal::vulkan

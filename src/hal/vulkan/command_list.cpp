// Commands recorded once, with their descriptor sets.
#include "hal/vulkan/command_list.hpp"

#include "base/check.hpp"
#include "hal/command_checks.hpp"
#include "hal/vulkan/memory.hpp"
#include "hal/vulkan/program.hpp"

namespace pumice::hal::vulkan {

CommandList::CommandList(std::shared_ptr<Context> context, std::shared_ptr<CommandBuffer> buffer,
                         std::vector<Command> commands, Timing timing)
    : context_(std::move(context)), commands_(std::move(commands)), buffer_(std::move(buffer)) {
  if (timing == Timing::kOn) {
    std::erase_if(commands_, [](const Command& command) { return stage_of(command) == 0; });
  }
  record(write_descriptor_sets(), timing);
}

CommandList& CommandList::of(hal::CommandList* list, const Context& context) {
  auto* own = dynamic_cast<CommandList*>(list);
  if (own == nullptr || own->context_.get() != &context) {
    internal_error("a command list is submitted to a device other than its own");
  }
  return *own;
}

std::vector<VkDescriptorSet> CommandList::write_descriptor_sets() {
  std::vector<VkDescriptorSetLayout> layouts;
  std::vector<VkDescriptorBufferInfo> ranges;
  for (const Command& command : commands_) {
    const auto* dispatch = std::get_if<Dispatch>(&command);
    if (dispatch == nullptr) continue;
    const Program& program = Program::of(*dispatch, *context_);
    check_limits(*dispatch, program.name(), program.bindings(), context_->target());
    layouts.push_back(program.set_layout());
    for (const BufferRange& binding : dispatch->bindings) {
      ranges.push_back(
          {.buffer = Buffer::of(binding, *context_).handle(), .offset = binding.offset, .range = binding.size});
    }
  }
  if (layouts.empty()) return {};

  const DeviceApi& api = context_->api();
  const VkDescriptorPoolSize size{.type = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                  .descriptorCount = static_cast<uint32_t>(ranges.size())};
  const VkDescriptorPoolCreateInfo pool_info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                             .maxSets = static_cast<uint32_t>(layouts.size()),
                                             .poolSizeCount = 1,
                                             .pPoolSizes = &size};
  descriptors_ =
      context_->create(api.create_descriptor_pool, api.destroy_descriptor_pool, pool_info, "create a descriptor pool");
  const VkDescriptorSetAllocateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                         .descriptorPool = descriptors_.get(),
                                         .descriptorSetCount = pool_info.maxSets,
                                         .pSetLayouts = layouts.data()};
  std::vector<VkDescriptorSet> sets(layouts.size());
  context_->check(api.allocate_sets(api.device, &info, sets.data()), "allocate descriptor sets");

  std::vector<VkWriteDescriptorSet> writes;
  auto set = sets.begin();
  for (const Command& command : commands_) {
    const auto* dispatch = std::get_if<Dispatch>(&command);
    if (dispatch == nullptr) continue;
    for (uint32_t binding = 0; binding < dispatch->bindings.size(); ++binding) {
      writes.push_back({.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                        .dstSet = *set,
                        .dstBinding = binding,
                        .descriptorCount = 1,
                        .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                        .pBufferInfo = &ranges[writes.size()]});
    }
    ++set;
  }
  api.update_sets(api.device, static_cast<uint32_t>(writes.size()), writes.data(), 0, nullptr);
  return sets;
}

void CommandList::record(const std::vector<VkDescriptorSet>& sets, Timing timing) {
  buffer_->begin();
  if (timing == Timing::kOn) start_timing();
  auto set = sets.begin();
  for (size_t index = 0; index < commands_.size(); ++index) {
    const std::span<const Command> following = std::span(commands_).subspan(index + 1);
    if (const auto* dispatch = std::get_if<Dispatch>(&commands_[index])) {
      buffer_->add(*dispatch, *set++);
    } else if (const auto* copy = std::get_if<Copy>(&commands_[index])) {
      buffer_->add(*copy);
    } else {
      buffer_->add_barrier(following);
    }
    if (timing == Timing::kOn) {
      stamp(index + 1);
      buffer_->add_barrier(following.first(following.empty() ? 0 : 1));
    }
  }
  buffer_->end();
}

void CommandList::start_timing() {
  const PhysicalDevice& physical = context_->physical();
  require<UnsupportedError>(physical.timestamp_bits > 0, "{} ({}) has no timestamps", physical.info.uri,
                            physical.info.name);
  const DeviceApi& api = context_->api();
  const VkQueryPoolCreateInfo info{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                   .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                   .queryCount = static_cast<uint32_t>(commands_.size() + 1)};
  timestamps_ = context_->create(api.create_query_pool, api.destroy_query_pool, info, "create timestamps");
  api.reset_queries(handle(), timestamps_.get(), 0, info.queryCount);
  stamp(0);
}

void CommandList::stamp(size_t query) {
  context_->api().write_timestamp(handle(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps_.get(),
                                  static_cast<uint32_t>(query));
}

std::vector<double> CommandList::dispatch_seconds() const {
  const DeviceApi& api = context_->api();
  std::vector<uint64_t> ticks(commands_.size() + 1);
  context_->check(api.get_query_results(api.device, timestamps_.get(), 0, static_cast<uint32_t>(ticks.size()),
                                        ticks.size() * sizeof(uint64_t), ticks.data(), sizeof(uint64_t),
                                        VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
                  "read timestamps");
  const uint64_t valid_bits = UINT64_MAX >> (64 - context_->physical().timestamp_bits);  // the counter wraps
  std::vector<double> seconds;
  for (size_t index = 0; index < commands_.size(); ++index) {
    if (!std::holds_alternative<Dispatch>(commands_[index])) continue;
    const uint64_t elapsed = (ticks[index + 1] - ticks[index]) & valid_bits;
    seconds.push_back(static_cast<double>(elapsed) * context_->capabilities().seconds_per_tick);
  }
  return seconds;
}

bool CommandList::is_warm() {
  if (is_warm_) return true;
  for (const Command& command : commands_) {
    const auto* dispatch = std::get_if<Dispatch>(&command);
    if (dispatch != nullptr && !Program::of(*dispatch, *context_).has_run()) return false;
  }
  is_warm_ = true;
  return true;
}

void CommandList::note_run() {
  for (const Command& command : commands_) {
    if (const auto* dispatch = std::get_if<Dispatch>(&command)) Program::of(*dispatch, *context_).note_run();
  }
}

}  // namespace pumice::hal::vulkan

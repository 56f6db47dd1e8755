// A list's commands as Vulkan runs them under one binding table: descriptor sets and command buffers.
#include "hal/vulkan/encoding.hpp"

#include <algorithm>
#include <utility>

#include "hal/command_checks.hpp"
#include "hal/vulkan/memory.hpp"
#include "hal/vulkan/program.hpp"

namespace pumice::hal::vulkan {
namespace {

// Recording this many commands takes over 10 us, which is more than one more command buffer adds to a submit.
constexpr size_t kWorthKeeping = 32;

// Where to end the command buffers for the commands from `begin` up to `end`, so that long stretches with no dirty
// command stand alone. Cuts fall just after barriers, since each command buffer ends with one.
std::vector<size_t> find_cuts(std::span<const Command> commands, const std::vector<bool>& is_dirty, size_t begin,
                              size_t end) {
  std::vector<size_t> cuts;
  size_t clean_begin = begin;
  const auto end_clean_stretch = [&](size_t clean_end) {
    if (clean_end - clean_begin < kWorthKeeping) return;
    if (clean_begin > begin) cuts.push_back(clean_begin);
    if (clean_end < end) cuts.push_back(clean_end);
  };
  size_t wave_begin = begin;
  bool is_wave_dirty = false;
  for (size_t index = begin; index < end; ++index) {
    is_wave_dirty = is_wave_dirty || is_dirty[index];
    if (index + 1 < end && !std::holds_alternative<Barrier>(commands[index])) continue;
    if (std::exchange(is_wave_dirty, false)) {
      end_clean_stretch(wave_begin);
      clean_begin = index + 1;
    }
    wave_begin = index + 1;
  }
  end_clean_stretch(end);
  cuts.push_back(end);
  return cuts;
}

}  // namespace

Encoding::Encoding(std::shared_ptr<Context> context, std::span<const Command> commands, VkQueryPool timestamps)
    : context_(std::move(context)),
      commands_(commands),
      timestamps_(timestamps),
      table_(commands),
      bindings_(commands.size()) {
  allocate_sets();
}

void Encoding::allocate_sets() {
  std::vector<VkDescriptorSetLayout> layouts;
  VkDescriptorPoolSize size{.type = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER};
  for (const Command& command : commands_) {
    const auto* dispatch = std::get_if<Dispatch>(&command);
    if (dispatch == nullptr) continue;
    const Program& program = Program::of(*dispatch, *context_);
    layouts.push_back(program.set_layout());
    size.descriptorCount += static_cast<uint32_t>(program.bindings());
  }
  if (layouts.empty()) return;

  const DeviceApi& api = context_->api();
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
  auto set = sets.begin();
  for (size_t index = 0; index < commands_.size(); ++index) {
    if (std::holds_alternative<Dispatch>(commands_[index])) bindings_[index].set = *set++;
  }
}

void Encoding::bind(BindingTable table, SpareCommandBuffers& spares) {
  const bool is_new = runs_.empty();
  const std::vector<bool> changed = table_.update(table);
  std::vector<bool> is_dirty;
  is_dirty.reserve(commands_.size());
  for (const Command& command : commands_) is_dirty.push_back(is_new || names_any(command, changed));
  write_sets(is_dirty, table);

  if (is_new) runs_.push_back({0, commands_.size(), nullptr});
  for (Run& run : std::exchange(runs_, {})) {
    const auto stop = is_dirty.begin() + static_cast<ptrdiff_t>(run.end);
    if (!is_new && std::find(is_dirty.begin() + static_cast<ptrdiff_t>(run.begin), stop, true) == stop) {
      runs_.push_back(std::move(run));
      continue;
    }
    for (const size_t cut : find_cuts(commands_, is_dirty, run.begin, run.end)) {
      std::shared_ptr<CommandBuffer> buffer = run.buffer ? std::exchange(run.buffer, nullptr) : spares.take();
      runs_.push_back({std::exchange(run.begin, cut), cut, std::move(buffer)});
      record(runs_.back(), table);
    }
  }
}

void Encoding::write_sets(const std::vector<bool>& is_dirty, BindingTable table) {
  std::vector<VkDescriptorBufferInfo> ranges;
  std::vector<VkWriteDescriptorSet> writes;
  for (size_t index = 0; index < commands_.size(); ++index) {
    const auto* recorded = std::get_if<Dispatch>(&commands_[index]);
    if (recorded == nullptr || !is_dirty[index]) continue;
    const Dispatch dispatch = resolve(*recorded, table);
    const Program& program = Program::of(dispatch, *context_);
    check_limits(dispatch, program.name(), program.bindings(), context_->target());
    bindings_[index].has_mapped_memory = false;
    for (uint32_t binding = 0; binding < dispatch.bindings.size(); ++binding) {
      const BufferRange& range = dispatch.bindings[binding];
      const Buffer& buffer = Buffer::of(range, *context_);
      bindings_[index].has_mapped_memory |= buffer.memory() != Memory::kDevice;
      ranges.push_back({.buffer = buffer.handle(), .offset = range.offset, .range = range.size});
      writes.push_back({.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                        .dstSet = bindings_[index].set,
                        .dstBinding = binding,
                        .descriptorCount = 1,
                        .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER});
    }
  }
  if (writes.empty()) return;
  for (size_t index = 0; index < writes.size(); ++index) writes[index].pBufferInfo = &ranges[index];
  context_->api().update_sets(context_->device(), static_cast<uint32_t>(writes.size()), writes.data(), 0, nullptr);
}

void Encoding::record(const Run& run, BindingTable table) {
  const DeviceApi& api = context_->api();
  CommandBuffer& buffer = *run.buffer;
  const auto stamp = [&](size_t query) {
    api.write_timestamp(buffer.handle(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps_,
                        static_cast<uint32_t>(query));
  };
  buffer.begin();
  if (timestamps_ != VK_NULL_HANDLE) {
    api.reset_queries(buffer.handle(), timestamps_, 0, static_cast<uint32_t>(commands_.size() + 1));
    stamp(0);
  }
  for (size_t index = run.begin; index < run.end; ++index) {
    const std::span<const Command> following = commands_.first(run.end).subspan(index + 1);
    if (const auto* dispatch = std::get_if<Dispatch>(&commands_[index])) {
      buffer.add(*dispatch, bindings_[index]);
    } else if (const auto* copy = std::get_if<Copy>(&commands_[index])) {
      buffer.add(resolve(*copy, table));
    } else {
      buffer.add_barrier(following);
    }
    if (timestamps_ != VK_NULL_HANDLE) {
      stamp(index + 1);
      buffer.add_barrier(following.first(following.empty() ? 0 : 1));
    }
  }
  buffer.end();
}

void Encoding::append_handles(std::vector<VkCommandBuffer>& handles) const {
  for (const Run& run : runs_) handles.push_back(run.buffer->handle());
}

}  // namespace pumice::hal::vulkan

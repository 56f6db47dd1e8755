// Submitting work, and keeping what it uses alive until it is done.
#include "hal/vulkan/queue.hpp"

#include <algorithm>
#include <chrono>
#include <iterator>

namespace pumice::hal::vulkan {
namespace {

// Waking from a sleep on a fence takes some 25 us. Past this, that is under one percent of the wait.
constexpr std::chrono::milliseconds kPollingTime{4};

VkQueue queue_of(const Context& context) {
  VkQueue queue = VK_NULL_HANDLE;
  context.api().get_queue(context.device(), context.physical().queue_family, 0, &queue);
  return queue;
}

}  // namespace

Queue::Queue(std::shared_ptr<Context> context)
    : context_(std::move(context)),
      handle_(queue_of(*context_)),
      exit_drain_([wait_idle = context_->api().queue_wait_idle, queue = handle_] { wait_idle(queue); }),
      polls_(context_->physical().info.type != "software") {}  // there, polling takes a core from the work

Queue::~Queue() {
  if (const DriverRelease release; release) context_->api().queue_wait_idle(handle_);
}

Queue::Submits::iterator Queue::reuse_or_create_fence() {
  const DeviceApi& api = context_->api();
  const auto work = std::ranges::find(idle_, 0, &Submit::waiters);
  if (work != idle_.end()) {
    VkFence fence = work->fence.get();
    context_->check(api.reset_fences(api.device, 1, &fence), "reset a fence");
    return work;
  }
  const VkFenceCreateInfo info{.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  idle_.push_front({.fence = context_->create(api.create_fence, api.destroy_fence, info, "create a fence")});
  return idle_.begin();
}

uint64_t Queue::submit(std::span<const VkCommandBuffer> commands, Owners owners) {
  Owners released;  // outlives the lock, here and below: releasing is slow, and may run a caller's code
  const std::scoped_lock lock(mutex_);
  collect(released);
  context_->require_not_lost();
  const auto work = reuse_or_create_fence();
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .commandBufferCount = static_cast<uint32_t>(commands.size()),
                          .pCommandBuffers = commands.data()};
  const VkResult result = context_->api().queue_submit(handle_, 1, &info, work->fence.get());
  // A submit that runs out of memory has changed nothing, but one that loses the device may have started.
  if (is_out_of_memory(result)) context_->check(result, "submit work");
  context_->note(result);
  work->serial = ++submitted_;
  work->owners = std::move(owners);
  pending_.splice(pending_.end(), idle_, work);
  context_->require_not_lost();
  return work->serial;
}

void Queue::collect(Owners& released) {
  const DeviceApi& api = context_->api();
  for (const Submit& work : pending_) {
    if (is_known_done(work.serial)) continue;
    const VkResult status = context_->is_lost() ? VK_NOT_READY : api.get_fence_status(api.device, work.fence.get());
    context_->note(status);
    if (status != VK_SUCCESS) break;
    finished_ = work.serial;
  }
  // Even on a lost device, memory may be freed only after a wait, which is then sure to end.
  const bool abandon = context_->is_lost() && !pending_.empty();
  if (abandon) api.queue_wait_idle(handle_);
  while (!pending_.empty() && (abandon || is_known_done(pending_.front().serial))) {
    std::ranges::move(pending_.front().owners, std::back_inserter(released));
    pending_.front().owners.clear();
    idle_.splice(idle_.begin(), pending_, pending_.begin());
  }
}

void Queue::retire() {
  Owners released;
  const std::scoped_lock lock(mutex_);
  collect(released);
}

bool Queue::is_done(uint64_t serial) {
  retire();
  if (is_known_done(serial)) return true;
  context_->require_not_lost();
  return false;
}

VkResult Queue::block_on(VkFence fence, std::chrono::nanoseconds patience) const {
  const DeviceApi& api = context_->api();
  const auto deadline = std::chrono::steady_clock::now() + kPollingTime;
  while (polls_ && std::chrono::steady_clock::now() < deadline) {
    if (const VkResult status = api.get_fence_status(api.device, fence); status != VK_NOT_READY) return status;
  }
  return api.wait_for_fences(api.device, 1, &fence, VK_TRUE, patience.count());
}

void Queue::wait(uint64_t serial) {
  while (!wait_for(serial, std::chrono::hours(1))) {
  }
}

bool Queue::wait_for(uint64_t serial, std::chrono::nanoseconds patience) {
  if (is_known_done(serial)) return true;
  Owners released;
  std::unique_lock lock(mutex_);
  VkResult result = VK_SUCCESS;
  const auto work = std::ranges::find(pending_, serial, &Submit::serial);
  if (work != pending_.end() && !context_->is_lost()) {
    Submit& awaited = *work;
    ++awaited.waiters;
    lock.unlock();
    result = block_on(awaited.fence.get(), patience);
    lock.lock();
    --awaited.waiters;
    context_->note(result);
    if (result == VK_SUCCESS && !context_->is_lost()) finished_ = std::max(finished_.load(), serial);
  }
  collect(released);
  if (is_known_done(serial)) return true;
  context_->require_not_lost();
  context_->check(result, "wait for work");
  return result != VK_TIMEOUT;
}

}  // namespace pumice::hal::vulkan

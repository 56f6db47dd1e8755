// Recorded commands, with their encodings for the binding tables that they have had lately.
#include "hal/vulkan/command_list.hpp"

#include <optional>

#include "base/check.hpp"
#include "hal/vulkan/program.hpp"

namespace pumice::hal::vulkan {
namespace {

// A loop that feeds results back comes round to the same table within a few calls: two are in flight, each with upload
// memory of its own, and its arrays take turns in two or three buffers.
constexpr size_t kMaxEncodings = 6;

}  // namespace

CommandList::CommandList(std::shared_ptr<Context> context, std::shared_ptr<SpareCommandBuffers> spares,
                         std::vector<Command> commands, Timing timing)
    : context_(std::move(context)),
      spares_(std::move(spares)),
      commands_(std::move(commands)),
      names_slots_(BoundTable(commands_).names_slots()),
      encodings_(kMaxEncodings) {
  if (timing == Timing::kOn) {
    std::erase_if(commands_, [](const Command& command) { return stage_of(command) == 0; });
    create_timestamps();
  }
  if (names_slots_) return;
  encodings_.insert(std::make_shared<Encoding>(context_, commands_, timestamps_.get()))->bind({}, *spares_);
}

CommandList& CommandList::of(hal::CommandList* list, const Context& context) {
  auto* own = dynamic_cast<CommandList*>(list);
  if (own == nullptr || own->context_.get() != &context) {
    internal_error("a command list is submitted to a device other than its own");
  }
  return *own;
}

std::shared_ptr<Encoding> CommandList::take_encoding(BindingTable table, Queue& queue) {
  const auto is_idle = [&](const auto& encoding) { return queue.is_known_done(encoding->last_submit()); };
  const auto is_ready = [&](const auto& encoding) { return is_idle(encoding) && encoding->table().matches(table); };
  std::unique_lock lock(mutex_);
  if (auto ready = encodings_.take(is_ready)) return *std::move(ready);

  lock.unlock();
  queue.retire();  // which finds out what has finished
  lock.lock();
  if (auto ready = encodings_.take(is_ready)) return *std::move(ready);
  std::optional<std::shared_ptr<Encoding>> spare =
      encodings_.take([&](const auto& encoding) { return is_idle(encoding) && encoding->table().is_stale(); });
  if (!spare) spare = encodings_.take_oldest_if_full();
  lock.unlock();

  std::shared_ptr<Encoding> encoding =
      spare ? *std::move(spare) : std::make_shared<Encoding>(context_, commands_, timestamps_.get());
  queue.wait(encoding->last_submit());
  encoding->bind(table, *spares_);
  return encoding;
}

void CommandList::put_back(std::shared_ptr<Encoding> encoding) {
  const std::scoped_lock lock(mutex_);
  encodings_.insert(std::move(encoding));
}

void CommandList::drop_encodings() {
  const std::scoped_lock lock(mutex_);
  encodings_.clear();
}

void CommandList::create_timestamps() {
  const DeviceApi& api = context_->api();
  const VkQueryPoolCreateInfo info{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                   .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                   .queryCount = static_cast<uint32_t>(commands_.size() + 1)};
  timestamps_ = context_->create(api.create_query_pool, api.destroy_query_pool, info, "create timestamps");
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

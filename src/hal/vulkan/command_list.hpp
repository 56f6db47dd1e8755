// Recorded commands, with their encodings for the binding tables that they have had lately.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/lru_list.hpp"
#include "hal/hal.hpp"
#include "hal/vulkan/encoding.hpp"
#include "hal/vulkan/queue.hpp"

namespace pumice::hal::vulkan {

class CommandList final : public hal::CommandList {
 public:
  /// A timed list runs one command at a time, with a timestamp before the first and after each. It names no slots.
  enum class Timing : uint8_t { kOff, kOn };

  /// A list that names no slots is encoded at once.
  CommandList(std::shared_ptr<Context> context, std::shared_ptr<SpareCommandBuffers> spares,
              std::vector<Command> commands, Timing timing = Timing::kOff);

  /// `list`, which must belong to `context`.
  static CommandList& of(hal::CommandList* list, const Context& context);

  bool names_slots() const { return names_slots_; }

  /// An encoding that is bound to `table` and is not pending. It is the caller's alone until it is put back.
  std::shared_ptr<Encoding> take_encoding(BindingTable table, Queue& queue);
  void put_back(std::shared_ptr<Encoding> encoding);
  void drop_encodings();

  /// Whether all of its programs have run before, in this list or another.
  bool is_warm();
  void note_run();

  /// For a timed list that has finished, the seconds that each dispatch took, with the barrier before it.
  std::vector<double> dispatch_seconds() const;

 private:
  void create_timestamps();

  std::shared_ptr<Context> context_;
  std::shared_ptr<SpareCommandBuffers> spares_;
  std::vector<Command> commands_;
  bool names_slots_;
  Owned<VkQueryPool> timestamps_;
  std::mutex mutex_;
  LruList<std::shared_ptr<Encoding>> encodings_;
  std::atomic<bool> is_warm_ = false;
};

}  // namespace pumice::hal::vulkan

// The tensors that one model keeps on its device from call to call, and the recordings that are bound to them.
#pragma once

#include <list>
#include <optional>

#include "runtime/executable.hpp"
#include "runtime/interface.hpp"
#include "runtime/signature.hpp"
#include "runtime/strided_copy.hpp"

namespace pumice::runtime {

/// For one thread at a time. The interface must outlive it.
///
/// A value moves into a buffer of its own when a call first needs it there, laid out as that call's plan wants. It
/// moves again only when a plan wants another layout, as one does when its track is full.
class State {
 public:
  State(Device device, const Interface& interface);

  Array read(size_t index) const;
  void write(size_t index, Array value);
  void reset(size_t index);
  void reset_all();
  void copy_from(const State& other);

  /// Gives states that have no value yet the shapes that these inputs imply. Throws if an earlier call spoiled them.
  void begin_call(std::span<const InputValue* const> inputs);
  const std::vector<int64_t>& shape(size_t index) const { return slots_[index].shape; }

  /// The call's symbols are those of the function, without the tracks'.
  std::vector<Array> run(const std::shared_ptr<Executable>& executable, Call call);
  void prepare(const std::shared_ptr<Executable>& executable, std::vector<int64_t> symbols);

  /// As a pool's. The visit may replay the recording, which does the state no harm.
  void with_latest(const std::function<void(const Recording&)>& visit, bool replays);

 private:
  /// A track's measures, or with no room, the dense layout.
  struct Housing {
    int axis = 0;
    int64_t room = 0;
    int64_t start = 0;

    bool operator==(const Housing&) const = default;
  };
  struct Slot {
    enum class Holds : uint8_t { kZeros, kArray, kBuffer };
    Holds holds = Holds::kZeros;
    std::vector<int64_t> shape;
    std::optional<Array> array;
    Housing housing;
  };
  struct Runner {
    std::shared_ptr<Executable> executable;
    RecordingPool pool;
  };

  void require_intact() const;
  Strided in_buffer(size_t index) const;
  void move_out(size_t index);
  void move_in(size_t index);
  Housing choose_housing(size_t index, const plan::State& state, std::span<const int64_t> symbols) const;
  /// Lays the states out as the plan wants, and appends the tracks' symbols.
  std::shared_ptr<const KernelSet> make_room(Executable& executable, std::vector<int64_t>& symbols, bool reserved);
  RecordingPool& pool_for(const std::shared_ptr<Executable>& executable);

  Device device_;
  const Interface& interface_;
  std::vector<Slot> slots_;
  std::vector<std::shared_ptr<hal::Buffer>> buffers_;
  std::list<Runner> runners_;              // the most recently used first
  std::shared_ptr<Completion> last_call_;  // if it was not waited for
  std::optional<std::string> damage_;
};

}  // namespace pumice::runtime

// The tensors that one model keeps on its device from call to call, and the recordings that are bound to them.
#pragma once

#include <list>
#include <optional>

#include "execute/executable.hpp"
#include "execute/strided_copy.hpp"
#include "model/interface.hpp"
#include "model/signature.hpp"

namespace pumice::model {

/// For one thread at a time. It serves all of a model's functions, each of which names its part by an interface.
///
/// A value moves into a buffer of its own when a call first needs it there, laid out as that call's plan wants. It
/// moves again only when a plan wants another layout, as one does when its track is full.
class State {
 public:
  /// The first states are the variables, and the rest start as zeros. Both lists must outlive it.
  State(Device device, std::span<const TensorInfo> states, std::span<const Variable> variables);

  /// Whether no call and no write has given it a value.
  bool is_initial(size_t index) const { return slots_[index].holds == Slot::Holds::kInitial; }
  Array read(size_t index) const;
  void write(size_t index, Array value);
  void reset(size_t index);
  void reset_all();
  void copy_from(const State& other);

  /// Gives states that have no value yet the shapes that these inputs imply. Throws if an earlier call spoiled them.
  void begin_call(const Interface& interface, std::span<const InputValue* const> inputs);
  const std::vector<int64_t>& shape(size_t index) const { return slots_[index].shape; }

  /// For an output with no elements. It empties the state, unless its shape is one that the state cannot have beside
  /// these inputs. Then it is a placeholder, as a merged decoder's batch of 0 is, and the state stays.
  void write_empty(const Interface& interface, size_t index, const std::vector<int64_t>& shape,
                   std::span<const InputValue* const> inputs);

  /// The call's symbols are those of the function, without the tracks'.
  std::vector<Array> run(const Interface& interface, const std::shared_ptr<execute::Executable>& executable,
                         execute::Call call);
  void prepare(const Interface& interface, const std::shared_ptr<execute::Executable>& executable,
               std::vector<int64_t> symbols);

  /// As a pool's, for one function.
  void with_latest(const Interface& interface, const std::function<void(const execute::Recording&)>& visit);

 private:
  /// A track's measures, or with no room, the dense layout.
  struct Housing {
    int axis = 0;
    int64_t room = 0;
    int64_t start = 0;

    bool operator==(const Housing&) const = default;
  };
  struct Slot {
    enum class Holds : uint8_t { kInitial, kArray, kBuffer };
    Holds holds = Holds::kInitial;
    std::vector<int64_t> shape;
    std::optional<Array> array;
    Housing housing;
  };
  struct Runner {
    const Interface* function = nullptr;
    std::shared_ptr<execute::Executable> executable;
    execute::RecordingPool pool;
  };

  void require_intact() const;
  execute::Strided in_buffer(size_t index) const;
  void move_out(size_t index);
  void move_in(size_t index);
  Housing choose_housing(const Interface& interface, size_t index, const plan::State& state,
                         std::span<const int64_t> symbols) const;
  /// Lays the states out as the plan wants, and appends the tracks' symbols.
  std::shared_ptr<const compile::KernelSet> make_room(const Interface& interface, execute::Executable& executable,
                                                      std::vector<int64_t>& symbols, bool reserved);
  execute::RecordingPool& pool_for(const Interface& interface, const std::shared_ptr<execute::Executable>& executable);
  std::vector<std::shared_ptr<hal::Buffer>> buffers_of(const Interface& interface) const;

  Device device_;
  std::span<const TensorInfo> states_;
  std::span<const Variable> variables_;
  std::vector<Slot> slots_;
  std::vector<std::shared_ptr<hal::Buffer>> buffers_;
  std::list<Runner> runners_;                       // the most recently used first
  std::shared_ptr<execute::Completion> last_call_;  // if it was not waited for
  std::optional<std::string> damage_;
};

}  // namespace pumice::model

// The tensors that one model keeps on its device from call to call.
#pragma once

#include <optional>

#include "execute/call.hpp"
#include "execute/strided_copy.hpp"
#include "model/interface.hpp"
#include "model/signature.hpp"

namespace pumice::model {

/// For one thread at a time. It serves all of a model's functions, each of which names its part by an interface.
///
/// A state is an array that the model donates to each call, with spare capacity if it is a cache. As for any donation,
/// the call updates it where it lies, unless a snapshot or a clone shares its memory. It also moves when a plan wants
/// another layout, as one does when its cache is full.
class StateStore {
 public:
  /// The first states are the variables, and the rest start as zeros. Both lists must outlive it.
  StateStore(Device device, std::span<const TensorInfo> states, std::span<const Variable> variables);

  /// Whether no call and no write has given it a value.
  bool is_initial(size_t index) const { return entries_[index].is_initial; }
  Array read(size_t index) const;
  void write(size_t index, const Array& value);
  void reset(size_t index);
  void reset_all();
  void forget_failures();
  void copy_from(const StateStore& other);

  /// Gives states that have no value yet the shapes that these inputs imply. Throws if an earlier call spoiled them.
  void begin_call(const Interface& interface, std::span<const InputValue* const> inputs);
  const std::vector<int64_t>& shape(size_t index) const { return entries_[index].shape; }

  /// For an output with no elements. It empties the state, unless its shape is one that the state cannot have beside
  /// these inputs. Then it is a placeholder, as a merged decoder's batch of 0 is, and the state stays.
  void write_empty(const Interface& interface, size_t index, const std::vector<int64_t>& shape,
                   std::span<const InputValue* const> inputs);

  /// Makes the memory that a first call with these symbols would need, and appends the symbols of the caches.
  void reserve(const Interface& interface, const plan::Plan& plan, std::vector<int64_t>& symbols);
  /// Lays the states out as the plan wants, and appends the symbols of the caches. The result serves one call.
  execute::DonatedState& donate(const Interface& interface, const plan::Plan& plan, std::vector<int64_t>& symbols);
  /// One of these two follows that call.
  void note_success(const Interface& interface, const plan::Plan& plan, const execute::Call& call);
  void note_failure(const plan::Plan& plan, const Error& error);

 private:
  /// Where a cache's entries lie along its axis. With no capacity, the state is dense.
  struct CacheLayout {
    int axis = 0;
    int64_t capacity = 0;
    int64_t offset = 0;

    bool operator==(const CacheLayout&) const = default;
  };
  struct Entry {
    bool is_initial = true;
    std::vector<int64_t> shape;
    execute::Lease memory;  // which a reset keeps for the next value
    CacheLayout layout;
    std::shared_ptr<execute::Completion> source;  // of an array that was written, until a call has waited for it
  };

  void require_intact() const;
  static execute::Strided elements_in(const execute::Lease& memory, std::vector<int64_t> shape,
                                      const CacheLayout& layout);
  CacheLayout choose_layout(const Interface& interface, const Entry& entry, const plan::State& state,
                            std::span<const int64_t> symbols) const;
  void choose_layouts(const Interface& interface, const plan::Plan& plan, std::vector<int64_t>& symbols) const;
  /// Gives the entry memory that the call may overwrite, and moves its value there if it `has_value`.
  void lay_out(Entry& entry, bool has_value, const plan::Plan& plan, const plan::State& state,
               std::span<const int64_t> symbols);

  Device device_;
  std::span<const TensorInfo> states_;
  std::span<const Variable> variables_;
  std::vector<Entry> entries_;
  execute::DonatedState donated_;
  std::optional<std::string> damage_;
};

}  // namespace pumice::model
